"""The kernel's limit on the cgroup of the lab's VMs and sinks, and what the lab's services cost outside it."""

import contextlib
import errno
import shutil
from collections.abc import Iterable
from pathlib import Path

from seamless.lab import layout
from seamless.linux import cgroups, procfs
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError

_V1_LIMIT, _V1_WITH_SWAP = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"
_V2_LIMIT, _V2_SWAP = "memory.max", "memory.swap.max"


def partition() -> Path:
    return (cgroups.hierarchies().get("memory") or cgroups.hierarchies()[cgroups.UNIFIED]) / layout.CGROUP


def limit(cgroup: Path, size_bytes: int, may_swap: bool) -> None:
    """Call `lift` before a larger limit, if this one may not swap."""
    if (cgroup / _V2_LIMIT).exists():
        settings = {_V2_LIMIT: size_bytes} | ({} if may_swap else {_V2_SWAP: 0})
    else:
        settings = {_V1_LIMIT: size_bytes} | ({} if may_swap else {_V1_WITH_SWAP: size_bytes})
    if not wait_until(lambda: all(_takes(cgroup / name, value) for name, value in settings.items()), 30, 0.1):
        raise SeamlessError(f"the kernel cannot bring {cgroup} down to {size_bytes >> 20} MiB")


def _takes(path: Path, value: int) -> bool:
    """On cgroup v1 a lower limit is refused until the disk has taken enough."""
    try:
        path.write_text(str(value))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True


def lift(cgroup: Path) -> None:
    # On v1 the limit that includes swap may never be the lower one, so it goes first.
    for name, value in ((_V1_WITH_SWAP, "-1"), (_V1_LIMIT, "-1"), (_V2_SWAP, "max"), (_V2_LIMIT, "max")):
        if (cgroup / name).exists():
            (cgroup / name).write_text(value)


def lab_processes() -> set[int]:
    """The supervisor's parent adopts QEMU, the tracer and Docker's shims."""
    return set(procfs.family(int(procfs.fields(f"/proc/{layout.SUPERVISOR_PID.read_text()}/status")["PPid"])))


def daemon_bytes() -> int:
    return _bytes_outside(procfs.family(layout.service_pid("daemon")))


def parking_bytes() -> int:
    """The daemon, the tracer, Docker with its shims, and the files on tmpfs. Any host has libvirtd and a switch."""
    supervisor = layout.SUPERVISOR_PID.read_text()
    others = {int(supervisor), int(procfs.fields(f"/proc/{supervisor}/status")["PPid"])}
    others.update(map(layout.service_pid, ("libvirtd", "ovsdb-server", "ovs-vswitchd")))
    return _bytes_outside(lab_processes() - others) + shutil.disk_usage(layout.RUN).used


def _bytes_outside(pids: Iterable[int]) -> int:
    """Of those that the limit does not cover. A page that several processes share is divided among them."""
    total_bytes = 0
    for pid in pids:
        with contextlib.suppress(OSError, KeyError):  # It has ended.
            if layout.CGROUP not in cgroups.memory_cgroup(pid).parts:
                total_bytes += procfs.size_bytes(procfs.fields(f"/proc/{pid}/smaps_rollup")["Pss"])
    return total_bytes
