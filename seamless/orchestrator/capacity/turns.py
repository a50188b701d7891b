"""Wakes that come together take turns, one for each CPU, so that each is over as fast as it would be alone."""

import threading
import time
from collections import deque

_TURN_SECONDS = 0.25  # A VM that is slow, or has nothing to say, holds up the next no longer than this.
_MOST_WAIT_SECONDS = 5.0


class Turns:
    """First come, first served."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._lock = threading.Lock()
        self._ends_at: dict[str, float] = {}
        self._line: deque[threading.Condition] = deque()  # Only the first is roused, however many wait.

    def take(self, vm: str) -> None:
        give_up_at, called = time.monotonic() + _MOST_WAIT_SECONDS, threading.Condition(self._lock)
        with self._lock:
            self._line.append(called)
            while (now := time.monotonic()) < (until := min(give_up_at, self._due_at(called))):
                called.wait(until - now)
            self._line.remove(called)
            self._ends_at[vm] = now + _TURN_SECONDS
            self._call_next()

    def end(self, vm: str) -> None:
        with self._lock:
            if self._ends_at.pop(vm, None):
                self._call_next()

    def _due_at(self, waiter: threading.Condition) -> float:
        if waiter is not self._line[0]:
            return float("inf")
        ends = sorted(self._ends_at.values())
        return ends[-self._at_once] if len(ends) >= self._at_once else 0.0

    def _call_next(self) -> None:
        if self._line:
            self._line[0].notify()
