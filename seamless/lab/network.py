"""The lab's network: a host namespace with a bridge, a client namespace on it, and no route out."""

import os
import sys

from seamless.lab import layout
from seamless.linux import libc
from seamless.linux.programs import run

_CLIENT_FILES = layout.STATE / "client"


def create_namespaces() -> None:
    for namespace in (layout.HOST_NETNS, layout.CLIENT_NETNS):
        run("ip", "netns", "add", namespace)
        run("ip", "-n", namespace, "link", "set", "lo", "up")
    # The host's own stack also sees what arrives on the ports of a user-space switch, and must not answer there.
    silence = "echo 1 > ipv6/conf/default/disable_ipv6; echo 1 > ipv4/conf/all/arp_ignore"
    host = ("nsenter", f"--net={layout.netns_path(layout.HOST_NETNS)}")
    run(*host, "sh", "-c", f"cd /proc/sys/net; {silence}")


def create_bridge(kind: str) -> None:
    if kind == "ovs":
        # The user-space datapath needs no kernel module, and shares nothing with a switch that is already there.
        ovs_vsctl("add-br", layout.BRIDGE, "--", "set", "bridge", layout.BRIDGE, "datapath_type=netdev")
    else:
        run("ip", "-n", layout.HOST_NETNS, "link", "add", layout.BRIDGE, "up", "type", "bridge", "mcast_snooping", "0")
    plug_in(layout.CLIENT, layout.CLIENT_NETNS, kind)


def ovs_vsctl(*arguments: str) -> str:
    return run("ovs-vsctl", f"--db=unix:{layout.OVS_RUN}/db.sock", "--retry", "--timeout=25", *arguments)


def plug_in(
    station: layout.Station, namespace: str, kind: str, device: str = "eth0", bridge: str = layout.BRIDGE
) -> str:
    """Give a namespace an interface on a bridge of the lab's, and return the name of the bridge's port."""
    port, host, inside = f"port{station.number}", ("ip", "-n", layout.HOST_NETNS), ("ip", "-n", namespace)
    run(*host, "link", "add", port, "up", "type", "veth", "peer", device, "address", station.mac, "netns", namespace)
    # Open vSwitch's user-space datapath would pass on frames whose checksums were left to the hardware.
    run("nsenter", f"--net={layout.netns_path(namespace)}", "ethtool", "-K", device, "tx", "off")
    run(*inside, "address", "add", f"{station.ipv4}/24", "dev", device)
    if namespace != layout.HOST_NETNS:
        run(*inside, "address", "add", f"{station.ipv6}/64", "dev", device, "nodad")
    run(*inside, "link", "set", device, "up")
    if kind == "ovs":
        ovs_vsctl("add-port", bridge, port)
    else:
        run(*host, "link", "set", port, "master", bridge)
    return port


def write_client_files() -> None:
    _CLIENT_FILES.mkdir()
    names = "".join(f"{station.ipv4} {station.name}\n" for station in (layout.CLIENT, *layout.VMS))
    (_CLIENT_FILES / "hosts").write_text(f"127.0.0.1 localhost\n::1 localhost\n{names}")
    (_CLIENT_FILES / "known_hosts").write_text("* " + layout.SSH_HOST_KEY.with_suffix(".pub").read_text())
    (_CLIENT_FILES / "ssh_config").write_text(
        f"User root\nIdentityFile {layout.SSH_KEY}\nIdentitiesOnly yes\nCheckHostIP no\nUpdateHostKeys no\n"
        f"UserKnownHostsFile {_CLIENT_FILES}/known_hosts\n"
    )


def become_client(command: list[str]) -> None:
    """Replace this process with a command on the client host."""
    libc.join_namespace(layout.netns_path(layout.CLIENT_NETNS))
    libc.unshare_mounts()
    libc.mount(_CLIENT_FILES / "hosts", "/etc/hosts", flags=libc.MS_BIND)
    libc.mount(_CLIENT_FILES / "ssh_config", "/etc/ssh/ssh_config", flags=libc.MS_BIND)
    proxies = [name for name in os.environ if name.lower().endswith("_proxy")]  # None can be reached from there.
    for name in proxies:
        del os.environ[name]
    os.execvp(command[0], command)


def on_client() -> list[str]:
    """The words that run a command on the client host."""
    return [sys.executable, "-Pm", "seamless.lab.network"]


if __name__ == "__main__":
    become_client(sys.argv[1:])
