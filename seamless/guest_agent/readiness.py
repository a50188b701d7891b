"""What a frozen process is waiting for, and what has come for it meanwhile."""

from __future__ import annotations

import contextlib
import os
import select
import stat
import struct
from collections.abc import Collection

from seamless.linux import libc, procfs, ptrace
from seamless.linux.memory import ProcessMemory

_READ, _POLL, _SELECT, _READV, _RECVFROM, _RECVMSG, _WAIT4, _WAITID, _PSELECT6, _PPOLL = (
    *(0, 7, 23, 19, 45, 47, 61, 247, 270, 271),
)
_POLL_ENTRY = struct.Struct("ihh")
# Always ready, or ready through another descriptor, or only a timer.
_NOT_INPUT = (procfs.EPOLL, "anon_inode:[timerfd]", "anon_inode:[signalfd]")


def current_call(tid: int) -> list[int]:
    """A thread's system call and its arguments; empty if it runs, or is not in one."""
    words = procfs.text(f"/proc/{tid}/syscall").split()
    return [int(word, 0) for word in words[:7]] if len(words) > 7 else []


def current_poll(pid: int) -> list[int]:
    """The arguments of the `poll` that it sleeps in, even if an earlier freeze has had the kernel restart that."""
    number, *arguments = current_call(pid) or [0]
    is_restarted = number == ptrace.RESTART_SYSCALL and "poll" in procfs.text(f"/proc/{pid}/wchan")
    return arguments if number == _POLL or is_restarted else []


def may_wait_for(pid: int, descriptors: Collection[int], earlier_poll: list[int]) -> bool:
    """False only if the process is certainly waiting for something else, as an SSH login's monitor is.

    A frozen process does not show which call was restarted, so that is known from its `earlier_poll`.
    """
    if len(procfs.threads(pid)) > 1 or not (call := current_call(pid)):
        return True
    number, first, second, *_ = [_POLL, *earlier_poll] if call == [ptrace.RESTART_SYSCALL, *earlier_poll] else call
    if number in (_READ, _READV, _RECVFROM, _RECVMSG):
        return first in descriptors
    with ProcessMemory(pid) as memory:
        if number in (_POLL, _PPOLL):
            entries = _POLL_ENTRY.iter_unpack(memory.read(first, second % 2**32 * _POLL_ENTRY.size))
            return any(descriptor in descriptors for descriptor, _, _ in entries)
        if number in (_SELECT, _PSELECT6) and second:
            wanted = int.from_bytes(memory.read(second, (first % 2**32 + 7) // 8), "little")
            return any(wanted >> descriptor & 1 for descriptor in descriptors)
    return number not in (_WAIT4, _WAITID)


def pending(pid: int, except_inodes: Collection[int]) -> set[str]:
    """The process's readable descriptors and pending signals, each as a phrase."""
    status = procfs.fields(f"/proc/{pid}/status")
    name, signals = status["Name"], int(status["SigPnd"], 16) | int(status["ShdPnd"], 16)
    found = {f"signal {number + 1} for {name} ({pid})" for number in range(64) if signals >> number & 1}
    for descriptor, link in procfs.descriptors(pid).items():
        if link not in _NOT_INPUT and procfs.socket_inode(link) not in except_inodes and _readable(pid, descriptor):
            found.add(f"input for {name} ({pid}) on {link}")
    return found


def _readable(pid: int, descriptor: int) -> bool:
    with contextlib.suppress(OSError):  # Closed meanwhile.
        # Closing a borrowed file could flush it, and a file is always ready anyway.
        if stat.S_IFMT(os.stat(f"/proc/{pid}/fd/{descriptor}").st_mode) in (stat.S_IFREG, stat.S_IFDIR):
            return False
        borrowed = libc.borrow_descriptor(pid, descriptor)
        try:
            poll = select.poll()
            poll.register(borrowed, select.POLLIN)
            return bool(poll.poll(0))
        finally:
            os.close(borrowed)
    return False
