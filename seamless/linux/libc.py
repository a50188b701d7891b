"""System calls that Python's standard library lacks: namespaces, mounts and another process's descriptors."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import os
from collections.abc import Iterator

PAGE_BYTES = 4096

CLONE_NEWTIME = 0x80
CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x80000
MS_SHARED = 0x100000
MNT_DETACH = 0x2
PR_SET_NO_NEW_PRIVS = 38


class Call(enum.IntEnum):
    """The x86-64 system calls that SEaMLESS makes itself, or has a stopped process make."""

    MMAP = 9
    MPROTECT = 10
    MUNMAP = 11
    BRK = 12
    RT_SIGACTION = 13
    MINCORE = 27
    GETITIMER = 36
    SETITIMER = 38
    CONNECT = 42
    GETSOCKOPT = 55
    PTRACE = 101
    PERSONALITY = 135
    PRCTL = 157
    MOUNT = 165
    UMOUNT2 = 166
    EPOLL_CTL = 233
    INOTIFY_ADD_WATCH = 254
    INOTIFY_RM_WATCH = 255
    UNSHARE = 272
    INOTIFY_INIT1 = 294
    SETNS = 308
    PROCESS_VM_READV = 310
    PROCESS_VM_WRITEV = 311
    SECCOMP = 317
    BPF = 321
    RSEQ = 334
    PIDFD_OPEN = 434  # A Python that was built for old kernels has no os.pidfd_open.
    CLONE3 = 435
    PIDFD_GETFD = 438
    PROCESS_MADVISE = 440


_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def syscall(call: Call, *arguments: object) -> int:
    words = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in (call, *arguments)]
    result: int = _libc.syscall(*words)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{call.name.lower()}: {os.strerror(code)}")
    return result


def mount(source: str | os.PathLike[str], target: str | os.PathLike[str], kind: str = "", flags: int = 0) -> None:
    syscall(Call.MOUNT, os.fsencode(source), os.fsencode(target), kind.encode(), flags, 0)


def unshare_mounts() -> None:
    """From here on, this process's mounts are seen by nobody else."""
    syscall(Call.UNSHARE, CLONE_NEWNS)
    mount("none", "/", flags=MS_REC | MS_SLAVE)


def join_namespace(path: str | os.PathLike[str]) -> None:
    with open(path, "rb") as namespace:
        syscall(Call.SETNS, namespace.fileno(), 0)


@contextlib.contextmanager
def in_network(namespace: str | os.PathLike[str]) -> Iterator[None]:
    """Move this thread into a network namespace. Sockets made meanwhile stay there."""
    with open("/proc/thread-self/ns/net", "rb") as home:
        join_namespace(namespace)
        try:
            yield
        finally:
            syscall(Call.SETNS, home.fileno(), CLONE_NEWNET)


def borrow_descriptor(pid: int, descriptor: int) -> int:
    """A descriptor of ours for the same open file as a process's."""
    handle = syscall(Call.PIDFD_OPEN, pid, 0)
    try:
        return syscall(Call.PIDFD_GETFD, handle, descriptor, 0)
    finally:
        os.close(handle)
