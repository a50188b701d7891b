"""Each VM's daily turn to be awake for its security updates."""

import hashlib
import math
import time
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta

from seamless.config.hours import Hours
from seamless.config.settings import VmSettings
from seamless.orchestrator.idle.process_rules import rule_for
from seamless.protocol.idle import REFRESH_UNITS, Usage

_TURN_SECONDS = 120
_STARTING_SECONDS = 10  # From then on the units keep the VM awake.
_DAY_SECONDS = 86400


def update_turn(name: str, settings: VmSettings) -> Hours | None:
    if not name or (window := settings.update_window) is None or settings.observe_only:
        return None
    opens, closes = (datetime.combine(date(2000, 1, 1), clock) for clock in (window.start, window.end))
    room_seconds = (int((closes - opens).total_seconds()) % _DAY_SECONDS or _DAY_SECONDS) - _TURN_SECONDS
    offset_seconds = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) % (max(0, room_seconds) + 1)
    start = opens + timedelta(seconds=offset_seconds)
    days = frozenset((day + start.day - opens.day) % 7 for day in window.days)
    return Hours(start.time(), (start + timedelta(seconds=_TURN_SECONDS)).time(), days)


def running_update(usage: Usage, settings: VmSettings) -> str | None:
    """A package unit that must be left to finish."""
    return next((unit for unit in usage.package_units if rule_for(settings, "", unit)[0] != "ignore"), None)


@dataclass
class Refresh:
    """An upgrade needs fresh package lists.

    So each turn entitles the VM to finish one refresh, although the rules ignore it otherwise.
    """

    owed: bool = False
    running: bool = False
    started_at: float = -math.inf  # when the guest last started its updates for a turn, on the monotonic clock

    @property
    def is_started(self) -> bool:
        return time.monotonic() - self.started_at <= _TURN_SECONDS

    def follow(self, usage: Usage, in_turn: bool) -> None:
        was_running, self.running = self.running, any(unit in REFRESH_UNITS for unit in usage.package_units)
        if was_running and not self.running:
            self.owed = False
        elif in_turn and not self.is_started:
            self.owed = True

    def applied_to(self, settings: VmSettings) -> VmSettings:
        if self.is_started and time.monotonic() - self.started_at > _STARTING_SECONDS:  # The turn has done its part.
            settings = replace(settings, update_window=None)
        if not self.owed:
            return settings
        return replace(settings, guard_processes=(*settings.guard_processes, *REFRESH_UNITS))
