"""A VM that is awake for no use, and so is about to park again."""

import math
import time

_FRESH_SECONDS = 300


class Round:
    """One for each VM."""

    def __init__(self) -> None:
        self._woke_at = -math.inf
        self.rest_since: float | None = None  # of the last park

    @property
    def is_under_way(self) -> bool:
        return time.monotonic() - self._woke_at < _FRESH_SECONDS

    def begin(self, rest_since: float | None) -> None:
        self._woke_at, self.rest_since = time.monotonic(), rest_since

    def end(self) -> None:
        self._woke_at = -math.inf
