"""Each VM's daily turn to be awake for its security updates."""

import hashlib
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta

from seamless.config.settings import VmSettings
from seamless.orchestrator.idle.process_rules import rule_for
from seamless.protocol.idle import REFRESH_UNITS, Usage

# Overdue timers start as soon as the guest's clock is set. From then on their units keep the VM awake.
_TURN_SECONDS = 120
_DAY_SECONDS = 86400


def update_turn(name: str, settings: VmSettings) -> tuple[time, time] | None:
    """Its start and end. Only a VM that parks by itself has one."""
    if not name or settings.update_window is None or settings.idle_after_seconds is None or settings.observe_only:
        return None
    opens, closes = (datetime.combine(date(2000, 1, 1), clock) for clock in settings.update_window)
    room_seconds = int((closes - opens).total_seconds()) % _DAY_SECONDS - _TURN_SECONDS
    offset_seconds = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) % (max(0, room_seconds) + 1)
    start = opens + timedelta(seconds=offset_seconds)
    return start.time(), (start + timedelta(seconds=_TURN_SECONDS)).time()


def running_update(usage: Usage, settings: VmSettings) -> str | None:
    """A package unit that must be left to finish."""
    return next((unit for unit in usage.package_units if rule_for(settings, "", unit)[0] != "ignore"), None)


@dataclass
class Refresh:
    """An upgrade needs fresh package lists, but their timer may fire at any wake, hours after the VM's turn.

    So each turn entitles the VM to finish one refresh, although the rules ignore it otherwise.
    """

    owed: bool = False
    running: bool = False

    def follow(self, usage: Usage, in_turn: bool) -> None:
        was_running, self.running = self.running, any(unit in REFRESH_UNITS for unit in usage.package_units)
        if was_running and not self.running:
            self.owed = False
        elif in_turn:
            self.owed = True

    def applied_to(self, settings: VmSettings) -> VmSettings:
        if not self.owed:
            return settings
        return replace(settings, guard_processes=(*settings.guard_processes, *REFRESH_UNITS))
