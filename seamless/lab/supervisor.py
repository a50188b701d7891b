"""Runs one host's services in a mount namespace of their own, and restarts any that dies."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from seamless.hypervisor import places
from seamless.install import ram_folder
from seamless.lab import fleet, layout, network
from seamless.linux import libc

QEMU_CONF = """
user = "root"
group = "root"
security_driver = "none"
dynamic_ownership = 0
remember_owner = 0
namespaces = []
stdio_handler = "file"
max_core = 0
cgroup_controllers = ["cpu", "cpuacct", "memory"]
"""
_LIBVIRTD_CONF = """
auth_unix_rw = "none"
auth_unix_ro = "none"
unix_sock_rw_perms = "0700"
host_uuid = "5ea31e55-0000-4000-9000-{:012x}"
"""
_CHILD_SUBREAPER = 36
_PRIVATE = ("/etc/libvirt", "/etc/docker", "/var/lib/libvirt", "/var/log/libvirt", "/var/cache/libvirt")


def _isolate(host: layout.Host) -> None:
    """Hide the machine's own libvirt, Docker, Open vSwitch and systemd from the lab's."""
    libc.join_namespace(layout.netns_path(host.netns))
    libc.unshare_mounts()
    for folder in _PRIVATE:
        private = host.state / "private" / folder.lstrip("/")
        private.mkdir(parents=True, exist_ok=True)
        Path(folder).mkdir(exist_ok=True)
        libc.mount(private, folder, flags=libc.MS_BIND)
    Path("/etc/libvirt/qemu.conf").write_text(QEMU_CONF)
    Path("/etc/libvirt/libvirtd.conf").write_text(_LIBVIRTD_CONF.format(host.number))
    (host.run / layout.NAME).mkdir()  # So that paths under RUN mean the same inside and outside.
    libc.mount(layout.RUN, host.run / layout.NAME, flags=libc.MS_BIND)
    libc.mount(host.run, "/run", flags=libc.MS_BIND | libc.MS_REC)
    libc.syscall(libc.Call.UNSHARE, libc.CLONE_NEWUTS)
    socket.sethostname(host.name)
    network.use_lab_names()
    Path("/run/lock").mkdir()  # for `virsh console`
    # libvirt and Open vSwitch look for interfaces in /sys, which shows those of the namespace that mounted it.
    Path("/run/sys").mkdir()
    libc.mount("sysfs", "/run/sys", "sysfs")
    libc.mount("/run/sys/class/net", "/sys/class/net", flags=libc.MS_BIND)
    libc.mount("/run/sys/devices/virtual/net", "/sys/devices/virtual/net", flags=libc.MS_BIND)
    (ram := places.ram_folder()).mkdir(parents=True, exist_ok=True)
    ram_folder.mount(ram)  # There is no systemd to do so for `upgrade --prepare`.
    libc.mount("none", "/", flags=libc.MS_REC | libc.MS_SHARED)  # As under systemd, libvirtd sees the daemon's mounts.


def _libvirtd(host: layout.Host) -> list[str]:
    """Debian's libvirtd looks its QEMU user up before it reads that it is to use root."""
    script = ""
    for name, entry in (("passwd", "x:64055:64055::/:/bin/false"), ("group", "x:64055:")):
        (host.state / name).write_text(f"{Path('/etc', name).read_text()}libvirt-qemu:{entry}\n")
        script += f"mount --bind {host.state / name} /etc/{name} && "
    return ["unshare", "--mount", "--propagation=slave", "sh", "-c", script + "exec libvirtd"]


def _services(host: layout.Host) -> dict[str, list[str]]:
    host.ovs_run.mkdir()
    database = host.state / "switch.db"
    subprocess.run(["ovsdb-tool", "create", database], check=True, timeout=60)
    return {
        "ovsdb-server": ["ovsdb-server", str(database), f"--remote=punix:{host.ovs_run}/db.sock"],
        "ovs-vswitchd": ["ovs-vswitchd", f"unix:{host.ovs_run}/db.sock", "--disable-system"],
        "libvirtd": _libvirtd(host),
        "dockerd": [
            *("dockerd", f"--data-root={host.state}/docker", "--exec-opt=native.cgroupdriver=cgroupfs"),
            *("--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"),
            f"--cgroup-parent=/{layout.CGROUP}",
        ],
        "daemon": [sys.executable, "-Pm", "seamless", "daemon", "--config", str(host.config)],
    }


def _reap_orphans() -> None:
    """As systemd would, in a process of its own. libvirt waits until a QEMU is reaped, and some inits take seconds."""
    libc.syscall(libc.Call.PRCTL, _CHILD_SUBREAPER, 1)
    if os.fork():
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        sys.exit()


def main() -> None:
    host, hosts = layout.Host(int(sys.argv[1])), int(sys.argv[2])
    _isolate(host)
    _reap_orphans()
    layout.FAULTS.mkdir(exist_ok=True)
    os.environ["SEAMLESS_FAULTS"] = str(layout.FAULTS)
    services = _services(host) | (fleet.services(host) if hosts > 1 else {})
    running: dict[str, subprocess.Popen[bytes]] = {}
    host.supervisor_pid.write_text(str(os.getpid()))
    while True:
        for name, command in services.items():
            # The daemon's configuration is written once the services that it needs are ready.
            if (name not in running or running[name].poll() is not None) and (
                name not in ("daemon", "sink-server") or host.config.exists()
            ):
                with (host.logs / f"{name}.log").open("ab") as log:
                    running[name] = subprocess.Popen(command, stdout=log, stderr=log)
                (host.run / f"lab-{name}.pid").write_text(str(running[name].pid))
        time.sleep(0.25)


if __name__ == "__main__":
    main()
