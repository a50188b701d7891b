"""Runs the lab's services in a mount namespace of their own, and restarts any that dies."""

import os
import subprocess
import sys
import time
from pathlib import Path

from seamless.lab import layout
from seamless.linux import libc

_QEMU_CONF = """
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
_LIBVIRTD_CONF = 'auth_unix_rw = "none"\nauth_unix_ro = "none"\nunix_sock_rw_perms = "0700"\n'
_PRIVATE = ("/etc/libvirt", "/etc/docker", "/var/lib/libvirt", "/var/log/libvirt", "/var/cache/libvirt")


def _isolate() -> None:
    """Hide the machine's own libvirt, Docker, Open vSwitch and systemd from the lab's."""
    libc.join_namespace(layout.netns_path(layout.HOST_NETNS))
    libc.unshare_mounts()
    for folder in _PRIVATE:
        private = layout.STATE / "private" / folder.lstrip("/")
        private.mkdir(parents=True, exist_ok=True)
        Path(folder).mkdir(exist_ok=True)
        libc.mount(private, folder, flags=libc.MS_BIND)
    Path("/etc/libvirt/qemu.conf").write_text(_QEMU_CONF)
    Path("/etc/libvirt/libvirtd.conf").write_text(_LIBVIRTD_CONF)
    (layout.RUN / layout.NAME).symlink_to(".")  # So that paths under RUN mean the same inside and outside.
    libc.mount(layout.RUN, "/run", flags=libc.MS_BIND)
    # libvirt and Open vSwitch look for interfaces in /sys, which shows those of the namespace that mounted it.
    Path("/run/sys").mkdir()
    libc.mount("sysfs", "/run/sys", "sysfs")
    libc.mount("/run/sys/class/net", "/sys/class/net", flags=libc.MS_BIND)
    libc.mount("/run/sys/devices/virtual/net", "/sys/devices/virtual/net", flags=libc.MS_BIND)


def _libvirtd() -> list[str]:
    """Debian's libvirtd looks its QEMU user up before it reads that it is to use root."""
    script = ""
    for name, entry in (("passwd", "x:64055:64055::/:/bin/false"), ("group", "x:64055:")):
        (layout.STATE / name).write_text(f"{Path('/etc', name).read_text()}libvirt-qemu:{entry}\n")
        script += f"mount --bind {layout.STATE / name} /etc/{name} && "
    return ["unshare", "--mount", "--propagation=slave", "sh", "-c", script + "exec libvirtd"]


def _services() -> dict[str, list[str]]:
    layout.OVS_RUN.mkdir()
    database = layout.STATE / "switch.db"
    subprocess.run(["ovsdb-tool", "create", database], check=True, timeout=60)
    return {
        "ovsdb-server": ["ovsdb-server", str(database), f"--remote=punix:{layout.OVS_RUN}/db.sock"],
        "ovs-vswitchd": ["ovs-vswitchd", f"unix:{layout.OVS_RUN}/db.sock", "--disable-system"],
        "libvirtd": _libvirtd(),
        "dockerd": [
            *("dockerd", f"--data-root={layout.STATE}/docker", "--exec-opt=native.cgroupdriver=cgroupfs"),
            *("--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"),
            f"--cgroup-parent=/{layout.CGROUP}",
        ],
        "daemon": [sys.executable, "-Pm", "seamless", "daemon", "--config", str(layout.CONFIG)],
    }


def main() -> None:
    _isolate()
    services = _services()
    running: dict[str, subprocess.Popen[bytes]] = {}
    layout.SUPERVISOR_PID.write_text(str(os.getpid()))
    while True:
        for name, command in services.items():
            # The daemon's configuration is written once the services that it needs are ready.
            if (name not in running or running[name].poll() is not None) and (
                name != "daemon" or layout.CONFIG.exists()
            ):
                with (layout.LOGS / f"{name}.log").open("ab") as log:
                    running[name] = subprocess.Popen(command, stdout=log, stderr=log)
                (layout.RUN / f"lab-{name}.pid").write_text(str(running[name].pid))
        time.sleep(0.25)


if __name__ == "__main__":
    main()
