"""Whether to park a running VM now, and the sentence that says why. Nothing here has a side effect."""

import math
from dataclasses import dataclass
from datetime import datetime

from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.orchestrator.idle.activity import Activity
from seamless.orchestrator.idle.alarms import (
    counts,
    describe_due,
    describe_hours,
    is_within,
    lead_seconds,
    seconds_until,
)
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.updates import running_update, update_turn
from seamless.protocol.idle import Due, Schedule, Usage
from seamless.protocol.text import printable

PARKING_OFF = "automatic parking is off; turn it on with `seamless policy VM --idle-after 15min`"
_START_SECONDS = 10.0  # for due work to get going, and show as load
_QUIET_SECONDS = 5.0


@dataclass(frozen=True)
class Decision:
    park: bool
    reason: str
    wait_seconds: float = math.inf  # until the VM has been idle for long enough, if only that is missing
    quiet: bool = False  # nothing is using the VM or keeping it awake, so it could make room for another


@dataclass(frozen=True)
class Agenda:
    """The guest's work, each with the monotonic time at which it is due."""

    read_at: float = -math.inf
    work: tuple[tuple[float, Due], ...] = ()

    def updated(self, schedule: Schedule, now: float) -> "Agenda":
        """Work that is just starting has left the guest's schedule, but stays here."""
        starting = ((at, due) for at, due in self.work if now - _START_SECONDS < at <= now + 1)
        return Agenda(now, (*starting, *((now + max(0.0, due.in_seconds), due) for due in schedule.due)))


def decide(
    activity: Activity, agenda: Agenda, backoff: Backoff, settings: VmSettings, now: datetime, name: str = ""
) -> Decision:
    """As of the newest sample, which was taken `now`."""
    if settings.idle_after_seconds is None:
        return Decision(False, PARKING_OFF)
    sample = activity.sample
    if duty := obstacle(sample.usage, settings, now, name) or _due_work(agenda, sample.at, settings):
        return Decision(False, duty)

    needed_seconds = backoff.wait_seconds(settings.idle_after_seconds, settings)
    quiet = activity.idle_seconds >= min(_QUIET_SECONDS, settings.idle_after_seconds)
    retry_seconds = backoff.failed_at + needed_seconds - sample.at
    idle_wait_seconds = 0 if sample.usage.park_requested else needed_seconds - activity.idle_seconds
    if retry_seconds > 0 and (sample.usage.park_requested or activity.last_use is None):
        wait_seconds = max(retry_seconds, idle_wait_seconds)
        reason = f"its last park failed ({backoff.failure}); the next try is in {_time(wait_seconds)}"
        return Decision(False, reason, wait_seconds, quiet)
    if sample.usage.park_requested:
        return Decision(True, "the guest asked to be parked", 0, quiet)
    if max(idle_wait_seconds, retry_seconds) <= 0:
        return Decision(True, f"idle for {_time(activity.idle_seconds)}", 0, quiet)

    reason = f"{_last_use(activity)}; it parks after {_time(needed_seconds)} without use"
    if needed_seconds > settings.idle_after_seconds:
        usual = _time(settings.idle_after_seconds)
        reason += f" instead of {usual}, backing off after {backoff.setbacks} short or failed parks"
    return Decision(False, reason, max(idle_wait_seconds, retry_seconds), quiet)


def obstacle(usage: Usage, settings: VmSettings, now: datetime, name: str) -> str | None:
    """What keeps the VM awake however idle it is."""
    if usage.inhibitors:
        return f"the guest inhibits parking: {printable(', '.join(usage.inhibitors))[:500]}"
    if unit := running_update(usage, settings):
        return f"a package update is running: {printable(unit)[:500]}"
    return _awake_hours(settings, now) or _update_turn(name, settings, now)


def _last_use(activity: Activity) -> str:
    if (use := activity.last_use) is None:
        return f"no use seen in {_time(activity.idle_seconds)} of watching"
    when = f"{_time(activity.idle_seconds)} ago" if activity.idle_seconds >= 1 else "just now"
    return f"last used {when}, by {printable(use.what)[:500]}"


def _awake_hours(settings: VmSettings, now: datetime) -> str | None:
    for start, end in settings.awake_hours:
        begin_seconds = seconds_until(start, now)
        if is_within(start, end, now):
            return f"it is in its awake hours, {describe_hours(start, end)}"
        if begin_seconds <= settings.wake_lead_seconds:
            return f"its awake hours, {describe_hours(start, end)}, begin in {_time(begin_seconds)}"
    return None


def _update_turn(name: str, settings: VmSettings, now: datetime) -> str | None:
    if turn := update_turn(name, settings):
        if is_within(*turn, now):
            return f"it is its turn for updates, {describe_hours(*turn)}"
        if (begin_seconds := seconds_until(turn[0], now)) <= settings.wake_lead_seconds:
            return f"its turn for updates, {describe_hours(*turn)}, begins in {_time(begin_seconds)}"
    return None


def _due_work(agenda: Agenda, now: float, settings: VmSettings) -> str | None:
    for at, due in agenda.work:
        # A park that would not even last as long as the lead is not worth its cost.
        near = -_START_SECONDS < at - now <= lead_seconds(due, settings) + settings.wake_lead_seconds
        if near and counts(due, settings):
            return f"{describe_due(due)} is " + (f"due in {_time(at - now)}" if at - now >= 1 else "starting")
    return None


def _time(seconds: float) -> str:
    return show_duration(round(seconds))
