"""What a lab of several hosts adds: a management network, VXLAN between the switches, sshd, sink servers and etcd."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from seamless.lab import layout, network
from seamless.lab.etcd import Etcd
from seamless.linux.programs import run

_MANAGEMENT_MTU = "1600"  # Room for a full frame in VXLAN.
# The hosts share the machine's cgroups, where two libvirtds would give a migrating VM's the same name.
_MIGRATION_HOOK = """#!/bin/sh
[ "$2" != migrate ] || exec sed 's|<partition>.*</partition>|<partition>/{lab}/{host}</partition>|'
"""


def join(hosts: Sequence[layout.Host], kind: str) -> None:
    """The first host's switch is the hub, so that there is no loop."""
    network.create_namespace(layout.FABRIC_NETNS)
    fabric = ("ip", "-n", layout.FABRIC_NETNS)
    run(*fabric, "link", "add", "fabric", "up", "type", "bridge")
    run(*fabric, "address", "add", f"{layout.FABRIC_ADDRESS}/24", "dev", "fabric")
    for host in hosts:
        peer = ("peer", "mgmt", "mtu", _MANAGEMENT_MTU, "netns", host.netns)
        run(*fabric, "link", "add", host.name, "up", "mtu", _MANAGEMENT_MTU, "master", "fabric", "type", "veth", *peer)
        run("ip", "-n", host.netns, "address", "add", f"{host.address}/24", "dev", "mgmt")
        run("ip", "-n", host.netns, "link", "set", "mgmt", "up")
    for spoke in hosts[1:]:
        for here, there in ((hosts[0], spoke), (spoke, hosts[0])):
            device, tunnel = f"to-{there.name}", ("id", str(spoke.number), "remote", there.address, "dstport", "4789")
            run("ip", "-n", here.netns, "link", "add", device, "up", "mtu", "1500", "type", "vxlan", *tunnel)
            run(*network.inside(here.netns), "ethtool", "-K", device, "gro", "off")
            network.add_port(device, kind, here)


def services(host: layout.Host) -> dict[str, list[str]]:
    """Called in the host's namespaces."""
    hook = Path("/etc/libvirt/hooks/qemu")
    hook.parent.mkdir()
    hook.write_text(_MIGRATION_HOOK.format(lab=layout.NAME, host=host.name))
    hook.chmod(0o755)
    Path("/run/sshd").mkdir()
    environment = {**layout.environment(host), "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin"}
    environment["HOME"] = str(host.state)  # Else each login reads the profile of the machine's own root.
    (sshd_config := host.state / "sshd_config").write_text(
        f"ListenAddress 0.0.0.0\nHostKey {layout.SSH_HOST_KEY}\nAuthorizedKeysFile {layout.SSH_KEY}.pub\n"
        "AllowUsers root\nAuthenticationMethods publickey\nStrictModes no\nPidFile none\n"
        f"SetEnv {' '.join(f'{name}={value}' for name, value in environment.items())}\n"
    )
    return {
        "sshd": ["/usr/sbin/sshd", "-D", "-e", "-f", str(sshd_config)],
        "sink-server": [sys.executable, "-Pm", "seamless", "sink-server", "--config", str(host.config)],
    }


def share_disk(disk: Path) -> Path:
    """Serve a VM's disk over NBD, as the shared storage that a migration needs. Returns the socket."""
    socket = layout.RUN / f"{disk.stem}.nbd"
    server = ("qemu-nbd", "--fork", "--persistent", "--shared=4", "--cache=unsafe", "--format=qcow2")
    with (layout.LOGS / "storage.log").open("ab") as log:
        command = [*network.inside(layout.FABRIC_NETNS), *server, f"--socket={socket}", str(disk)]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True, timeout=30)
    return socket


def etcd() -> Etcd:
    return Etcd(layout.STATE / "etcd", f"{layout.FABRIC_ADDRESS}:2379", network.inside(layout.FABRIC_NETNS))


def start_etcd() -> None:
    (server := etcd()).start()
    if server.process:
        (layout.RUN / "lab-etcd.pid").write_text(str(server.process.pid))


def configuration(host: layout.Host) -> str:
    return (
        f'[sink_server]\nstate_dir = "{host.state}/sink-server"\n[fleet]\n{etcd().toml()}'
        f'migration_uri = "qemu+ssh://root@{host.name}/system"\nmigration_address = "{host.address}"\n'
    )
