"""Find out whether a gateway sends heartbeats of its own, which a copy whose clock stands still would never send.

Before it starts, the copy is run ahead in time with nothing that it does allowed to take effect, and is then put back.
Time moves only while all its threads wait, and then to the soonest timeout. If each thread moved the clock itself,
one that ticks fast could use up the trial before another had had a CPU. A thread that waits in epoll for another's
nudge, as in Go's scheduler, gets that too, although the write to their eventfd or pipe is only pretended.
"""

import errno
from collections.abc import Callable, Collection, Sequence

from seamless.linux.memory import ProcessMemory
from seamless.sink import calls
from seamless.sink.clock import Clock, timeout_of
from seamless.sink.sandbox import STOP, WATCH, Sandbox, Verdict

_HORIZON_NS = 3600 * 10**9
_MOST_TIMEOUTS = 200
_UNTIL_NUDGED_NS, _POLLING_NS = 2**62, 50_000_000
_NUDGE_BYTES = (1, 8)
_PRETENDED = ("epoll_ctl", "setsockopt", "rt_sigaction", "alarm", "setitimer", "madvise", "munmap")
_HARMLESS = (*calls.WAITS, *calls.IDENTITY, "mmap", "getsockname", "getpeername", "getsockopt", "ioctl", "getitimer")


class Trial:
    def __init__(self, clock: Clock, sandbox: Sandbox, memory: ProcessMemory, blocking: Collection[int]) -> None:
        self._clock, self._sandbox, self._memory, self._blocking = clock, sandbox, memory, blocking
        self._timeouts = 0
        self._asked_ns: int | None = None  # the timeout of the call that is being judged
        self._is_nudged = False  # for good: Go writes no more until it has read the last, which it never will here
        self.held: dict[int, tuple[int, Callable[[int], object]]] = {}  # when each thread is due, and what resumes it
        self.heartbeats: dict[int, float] = {}  # for each socket's inode, after how many seconds the first came

    def skip(self, nanoseconds: int) -> bool:
        """Whether this timeout is within the trial. Its call is then to end at once, and its thread waits here."""
        self._timeouts += 1
        if self._timeouts > _MOST_TIMEOUTS or max(nanoseconds, self._clock.skipped_ns) > _HORIZON_NS:
            return False
        self._asked_ns = nanoseconds
        return True

    def resume(self, tid: int, go_on: Callable[[int], object]) -> None:
        """After the thread's call has been judged."""
        if self._asked_ns is None:
            go_on(tid)
        else:
            self.held[tid], self._asked_ns = (self._clock.skipped_ns + self._asked_ns, go_on), None

    def has_due(self) -> bool:
        return any(due_ns < _UNTIL_NUDGED_NS for due_ns, _ in self.held.values())

    def release_soonest(self) -> None:
        """Steps grow, to get past a timer that ticks."""
        tid = min(self.held, key=lambda tid: self.held[tid][0])
        due_ns, go_on = self.held.pop(tid)
        if due_ns < _UNTIL_NUDGED_NS:
            self._clock.skipped_ns = max(due_ns, self._clock.skipped_ns * 9 // 8)
        go_on(tid)

    def _nudge(self) -> None:
        if not self._is_nudged:
            waiting = {tid: go_on for tid, (due_ns, go_on) in self.held.items() if due_ns >= _UNTIL_NUDGED_NS}
            self.held |= {tid: (self._clock.skipped_ns, go_on) for tid, go_on in waiting.items()}
        self._is_nudged = True

    def judge(self, name: str, arguments: Sequence[int], thread: int) -> Verdict:
        inode = self._sandbox.sockets.get(arguments[0] % 2**32)
        is_plain = name in ("write", "sendto")
        # Output that it had ready at the freeze is no heartbeat, if the trial can go on past it.
        if name in calls.SENDS and inode and (self._clock.skipped_ns or not is_plain):
            self.heartbeats.setdefault(inode, self._clock.skipped_ns / 1e9)
        if is_plain:  # A line for its log, too, may come before a heartbeat.
            if not inode and arguments[2] in _NUDGE_BYTES:
                self._nudge()
            return Verdict(answer=arguments[2])
        if name in calls.RECEIVES and inode and inode not in self._blocking:
            return Verdict(answer=2**64 - errno.EAGAIN)
        if name.startswith("epoll_") and name in calls.WAITS:  # It would use up an edge, or disarm a watch.
            timeout = timeout_of(name, arguments, self._memory, self._clock)
            if not (timeout and self.skip(timeout.in_ns)) and not (self._is_nudged and self.skip(_POLLING_NS)):
                self._asked_ns = _UNTIL_NUDGED_NS
            return Verdict(answer=0)
        if name in _PRETENDED:
            return Verdict(answer=0)
        if name == "brk":  # A heap that has grown does no harm.
            return WATCH if arguments[0] >= self._sandbox.brk else STOP
        return self._sandbox.judge(name, arguments, thread) if name in _HARMLESS else STOP
