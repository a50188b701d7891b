"""Give a running VM's memory back a step at a time, and back off as soon as it reads pages in again.

Refaults are measured as the growth of its cgroup, which works the same on cgroup v1, where there is no PSI.
"""

import time
from collections.abc import Callable

from seamless.linux import procfs
from seamless.swap_suspend import pages
from seamless.swap_suspend.cap import Cap

_MIB = 1 << 20
LOOK_SECONDS = 1.0
_STEP_SHARE, _LEAST_STEP_BYTES = 1 / 8, 2 * _MIB
_REFAULTED_SHARE = 1 / 2  # of a step, which shows that it reached the working set
_SETBACKS = 3  # in a row, that end the first squeeze. One alone may be a chore of the guest's, or a slow disk.
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 15.0, 120.0
_BURST_BYTES = 8 * _MIB  # between two looks
_WORK_BYTES, _WORK_SHARE = 128 * _MIB, 1 / 4  # of what was out. Housekeeping needs less.
_BUSY_CORES = 0.5


class Squeezer:
    def __init__(self, cap: Cap, pid: int, floor_bytes: int) -> None:
        self._cap, self._pid, self._floor_bytes = cap, pid, floor_bytes
        self._least_bytes = self._last_bytes = cap.own_bytes()  # after the last step, and at the last look
        self._aim: tuple[int, int] | None = None  # the size before the last step, and the step, until it is judged
        self._is_read_back = False
        self._rest_seconds = self._rest_until = 0.0
        self._cpu = time.monotonic(), procfs.cpu_seconds(pid)

    def squeeze(self, proceed: Callable[[], None], wait: Callable[[float], object]) -> None:
        """Down to the working set. `proceed` may raise."""
        setbacks = 0
        while setbacks < _SETBACKS:
            proceed()
            self._step(proceed)
            wait(LOOK_SECONDS)
            self._rest_seconds = 0
            self._judge_step()
            setbacks = setbacks + 1 if self._rest_seconds else 0

    def look(self, proceed: Callable[[], None], has_room: Callable[[int], bool]) -> str:
        """To be called every `LOOK_SECONDS` from then on. Returns what is worth telling."""
        (then, used), now = self._cpu, time.monotonic()
        self._cpu = now, procfs.cpu_seconds(self._pid)
        self._judge_step()
        size_bytes = self._cap.own_bytes()
        if size_bytes - self._last_bytes > _BURST_BYTES:
            self._rest_until = max(self._rest_until, now + _SHORTEST_REST_SECONDS)
        self._last_bytes, read_bytes = size_bytes, size_bytes - self._least_bytes
        swapped_bytes = procfs.swapped_bytes(self._pid)
        is_at_work = read_bytes > max(_WORK_BYTES, (read_bytes + swapped_bytes) * _WORK_SHARE)
        if is_at_work and not self._is_read_back and has_room(swapped_bytes):
            self._is_read_back, self._rest_until = True, now + _LONGEST_REST_SECONDS
            pages.read_all_back(self._pid)
            return f"it has needed {read_bytes // _MIB} MiB again, so the rest of its memory was read back too"
        if now >= self._rest_until and self._cpu[1] - used < _BUSY_CORES * (now - then):
            self._step(proceed)
        return ""

    def _step(self, proceed: Callable[[], None]) -> None:
        before_bytes = self._cap.charged_bytes()
        step_bytes = max(_LEAST_STEP_BYTES, int(before_bytes * _STEP_SHARE))
        self._cap.squeeze(max(self._floor_bytes, before_bytes - step_bytes), proceed)
        self._aim, self._is_read_back = (before_bytes, step_bytes), False
        self._least_bytes = self._last_bytes = self._cap.own_bytes()

    def _judge_step(self) -> None:
        """A step that has not lasted, or that freed nothing, doubles the rest before the next."""
        if self._aim:
            (before_bytes, step_bytes), self._aim = self._aim, None
            has_lasted = before_bytes - self._cap.charged_bytes() > step_bytes * (1 - _REFAULTED_SHARE)
            longer = min(max(2 * self._rest_seconds, _SHORTEST_REST_SECONDS), _LONGEST_REST_SECONDS)
            self._rest_seconds = 0 if has_lasted else longer
            self._rest_until = time.monotonic() + self._rest_seconds
