"""For the first moments of a wake, the gateways go before the rest of the guest.

Setting the clock has systemd work out all its timers again. That takes longer than serving a request does, and
touches memory that is in the host's swap.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Iterable
from pathlib import Path

from seamless.linux import procfs

SECONDS = 0.5
_FAVOURED = Path("/run/seamless-agent/favoured")  # for the next agent, should this one be killed
_MOST_THREADS = 128
_POLICY = os.SCHED_RR | os.SCHED_RESET_ON_FORK  # What they start meanwhile is not favoured.
_PRIORITY = 1  # below the agent, which must be able to end it


class HeadStart:
    def __init__(self) -> None:
        self._ends_at: float | None = None
        self.end()

    def give(self, pids: Iterable[int]) -> None:
        self.end()
        tids = list(itertools.islice((tid for pid in pids for tid in _ordinary_threads(pid)), _MOST_THREADS))
        with contextlib.suppress(OSError):
            _FAVOURED.write_text(" ".join(map(str, tids)))
            self._ends_at = time.monotonic() + SECONDS  # This clock stops while the guest is paused.
            for tid in tids:
                with contextlib.suppress(OSError):  # It has ended, or its cgroup allows no real-time tasks.
                    os.sched_setscheduler(tid, _POLICY, os.sched_param(_PRIORITY))

    def renew(self) -> None:
        if self._ends_at is not None:
            self._ends_at = time.monotonic() + SECONDS

    def seconds_left(self) -> float | None:
        """Ends it if there are none."""
        if self._ends_at is not None and self._ends_at <= time.monotonic():
            self.end()
        return None if self._ends_at is None else max(0.0, self._ends_at - time.monotonic())

    def end(self) -> None:
        self._ends_at = None
        with contextlib.suppress(FileNotFoundError):
            for tid in map(int, _FAVOURED.read_text().split()):
                with contextlib.suppress(OSError):
                    if os.sched_getscheduler(tid) == _POLICY:
                        os.sched_setscheduler(tid, os.SCHED_OTHER, os.sched_param(0))
            _FAVOURED.unlink()


def _ordinary_threads(pid: int) -> list[int]:
    try:
        return [tid for tid in procfs.threads(pid) if os.sched_getscheduler(tid) == os.SCHED_OTHER]
    except OSError:
        return []
