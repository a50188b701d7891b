"""Runs CRIU inside a sink, with root's capabilities, which the container itself never has.

This is a program of its own because a process with threads cannot join a mount or time namespace.
"""

import os
import sys
import time
from pathlib import Path

from seamless.linux import cgroups, libc

# CRIU's helper processes take the numbers that follow those of the copy it last restored.
SPARE_PIDS = 100


def command(sink_pid: int, work_folder: Path, monotonic_ns: int, boottime_ns: int) -> list[str]:
    """The words to put before CRIU's. The copies' clocks will go on from the guest's."""
    offsets = (monotonic_ns - time.monotonic_ns(), boottime_ns - time.clock_gettime_ns(time.CLOCK_BOOTTIME))
    return [sys.executable, "-Pm", __name__, str(sink_pid), str(work_folder), *map(str, offsets)]


def _shift_clocks(monotonic_ns: int, boottime_ns: int) -> None:
    libc.syscall(libc.Call.UNSHARE, libc.CLONE_NEWTIME)
    offsets = {"monotonic": monotonic_ns, "boottime": boottime_ns}
    lines = "".join(f"{clock} {offset // 10**9} {offset % 10**9}\n" for clock, offset in offsets.items())
    try:
        Path("/proc/self/timens_offsets").write_text(lines)
    except PermissionError:
        sys.exit("the daemon lacks CAP_SYS_TIME, which gives a copy its guest's clock")
    libc.join_namespace("/proc/self/ns/time_for_children")


def _run_in_sink(sink_pid: int, kernel_facts: int, program: list[str]) -> int:
    Path("/proc/self/oom_score_adj").write_text("0")  # The daemon's own would shield a tenant's code from the killer.
    for cgroup in set(cgroups.cgroups_of(sink_pid).values()):
        (cgroup / "cgroup.procs").write_text("0")
    namespaces = [os.open(f"/proc/{sink_pid}/ns/{name}", os.O_RDONLY) for name in ("ipc", "uts", "net", "pid", "mnt")]
    for namespace in namespaces:
        libc.syscall(libc.Call.SETNS, namespace, 0)
    # CRIU needs a /proc that Docker has not masked, and room to find out about the kernel.
    libc.unshare_mounts()
    for folder in ("/run", "/tmp"):
        libc.mount("tmpfs", folder, "tmpfs")
    cache = Path("/run/criu.kdat")
    if known := os.read(kernel_facts, 1 << 20):
        cache.write_bytes(known)
    if not (child := os.fork()):
        libc.mount("proc", "/proc", "proc")
        os.execvpe(program[0], program, {"PATH": "/usr/sbin:/usr/bin"})
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not known and cache.exists():
        os.pwrite(kernel_facts, cache.read_bytes(), 0)
    return status


def main() -> None:
    sink_pid, work_folder, monotonic_ns, boottime_ns, *program = sys.argv[1:]
    kernel_facts = os.open(f"{work_folder}/criu.kdat", os.O_RDWR | os.O_CREAT, 0o600)
    _shift_clocks(int(monotonic_ns), int(boottime_ns))
    os._exit(_run_in_sink(int(sink_pid), kernel_facts, program))


if __name__ == "__main__":
    main()
