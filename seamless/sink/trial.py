"""Find out whether a gateway sends heartbeats of its own, which a copy whose clock stands still would never send.

Before it starts, the copy is run ahead in time with nothing that it does allowed to take effect, and is then put back.
"""

from collections.abc import Sequence

from seamless.sink import calls
from seamless.sink.clock import Clock
from seamless.sink.sandbox import RUN, STOP, WATCH, Sandbox, Verdict

_HORIZON_NS = 3600 * 10**9
_MOST_TIMEOUTS = 200
_PRETENDED = ("epoll_ctl", "setsockopt", "rt_sigaction", "alarm", "setitimer", "madvise")


class Trial:
    def __init__(self, clock: Clock, sandbox: Sandbox) -> None:
        self._clock, self._sandbox = clock, sandbox
        self._timeouts = 0
        self.heartbeats: dict[int, float] = {}  # for each socket's inode, after how many seconds the first came

    def skip(self, nanoseconds: int) -> bool:
        """Let a timeout fall due at once, if it is within the trial. Steps grow, to get past a timer that ticks."""
        self._timeouts += 1
        if self._timeouts > _MOST_TIMEOUTS or max(nanoseconds, self._clock.skipped_ns) > _HORIZON_NS:
            return False
        self._clock.skipped_ns += max(nanoseconds, self._clock.skipped_ns // 8)
        return True

    def judge(self, name: str, arguments: Sequence[int], thread: int) -> Verdict:
        inode = self._sandbox.sockets.get(arguments[0] % 2**32)
        if name in calls.SENDS and inode and self._clock.skipped_ns:
            self.heartbeats.setdefault(inode, self._clock.skipped_ns / 1e9)
        if name == "write" and not inode:  # A line for its log may come before the heartbeat.
            return Verdict(answer=arguments[2])
        if name in _PRETENDED:
            return Verdict(answer=0)
        if name == "brk":  # A heap that has grown does no harm.
            return WATCH if arguments[0] >= self._sandbox.brk else STOP
        if name in calls.IDENTITY:
            return self._sandbox.judge(name, arguments, thread)
        return RUN if name in ("getsockname", "getpeername") and inode else STOP
