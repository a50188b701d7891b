"""The sandbox's rules: what becomes of each system call that the seccomp filter stops."""

import fcntl
import ipaddress
import mmap
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from seamless.linux.memory import ProcessMemory
from seamless.protocol.state import ReplayedCall, Span
from seamless.protocol.tracer import Restored
from seamless.sink import calls

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_HARMLESS_MAP_FLAGS = 0x4000 | mmap.MAP_POPULATE  # and MAP_NORESERVE
_MREMAP_MAYMOVE = 1
_MSG_ZEROCOPY, _MSG_FASTOPEN = 0x4000000, 0x20000000
_SEND_FLAGS_AT = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}
_SIGACTION_BYTES, _MMSGHDR_BYTES, _MOST_MESSAGES = 32, 64, 1024
_ITIMERVAL = struct.Struct("4q")


@dataclass(frozen=True)
class Verdict:
    """With none of these set, the call stops the copy."""

    runs: bool = False
    watch_result: bool = False
    answer: int | None = None


STOP, RUN, WATCH = Verdict(), Verdict(runs=True), Verdict(runs=True, watch_result=True)


class Sandbox:
    """Judges one copy's calls, and keeps those that are to be replayed. Only the last of a kind matters."""

    def __init__(
        self,
        copy: Restored,
        memory: ProcessMemory,
        datagram_inodes: Collection[int],
        inward: Sequence[Network],
        fixed: Sequence[Span],
        reserved: Sequence[Span],
    ) -> None:
        self._copy = copy
        self._memory = memory
        self._inward = inward
        self._fixed = fixed  # all that is not plain writable memory
        self._reserved = reserved  # inaccessible, and waiting to become plain memory
        self.sockets = {each.number: each.socket for each in copy.descriptors if each.socket}
        self._datagram_sockets = {number for number, inode in self.sockets.items() if inode in datagram_inodes}
        self._epolls = {each.number for each in copy.descriptors if each.watches is not None}
        self._logged: dict[object, ReplayedCall] = {}
        self._alarm: tuple[float | None, tuple[int, ...]] | None = None  # when it is due, and its interval
        self.brk = copy.brk

    def judge(self, name: str, arguments: Sequence[int], thread: int) -> Verdict:
        """`thread` counts from the leader."""
        try:
            if name in calls.IDENTITY:
                who = self._copy.identity
                answers = (who.tids[0], who.tids[thread], who.parent, who.uid, who.euid, who.gid, who.egid)
                return Verdict(answer=answers[calls.IDENTITY.index(name)] % 2**32)
            if self.points_into_shared_memory(name, arguments):
                return STOP
            if name in calls.MEMORY:
                return self._memory_call(name, arguments)
            if name in (*calls.RECEIVES, *calls.SENDS, *calls.QUERIES, "setsockopt"):
                return self._socket_call(name, arguments) if arguments[0] % 2**32 in self.sockets else STOP
            return self._other_call(name, arguments)
        except (OSError, struct.error, ValueError):  # A pointer or address that the original may make sense of.
            return STOP

    def points_into_shared_memory(self, name: str, arguments: Sequence[int]) -> bool:
        return any(span.start <= value < span.end for span in self._copy.shared for value in _used(name, arguments))

    def _socket_call(self, name: str, arguments: Sequence[int]) -> Verdict:
        descriptor, second, third = (value % 2**32 for value in arguments[:3])
        if name in calls.RECEIVES:
            return WATCH
        if name in calls.SENDS:
            flags = arguments[_SEND_FLAGS_AT[name]] if name in _SEND_FLAGS_AT else 0
            targets = self._destinations(name, arguments) if descriptor in self._datagram_sockets else ()
            inward = any(target in network for target in targets for network in self._inward)
            return STOP if inward or flags & (socket.MSG_OOB | _MSG_ZEROCOPY | _MSG_FASTOPEN) else WATCH
        if name == "setsockopt" and (second, third) in calls.SETTABLE_OPTIONS and 0 < arguments[4] % 2**32 <= 16:
            value = self._memory.read(arguments[3], arguments[4] % 2**32)
            return self._log((descriptor, second, third), name, (descriptor, second, third, 0, len(value)), value, 3)
        if name == "fcntl" and second == fcntl.F_SETFL and not third & ~(os.O_NONBLOCK | os.O_ACCMODE):
            return self._log(self.sockets[descriptor], name, (descriptor, second, third))
        harmless = {
            "getsockname": True,
            "getpeername": True,
            "getsockopt": (second, third) in calls.READABLE_OPTIONS,
            "ioctl": second in calls.HARMLESS_IOCTLS,
            "fcntl": second == fcntl.F_GETFL,
        }
        return RUN if harmless.get(name) else STOP

    def _destinations(
        self, name: str, arguments: Sequence[int]
    ) -> Iterator[ipaddress.IPv4Address | ipaddress.IPv6Address]:
        count = {"sendmsg": 1, "sendmmsg": min(arguments[2] % 2**32, _MOST_MESSAGES)}.get(name, 0)
        headers = (self._memory.read(arguments[1] + index * _MMSGHDR_BYTES, 8) for index in range(count))
        pointers = [arguments[4]] if name == "sendto" else [int.from_bytes(header, "little") for header in headers]
        for pointer in filter(None, pointers):
            if struct.unpack("H", self._memory.read(pointer, 2))[0] == socket.AF_INET6:
                address = ipaddress.IPv6Address(self._memory.read(pointer + 8, 16))
                yield address.ipv4_mapped or address
            else:
                yield ipaddress.IPv4Address(self._memory.read(pointer + 4, 4))

    def _memory_call(self, name: str, arguments: Sequence[int]) -> Verdict:
        """Only plain writable memory may come and go. The delta finds what changed by comparing."""
        start, length, third, fourth = arguments[:4]
        if name == "brk":
            return WATCH
        if name == "mmap":
            plain = fourth % 2**32 & ~_HARMLESS_MAP_FLAGS == mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            return RUN if plain and third == _READ_WRITE else STOP
        if name == "mprotect":
            commits = any(span.start <= start and start + length <= span.end for span in self._reserved)
            return RUN if commits and third == _READ_WRITE else STOP
        if any(span.start < start + length and start < span.end for span in self._fixed):
            return STOP
        harmless = {"munmap": True, "mremap": fourth in (0, _MREMAP_MAYMOVE), "madvise": third == mmap.MADV_DONTNEED}
        return RUN if harmless[name] else STOP

    def _other_call(self, name: str, arguments: Sequence[int]) -> Verdict:
        first, second = arguments[0] % 2**32, arguments[1]
        if name == "futex":
            return RUN if second % 2**32 & calls.FUTEX_COMMAND in calls.FUTEX_OPERATIONS else STOP
        if name in calls.WAITS:
            return RUN
        if name == "epoll_ctl" and first in self._epolls:
            return RUN
        if name == "rt_sigaction" and 0 < first <= 64 and arguments[3] == 8:
            action = self._memory.read(second, _SIGACTION_BYTES) if second else b""
            return self._log(("signal", first), name, (first, 0, 0, 8), action, 1) if action else RUN
        if name == "getitimer" and first == 0:  # The other two count CPU time, and stay with the original.
            return RUN
        if name == "alarm":
            return self._arm(first, (0, 0))
        if name == "setitimer" and first == 0 and second:
            timer = _ITIMERVAL.unpack(self._memory.read(second, _ITIMERVAL.size))
            valid = min(timer) >= 0 and max(timer[1::2]) < 10**6 and timer[2] < 2**32
            return self._arm(timer[2] + timer[3] / 1e6, timer[:2]) if valid else STOP
        return STOP

    def _log(self, key: object, name: str, arguments: tuple[int, ...], buffer: bytes = b"", at: int = 0) -> Verdict:
        self._logged[key] = ReplayedCall(calls.NUMBERS[name], arguments, buffer, at)
        return RUN

    def _arm(self, seconds: float, interval: tuple[int, ...]) -> Verdict:
        self._alarm = (time.monotonic() + seconds if seconds else None, interval)
        return RUN

    def replayed_calls(self) -> list[ReplayedCall]:
        replayed = list(self._logged.values())
        if self._alarm:
            due, interval = self._alarm
            microseconds = max(1, int((due - time.monotonic()) * 1e6)) if due else 0
            timer = _ITIMERVAL.pack(*interval, *divmod(microseconds, 10**6))
            replayed.append(ReplayedCall(calls.NUMBERS["setitimer"], (0,), timer, 1))
        return replayed


def _used(name: str, arguments: Sequence[int]) -> Sequence[int]:
    """The arguments that may be pointers. A register that the call ignores may hold anything."""
    if name == "futex":
        return arguments[:1]
    if name in calls.CLOCKS:
        return arguments[: 1 if name == "time" else 2]
    if name in calls.WAITS:
        return [arguments[calls.WAITS[name]]]
    return arguments[1:2] if name in (*calls.RECEIVES, *calls.SENDS) else ()
