"""Wait longer before parking a VM whose parks are short or fail."""

import math
from dataclasses import dataclass

from seamless.config.settings import VmSettings
from seamless.protocol.api import WakeReport

_PLANNED_WAKES = ("request", "timer", "upkeep")
_MAX_DOUBLINGS = 32


@dataclass(frozen=True)
class Backoff:
    setbacks: int = 0  # short or failed parks in a row
    failure: str | None = None  # of the last park
    failed_at: float = -math.inf

    def after_wake(self, report: WakeReport, parked_seconds: float, settings: VmSettings) -> "Backoff":
        if parked_seconds >= settings.short_park_seconds:
            return Backoff()
        return Backoff(self.setbacks + (report.kind not in _PLANNED_WAKES))

    def after_failure(self, failure: str, at: float) -> "Backoff":
        return Backoff(self.setbacks + 1, failure, at)

    def wait_seconds(self, idle_after_seconds: float, settings: VmSettings) -> float:
        """One setback is chance. Each further one doubles the wait."""
        doubled = idle_after_seconds * 2.0 ** min(max(0, self.setbacks - 1), _MAX_DOUBLINGS)
        return min(doubled, idle_after_seconds + settings.backoff_max_seconds)
