"""When a VM must be awake whatever its traffic: for due work, in its awake hours, and after its longest park."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from importlib.resources import files

from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.config.values import HOUSEKEEPING
from seamless.orchestrator.idle.updates import update_turn
from seamless.protocol.idle import Due, Schedule
from seamless.protocol.text import printable

_HOUSEKEEPING = tomllib.loads((files("seamless.orchestrator.idle") / "housekeeping.toml").read_text())["patterns"]
FROM_DISK_SECONDS = 30  # beyond `wake_lead`
_WORK = {"cron": "the cron job", "at": "the at job", "timer": "the timer", "dhcp": "the renewal of the DHCP lease on"}


@dataclass(frozen=True)
class Alarm:
    in_seconds: float  # never negative
    cause: str
    for_work: bool = True  # The VM parks again when that is over.


def next_wake(
    schedule: Schedule, settings: VmSettings, now: datetime, name: str = "", rested_seconds: float = 0
) -> Alarm | None:
    """For a park that begins `now`, with the schedule as read then. A park within awake hours outlasts them.

    The VM's name places its turn in the update window. `rested_seconds` are those of the rounds before this park.
    """
    alarms = [
        Alarm(max(0.0, due.in_seconds - lead_seconds(due, settings)), f"{describe_due(due)} is due")
        for due in schedule.due
        if counts(due, settings)
    ]
    for hours in settings.awake_hours:
        alarms.append(Alarm(hours.begin_in_seconds(now), f"its awake hours, {hours}, begin", for_work=False))
    if turn := update_turn(name, settings):
        alarms.append(Alarm(turn.begin_in_seconds(now), f"its turn for updates, {turn}, begins"))
    if (longest := settings.max_park_seconds) is not None:
        cause = f"it has been parked for its max_park of {show_duration(longest)}"
        alarms.append(Alarm(max(0.0, longest - rested_seconds), cause, for_work=False))
    return min(alarms, key=lambda alarm: alarm.in_seconds, default=None)


def counts(due: Due, settings: VmSettings) -> bool:
    skipped = [*settings.skip_timers, *(_HOUSEKEEPING if HOUSEKEEPING in settings.skip_timers else ())]
    return due.kind == "dhcp" or _matches(due, settings.wake_for) or not _matches(due, skipped)


def lead_seconds(due: Due, settings: VmSettings) -> float:
    """The host needs time to wake the VM, and then the guest to notice the time."""
    from_disk_seconds = FROM_DISK_SECONDS if settings.strategy == "disk" else 0
    return settings.wake_lead_seconds + from_disk_seconds + max(0.0, due.lead_seconds)


def describe_due(due: Due) -> str:
    return f"{_WORK.get(due.kind, 'the job')} {printable(due.name)}"


def _matches(due: Due, patterns: Iterable[str]) -> bool:
    """A timer also goes by its service's name, and a user's by its name without the user."""
    if due.kind != "timer":
        return any(pattern == due.name or fnmatchcase(due.name, pattern) for pattern in patterns)
    timer = due.name.rpartition("/")[2]
    stem = timer.removesuffix(".timer")
    names = (due.name, timer, due.unit or f"{stem}.service")
    return any(pattern in (*names, stem) or any(fnmatchcase(name, pattern) for name in names) for pattern in patterns)
