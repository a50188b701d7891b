"""Deadlines that only guard against a hang. Their time stands still while whoever is awaited is at work."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
STRETCH = 10  # A loop that never ends is work too, so a wait lasts at most this many times its seconds.
_LOOK_SECONDS = 0.25


class Patience:
    def __init__(self, seconds: float, works: Callable[[], bool] = lambda: False) -> None:
        self.allowed_seconds, self._most_seconds = seconds, seconds * STRETCH
        self._works = works
        self._started = self._looked_at = time.monotonic()

    def next_wait_seconds(self) -> float:
        """How long to wait before asking again. 0 once it has run out."""
        now = time.monotonic()
        if now - self._looked_at >= _LOOK_SECONDS:  # A wait that ends sooner costs no look.
            if self._works():
                self.allowed_seconds = min(self.allowed_seconds + now - self._looked_at, self._most_seconds)
            self._looked_at = now
        return max(0, min(self._started + self.allowed_seconds - now, _LOOK_SECONDS))

    def call(self, function: Callable[[], T]) -> T:
        """For what cannot wait in pieces. After a `TimeoutError` it goes on in the background."""
        results: list[T] = []
        errors: list[Exception] = []

        def attempt() -> None:
            try:
                results.append(function())
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=attempt, name="patience", daemon=True)
        thread.start()
        while thread.is_alive():
            if not (seconds := self.next_wait_seconds()):
                raise TimeoutError(f"no answer within {self.allowed_seconds:.3g} s")
            thread.join(seconds)
        if errors:
            raise errors[0]
        return results[0]
