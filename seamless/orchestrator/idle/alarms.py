"""When a VM must be awake whatever its traffic: for due work, in its awake hours, and after its longest park."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from fnmatch import fnmatchcase
from importlib.resources import files

from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.config.values import HOUSEKEEPING
from seamless.orchestrator.idle.updates import update_turn
from seamless.protocol.idle import Due, Schedule
from seamless.protocol.text import printable

_HOUSEKEEPING = tomllib.loads((files("seamless.orchestrator.idle") / "housekeeping.toml").read_text())["patterns"]
_WORK = {"cron": "the cron job", "timer": "the timer", "dhcp": "the renewal of the DHCP lease on"}


@dataclass(frozen=True)
class Alarm:
    in_seconds: float  # never negative
    cause: str


def next_wake(schedule: Schedule, settings: VmSettings, now: datetime, name: str = "") -> Alarm | None:
    """For a park that begins `now`, with the schedule as read then. A park within awake hours outlasts them.

    The VM's name places its turn in the update window.
    """
    alarms = [
        Alarm(max(0.0, due.in_seconds - lead_seconds(due, settings)), f"{describe_due(due)} is due")
        for due in schedule.due
        if counts(due, settings)
    ]
    for start, end in settings.awake_hours:
        alarms.append(Alarm(seconds_until(start, now), f"its awake hours, {describe_hours(start, end)}, begin"))
    if turn := update_turn(name, settings):
        alarms.append(Alarm(seconds_until(turn[0], now), f"its turn for updates, {describe_hours(*turn)}, begins"))
    if (longest := settings.max_park_seconds) is not None:
        alarms.append(Alarm(longest, f"it has been parked for its max_park of {show_duration(longest)}"))
    return min(alarms, key=lambda alarm: alarm.in_seconds, default=None)


def counts(due: Due, settings: VmSettings) -> bool:
    skipped = [*settings.skip_timers, *(_HOUSEKEEPING if HOUSEKEEPING in settings.skip_timers else ())]
    return due.kind == "dhcp" or _matches(due.name, settings.wake_for) or not _matches(due.name, skipped)


def lead_seconds(due: Due, settings: VmSettings) -> float:
    """The host needs time to wake the VM, and then the guest to notice the time."""
    return settings.wake_lead_seconds + max(0.0, due.lead_seconds)


def describe_due(due: Due) -> str:
    return f"{_WORK.get(due.kind, 'the job')} {printable(due.name)}"


def describe_hours(start: time, end: time) -> str:
    return f"{start:%H:%M}-{end:%H:%M}"


def seconds_until(clock: time, now: datetime) -> float:
    """Until the host's clock next shows this time, a change of summer time included."""
    today = now.astimezone().date()
    waits = (datetime.combine(today + timedelta(days), clock).timestamp() - now.timestamp() for days in range(3))
    return next(wait for wait in waits if wait > 0)


def is_within(start: time, end: time, now: datetime) -> bool:
    return seconds_until(end, now) < seconds_until(start, now)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(pattern in (name, name.removesuffix(".timer")) or fnmatchcase(name, pattern) for pattern in patterns)
