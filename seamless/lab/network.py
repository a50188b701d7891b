"""The lab's network: a bridge in each host's namespace, a client namespace on one of them, and no route out."""

import os
import sys

from seamless.lab import layout
from seamless.linux import libc
from seamless.linux.programs import run

_CLIENT_FILES = layout.STATE / "client"
KNOWN_HOSTS = _CLIENT_FILES / "known_hosts"
LEASES = _CLIENT_FILES / "leases"


def create_namespace(name: str) -> None:
    run("ip", "netns", "add", name)
    run("ip", "-n", name, "link", "set", "lo", "up")


def inside(namespace: str) -> tuple[str, str]:
    """The words that run a command in a network namespace."""
    return "nsenter", f"--net={layout.netns_path(namespace)}"


def create_host_namespace(host: layout.Host) -> None:
    create_namespace(host.netns)
    # The host's own stack also sees what arrives on the ports of a user-space switch, and must not answer there.
    silence = "echo 1 > ipv6/conf/default/disable_ipv6; echo 1 > ipv4/conf/all/arp_ignore"
    run(*inside(host.netns), "sh", "-c", f"cd /proc/sys/net; {silence}")


def create_bridge(kind: str, host: layout.Host) -> None:
    if kind == "ovs":
        # The user-space datapath needs no kernel module, and shares nothing with a switch that is already there.
        ovs_vsctl("add-br", layout.BRIDGE, "--", "set", "bridge", layout.BRIDGE, "datapath_type=netdev", host=host)
    else:
        run("ip", "-n", host.netns, "link", "add", layout.BRIDGE, "up", "type", "bridge", "mcast_snooping", "0")


def ovs_vsctl(*arguments: str, host: layout.Host = layout.HOSTS[0]) -> str:
    return run("ovs-vsctl", f"--db=unix:{host.ovs_run}/db.sock", "--retry", "--timeout=25", *arguments)


def add_port(port: str, kind: str, host: layout.Host, bridge: str = layout.BRIDGE) -> None:
    if kind == "ovs":
        ovs_vsctl("add-port", bridge, port, host=host)
    else:
        run("ip", "-n", host.netns, "link", "set", port, "master", bridge)


def plug_in(
    station: layout.Station,
    namespace: str,
    kind: str,
    device: str = "eth0",
    bridge: str = layout.BRIDGE,
    host: layout.Host = layout.HOSTS[0],
) -> str:
    """Give a namespace an interface on a bridge of the lab's, and return the name of the bridge's port."""
    port, ip = f"port{station.number}", ("ip", "-n", namespace)
    peer = ("peer", device, "address", station.mac, "netns", namespace)
    run("ip", "-n", host.netns, "link", "add", port, "up", "type", "veth", *peer)
    # Open vSwitch's user-space datapath would pass on frames whose checksums were left to the hardware.
    run(*inside(namespace), "ethtool", "-K", device, "tx", "off")
    run(*ip, "address", "add", f"{station.ipv4}/24", "dev", device)
    if namespace != host.netns:
        run(*ip, "address", "add", f"{station.ipv6}/64", "dev", device, "nodad")
    run(*ip, "link", "set", device, "up")
    add_port(port, kind, host, bridge)
    return port


def serve_leases(seconds: float) -> None:
    """From the client host, with the addresses that the VMs have anyway. It names no router (option 3)."""
    hosts = (f"--dhcp-host={vm.mac},{vm.ipv4}" for vm in layout.VMS)
    run(
        *(*inside(layout.CLIENT_NETNS), "dnsmasq", "--conf-file=/dev/null", "--port=0", "--user=root", "--pid-file="),
        *("--dhcp-authoritative", f"--dhcp-range={layout.CLIENT.ipv4},static,{seconds:.0f}", "--dhcp-option=3"),
        *(f"--dhcp-leasefile={LEASES}", f"--log-facility={layout.LOGS}/dnsmasq.log", *hosts),
    )


def write_client_files() -> None:
    _CLIENT_FILES.mkdir()
    names = "".join(f"{station.ipv4} {station.name}\n" for station in (layout.CLIENT, *layout.VMS))
    names += "".join(f"{host.address} {host.name}\n" for host in layout.HOSTS)
    (_CLIENT_FILES / "hosts").write_text(f"127.0.0.1 localhost\n::1 localhost\n{names}")
    KNOWN_HOSTS.write_text("* " + layout.SSH_HOST_KEY.with_suffix(".pub").read_text())
    (_CLIENT_FILES / "ssh_config").write_text(
        f"User root\nIdentityFile {layout.SSH_KEY}\nIdentitiesOnly yes\nCheckHostIP no\nUpdateHostKeys no\n"
        f"UserKnownHostsFile {KNOWN_HOSTS}\n"
    )


def use_lab_names() -> None:
    """In a mount namespace of the caller's own."""
    libc.mount(_CLIENT_FILES / "hosts", "/etc/hosts", flags=libc.MS_BIND)
    libc.mount(_CLIENT_FILES / "ssh_config", "/etc/ssh/ssh_config", flags=libc.MS_BIND)


def become_client(command: list[str]) -> None:
    """Replace this process with a command on the client host."""
    libc.join_namespace(layout.netns_path(layout.CLIENT_NETNS))
    libc.unshare_mounts()
    use_lab_names()
    proxies = [name for name in os.environ if name.lower().endswith("_proxy")]  # None can be reached from there.
    for name in proxies:
        del os.environ[name]
    os.execvp(command[0], command)


def on_client() -> list[str]:
    """The words that run a command on the client host."""
    return [sys.executable, "-Pm", "seamless.lab.network"]


if __name__ == "__main__":
    become_client(sys.argv[1:])
