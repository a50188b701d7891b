"""A copy's time. Its monotonic clocks stand still, as its guest's do, so that the graft sets none of them back.

No timeout can then fall due, so a timed wait lasts until its event comes. The wall clock runs on.
"""

import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass

from seamless.linux import procfs
from seamless.linux.memory import ProcessMemory
from seamless.sink import calls

_PAIR = struct.Struct("qq")
_REALTIME_COARSE, _MONOTONIC_COARSE = 5, 6
_WALL_CLOCKS = (time.CLOCK_REALTIME, _REALTIME_COARSE)
_TIMER_ABSTIME, _FUTEX_WAIT_BITSET = 1, 9
# Each reading is a little later than the last, for code that spins until the clock has moved.
_TICK_NS, _MOST_TICKED_NS = 1000, 200_000_000


class Clock:
    """One for each group."""

    def __init__(self, pid: int, monotonic_ns: int = 0, boottime_ns: int = 0) -> None:
        """It begins at the freeze, or if that is not given, where the copy's time namespace has come to."""
        rows = map(str.split, procfs.text(f"/proc/{pid}/timens_offsets").splitlines())
        offsets = {name: int(seconds) * 10**9 + int(nanoseconds) for name, seconds, nanoseconds in rows}
        self._monotonic_ns = monotonic_ns or time.monotonic_ns() + offsets["monotonic"]
        self._boottime_ns = boottime_ns or time.clock_gettime_ns(time.CLOCK_BOOTTIME) + offsets["boottime"]
        self._ticked_ns = 0
        self.skipped_ns = 0  # by a trial, which moves every clock

    def now_ns(self, clock: int = time.CLOCK_MONOTONIC) -> int | None:
        """None for a clock whose value only the guest knows, such as that of CPU time."""
        if clock in _WALL_CLOCKS:
            return time.time_ns() + self.skipped_ns
        monotonic = dict.fromkeys((time.CLOCK_MONOTONIC, _MONOTONIC_COARSE), self._monotonic_ns)
        start_ns = {**monotonic, time.CLOCK_BOOTTIME: self._boottime_ns}.get(clock)
        return None if start_ns is None else start_ns + self._ticked_ns + self.skipped_ns

    def answer(self, name: str, arguments: Sequence[int], memory: ProcessMemory) -> int | None:
        """Carry out one of `calls.CLOCKS`, and return its result. None if it cannot be done here."""
        self._ticked_ns = min(self._ticked_ns + _TICK_NS, _MOST_TICKED_NS)
        clock, target = arguments[:2] if name == "clock_gettime" else (time.CLOCK_REALTIME, arguments[0])
        if (now_ns := self.now_ns(clock % 2**32)) is None:
            return None
        seconds, nanoseconds = divmod(now_ns, 10**9)
        value = _PAIR.pack(seconds, nanoseconds // 1000 if name == "gettimeofday" else nanoseconds)
        if target:
            memory.write(target, value[:8] if name == "time" else value)
        if name == "gettimeofday" and arguments[1]:
            memory.write(arguments[1], bytes(8))  # The time zone, which is obsolete.
        return seconds if name == "time" else 0


@dataclass(frozen=True)
class Timeout:
    argument: int
    is_pointer: bool  # or else a number of milliseconds
    in_ns: int  # 0 if it is over


def timeout_of(name: str, arguments: Sequence[int], memory: ProcessMemory, clock: Clock) -> Timeout | None:
    """Of one of `calls.WAITS`. None if it has none."""
    at, operation = calls.WAITS[name], arguments[1] % 2**32
    if name in calls.WAITS_IN_MILLISECONDS:
        milliseconds = arguments[at] % 2**32
        return Timeout(at, False, milliseconds * 10**6) if milliseconds < 2**31 else None
    if not arguments[at] or (name == "futex" and operation & calls.FUTEX_COMMAND not in calls.FUTEX_WAITS):
        return None
    seconds, fraction = _PAIR.unpack(memory.read(arguments[at], _PAIR.size))
    value_ns, since_ns = seconds * 10**9 + fraction * (1000 if name == "select" else 1), None
    if name == "futex" and operation & calls.FUTEX_COMMAND == _FUTEX_WAIT_BITSET:
        since_ns = clock.now_ns(time.CLOCK_REALTIME if operation & calls.FUTEX_REALTIME else time.CLOCK_MONOTONIC)
    elif name == "clock_nanosleep" and operation & _TIMER_ABSTIME:
        since_ns = clock.now_ns(arguments[0] % 2**32)
    return Timeout(at, True, max(0, value_ns - (since_ns or 0)))
