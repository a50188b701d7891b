"""`seamless lab up`."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from seamless.config.settings import DaemonSettings
from seamless.lab import fleet, guests, images, layout, network
from seamless.lab.images import Report
from seamless.lab.take_down import lab_cgroups, take_down
from seamless.linux.programs import ProgramFailed, run
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import Refused, SeamlessError
from seamless.sink.image import SUITE, import_sink_image

_QEMU_MIB = 512
_PROBE_ATTEMPTS = 3
_PROGRAMS = ("libvirtd", "qemu-system-x86_64", "qemu-img", "dockerd", "ovs-vswitchd", "ip", "ethtool", "ssh")
_FLEET_PROGRAMS = ("sshd", "etcd", "qemu-nbd")


def is_up() -> bool:
    try:
        return b"seamless.lab.supervisor" in Path(f"/proc/{layout.SUPERVISOR_PID.read_text()}/cmdline").read_bytes()
    except OSError:
        return False


def bring_up(
    vms: int,
    memory_mib: int,
    packages: Sequence[str],
    bridge_kind: str,
    report: Report,
    suite: str = SUITE,
    host_count: int = 1,
    lease_seconds: float | None = None,
) -> None:
    hosts = layout.HOSTS[:host_count]
    programs = _PROGRAMS + (_FLEET_PROGRAMS if host_count > 1 else ()) + (("dnsmasq",) if lease_seconds else ())
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        raise Refused(f"the lab needs {', '.join(missing)}; scripts/setup in SEaMLESS's source installs them")
    if is_up():
        raise Refused("the lab is up already; run `seamless lab down` first")
    take_down()  # Whatever a crashed lab left.
    swap_mib = max(1, vms) * (memory_mib + _QEMU_MIB)
    report(
        f"The lab adds {layout.STATE} with a {swap_mib} MiB swap file, {layout.RUN}, the cgroup {layout.CGROUP} and "
        f"the network namespaces {layout.NAME}.*. `seamless lab down` removes them, and leaves {layout.CACHE}."
    )
    images.ensure_ssh_keys()
    sink_archive = images.sink_archive(report)
    image = images.guest_image(packages, suite, report) if vms else Path()
    try:
        report("Starting a private libvirtd, Open vSwitch and dockerd")
        _start_services(hosts, swap_mib)
        for host in hosts:
            network.create_bridge(bridge_kind, host)
        network.plug_in(layout.CLIENT, layout.CLIENT_NETNS, bridge_kind, host=hosts[-1])
        if host_count > 1:
            fleet.join(hosts, bridge_kind)
            fleet.start_etcd()
        for host in hosts:
            _await_service(host, "dockerd", host.run / "docker.sock")
            import_sink_image(host.docker_host, sink_archive, DaemonSettings.sink_image)
            _await_service(host, "libvirtd", host.run / "libvirt/libvirt-sock")
            if vms:
                _probe_qemu(host)
            _configure_daemon(host, fleet.configuration(host) if host_count > 1 else "")
        if lease_seconds:
            network.serve_leases(lease_seconds)
        for vm in layout.VMS[:vms]:
            guests.start_guest(vm, image, memory_mib, bridge_kind, report, shared_disk=host_count > 1)
            if lease_seconds:
                guests.use_dhcp(vm)
        for host in hosts:
            _await_service(host, "daemon", host.socket)
            if host_count > 1:
                _await_service(host, "sink-server", host.run / "seamless-sink/control.sock")
    except BaseException:
        take_down()
        raise


def _start_services(hosts: Sequence[layout.Host], swap_mib: int) -> None:
    for folder in (layout.LOGS, layout.RUN, *lab_cgroups()):
        folder.mkdir(parents=True)
    run("mount", "-t", "tmpfs", "-o", "mode=755", layout.NAME, layout.RUN)  # libvirt syncs a file there at each resume.
    for cgroup in lab_cgroups():
        _make_usable(cgroup)
        for host in hosts if len(hosts) > 1 else ():  # for the VMs that migrate to it
            (cgroup / f"{host.name}.partition").mkdir()
            _make_usable(cgroup / f"{host.name}.partition")
    add_swap(swap_mib)
    network.create_namespace(layout.CLIENT_NETNS)
    network.write_client_files()
    for host in hosts:
        for folder in (host.logs, host.run):
            folder.mkdir(parents=True, exist_ok=True)
        network.create_host_namespace(host)
        with (host.logs / "supervisor.log").open("wb") as log:
            supervisor = (sys.executable, "-Pm", "seamless.lab.supervisor", str(host.number), str(len(hosts)))
            command = ["setsid", "--fork", *supervisor]
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", check=True, timeout=30)
    for host in hosts:
        _await_service(host, "supervisor", host.ovs_run / "db.sock")


def _make_usable(cgroup: Path) -> None:
    if (offered := cgroup / "cgroup.controllers").exists():  # On v2 its children get only what it hands down.
        for controller in {"cpu", "memory", "pids"} & set(offered.read_text().split()):
            (cgroup / "cgroup.subtree_control").write_text(f"+{controller}")
    elif (cgroup / "cpuset.cpus").exists():  # On v1 these start empty, and nothing could join.
        for name in ("cpuset.cpus", "cpuset.mems"):
            (cgroup / name).write_text((cgroup.parent / name).read_text())


def add_swap(swap_mib: int) -> None:
    with open(os.open(layout.SWAP_FILE, os.O_CREAT | os.O_WRONLY, 0o600), "wb") as swap:
        try:
            os.posix_fallocate(swap.fileno(), 0, swap_mib << 20)
        except OSError as error:
            raise Refused(f"no room for {swap_mib} MiB of swap in {layout.STATE}: {error.strerror}") from error
    run("mkswap", layout.SWAP_FILE)
    run("swapon", layout.SWAP_FILE)


def _probe_qemu(host: layout.Host) -> None:
    """Now and then QEMU 7.2 hangs in `accept` when libvirt asks what it can do, and libvirt would wait for ever."""
    for _ in range(_PROBE_ATTEMPTS):
        with contextlib.suppress(ProgramFailed):
            run("virsh", "--connect", host.libvirt_uri, "capabilities", timeout=20)
            return
        for probe in host.state.glob("private/var/lib/libvirt/qemu/qmp-*/qmp.pid"):
            with contextlib.suppress(OSError, ValueError):
                os.kill(int(probe.read_text()), signal.SIGKILL)


def _configure_daemon(host: layout.Host, more: str) -> None:
    draft = host.config.with_suffix(".new")
    draft.write_text(
        f'[daemon]\nsocket = "{host.socket}"\nstate_dir = "{host.state}/daemon"\n'
        f'libvirt_uri = "{host.libvirt_uri}"\ndocker_host = "{host.docker_host}"\n'
        f'ovs_run_dir = "{host.ovs_run}"\nssh_key = "{layout.SSH_KEY}"\nknown_hosts = "{network.KNOWN_HOSTS}"\n{more}'
        '[defaults]\nupdate_window = "off"  # The lab has no way to a mirror.\n'
    )
    draft.rename(host.config)


def _await_service(host: layout.Host, name: str, path: Path) -> None:
    def listens() -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(path)) == 0

    if not wait_until(listens, 60, every_seconds=0.1):
        log = (host.logs / f"{name}.log").read_text(errors="replace")[-1500:]
        raise SeamlessError(f"the lab's {name} did not start. Its log ends:\n{log}")
