"""What `nest` and `launcher` share: a quick start, and the way into a sink's cgroups and namespaces.

They are programs of their own because a process with threads cannot join a mount or time namespace. A park waits for
them, so they import next to nothing. Nothing can be imported once the mount namespace is joined.
"""

import ctypes
import os
import sys
from collections.abc import Iterable

from seamless.linux import libc

_CLONE_INTO_CGROUP = 1 << 33
SIGCHLD = 17


def command(module: str, pid: int, cgroups: Iterable[os.PathLike[str]], *arguments: object) -> list[str]:
    """The words that call the module's `main`, whose first two arguments are for `enter`."""
    packages = __file__.rsplit("/", __name__.count(".") + 1)[0]
    start = f"import sys; sys.path.append({packages!r}); from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-ISc", start, str(pid), "\n".join(map(os.fspath, cgroups)), *map(str, arguments)]


def write(path: str, text: str, folder: int | None = None) -> None:
    with open(os.open(path, os.O_WRONLY, dir_fd=folder), "wb", buffering=0) as file:
        file.write(text.encode())


def enter(pid: str, cgroups: str, namespaces: Iterable[str]) -> int | None:
    """Join the process's namespaces and the v1 cgroups. Returns the v2 cgroup, for `fork`.

    A write to `cgroup.procs` would wait for an RCU grace period, and hold up every fork on the host meanwhile.
    """
    write("/proc/self/oom_score_adj", "0")  # The daemon's own would shield a tenant's code from the killer.
    unified = None
    for cgroup in cgroups.split("\n"):
        if os.path.exists(f"{cgroup}/tasks"):
            write(f"{cgroup}/tasks", "0")
        else:
            unified = os.open(cgroup, os.O_RDONLY)
    for namespace in [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in namespaces]:
        libc.syscall(libc.Call.SETNS, namespace, 0)
    return unified


def fork(cgroup: int | None) -> int:
    """The child is born in the v2 cgroup."""
    if cgroup is None:
        return os.fork()
    arguments = (ctypes.c_uint64 * 11)(_CLONE_INTO_CGROUP, 0, 0, 0, SIGCHLD, 0, 0, 0, 0, 0, cgroup)
    return libc.syscall(libc.Call.CLONE3, arguments, ctypes.sizeof(arguments))


def wait(child: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
