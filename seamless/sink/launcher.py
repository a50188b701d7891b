"""The program that runs CRIU inside a sink, with root's capabilities, which the sink itself never has."""

import os
import sys

from seamless.linux import libc
from seamless.sink import entering

_PATH = ("/usr/sbin", "/usr/bin")
_KERNEL_FACTS = "/run/criu.kdat"


def main(sink_pid: str, cgroups: str, work_folder: str, monotonic_ns: str, boottime_ns: str, *program: str) -> None:
    """The program's clocks are ahead of this machine's by the two offsets."""
    kernel_facts = os.open(f"{work_folder}/criu.kdat", os.O_RDWR | os.O_CREAT, 0o600)
    _shift_clocks(int(monotonic_ns), int(boottime_ns))
    cgroup = entering.enter(sink_pid, cgroups, ("ipc", "uts", "net", "pid", "mnt"))
    # CRIU needs a /proc, and room to find out about the kernel.
    libc.unshare_mounts()
    for folder in ("/run", "/tmp"):
        libc.mount("tmpfs", folder, "tmpfs")
    if known := os.read(kernel_facts, 1 << 20):
        with open(_KERNEL_FACTS, "wb") as cache:
            cache.write(known)
    if not (child := entering.fork(cgroup)):
        libc.mount("proc", "/proc", "proc")
        for path in filter(os.path.exists, (f"{folder}/{program[0]}" for folder in _PATH)):
            os.execve(path, program, {"PATH": ":".join(_PATH)})
        sys.exit(f"the sink's image has no {program[0]}")
    status = entering.wait(child)
    if not known and os.path.exists(_KERNEL_FACTS):
        with open(_KERNEL_FACTS, "rb") as found:
            os.pwrite(kernel_facts, found.read(), 0)
    os._exit(status)


def _shift_clocks(monotonic_ns: int, boottime_ns: int) -> None:
    libc.syscall(libc.Call.UNSHARE, libc.CLONE_NEWTIME)
    offsets = {"monotonic": monotonic_ns, "boottime": boottime_ns}
    lines = "".join(f"{clock} {offset // 10**9} {offset % 10**9}\n" for clock, offset in offsets.items())
    try:
        entering.write("/proc/self/timens_offsets", lines)
    except PermissionError:
        sys.exit("the daemon lacks CAP_SYS_TIME, which gives a copy its guest's clock")
    libc.join_namespace("/proc/self/ns/time_for_children")


if __name__ == "__main__":  # A daemon of the first release calls it so, between an upgrade and its restart.
    from seamless.linux.cgroups import cgroups_of

    main(sys.argv[1], "\n".join(map(str, set(cgroups_of(int(sys.argv[1])).values()))), *sys.argv[2:])
