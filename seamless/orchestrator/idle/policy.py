"""Whether to park a running VM now, and the sentence that says why. Nothing here has a side effect."""

import math
from dataclasses import dataclass
from datetime import datetime

from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.orchestrator.idle.activity import Activity, Use, latest
from seamless.orchestrator.idle.alarms import counts, describe_due, lead_seconds
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.updates import running_update, update_turn
from seamless.orchestrator.idle.work import scheduled_jobs
from seamless.protocol.idle import Due, Schedule, Usage
from seamless.protocol.text import printable

PARKING_OFF = "automatic parking is off; turn it on with `seamless policy VM --idle-after 15min`"
_START_SECONDS = 10.0  # for due work to get going, and show as load
_QUIET_SECONDS = 5.0
_WORTHWHILE_SECONDS = 10.0  # A shorter park would cost more than it saves.


@dataclass(frozen=True)
class Decision:
    park: bool
    reason: str
    wait_seconds: float = math.inf  # until the VM has been idle for long enough, if only that is missing
    quiet: bool = False  # nothing is using the VM or keeping it awake, so it could make room for another
    squeeze: bool = False  # It is idle, but a pause would harm it or would not last.
    hands_off: bool = False  # It is not even to be squeezed.
    use: Use | None = None  # that the reason names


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
    sample, usage, idle_after = activity.sample, activity.sample.usage, settings.idle_after_seconds
    if duty := awake_hours(settings, now) or obstacle(usage, settings, now, name):
        return Decision(False, duty, hands_off=True)

    own = None if usage.park_requested else latest(activity.work, sample.traffic.own)
    own = own if own and sample.at - own.at < idle_after else None
    passing, quiet_seconds = latest(activity.job_load, sample.traffic.passing), min(_QUIET_SECONDS, idle_after)
    passing = passing if passing and sample.at - passing.at < quiet_seconds else None
    work = _scheduled_work(usage, agenda, sample.at, settings) or (passing and f"it is busy with {passing.what}")
    quiet = activity.idle_seconds >= quiet_seconds and not (own or work)
    idle = f"idle for {_time(activity.idle_seconds)}"

    needed_seconds = backoff.wait_seconds(idle_after, settings)
    retry_seconds = backoff.failed_at + needed_seconds - sample.at
    wait_seconds = max(retry_seconds, 0 if usage.park_requested else needed_seconds - activity.idle_seconds)
    may_squeeze = activity.idle_seconds >= idle_after and not passing
    if own and activity.idle_seconds >= idle_after:
        return Decision(False, f"{idle}, but it must keep running for {own.what}", squeeze=may_squeeze, use=own)
    if work:  # Most of it is soon over.
        has_lasted = activity.idle_seconds >= idle_after + patience_seconds(settings)
        return Decision(False, work, squeeze=may_squeeze and has_lasted)
    if retry_seconds > 0 and (usage.park_requested or activity.last_use is None):
        reason = f"its last park failed ({backoff.failure}); the next try is in {_time(wait_seconds)}"
        return Decision(False, reason, wait_seconds, quiet, may_squeeze)
    if wait_seconds <= 0:
        return Decision(True, "the guest asked to be parked" if usage.park_requested else idle, 0, quiet)

    reason = f"{_last_use(activity)}; it parks after {_time(needed_seconds)} without use"
    if needed_seconds > idle_after:
        reason += f" instead of {_time(idle_after)}, backing off after {backoff.setbacks} short or failed parks"
    return Decision(False, reason, wait_seconds, quiet, may_squeeze, use=activity.last_use)


def patience_seconds(settings: VmSettings) -> float:
    """How long scheduled work may keep an idle VM from being paused, before it is squeezed meanwhile."""
    return 2 * settings.short_park_seconds


def obstacle(usage: Usage, settings: VmSettings, now: datetime, name: str) -> str | None:
    """What keeps the VM awake for a while, however idle it is."""
    if usage.inhibitors:
        return f"the guest inhibits parking: {printable(', '.join(usage.inhibitors))[:500]}"
    if unit := running_update(usage, settings):
        return f"a package update is running: {printable(unit)[:500]}"
    if turn := update_turn(name, settings):
        if turn.include(now):
            return f"it is its turn for updates, {turn}"
        if (begin_seconds := turn.begin_in_seconds(now)) <= _WORTHWHILE_SECONDS:
            return f"its turn for updates, {turn}, begins in {_time(begin_seconds)}"
    return None


def awake_hours(settings: VmSettings, now: datetime) -> str | None:
    for hours in settings.awake_hours:
        if hours.include(now):
            return f"it is in its awake hours, {hours}"
        if (begin_seconds := hours.begin_in_seconds(now)) <= _WORTHWHILE_SECONDS:
            return f"its awake hours, {hours}, begin in {_time(begin_seconds)}"
    return None


def _last_use(activity: Activity) -> str:
    if (use := activity.last_use) is None:
        return f"no use seen in {_time(activity.idle_seconds)} of watching"
    when = f"{_time(activity.idle_seconds)} ago" if activity.idle_seconds >= 1 else "just now"
    return f"last used {when}, by {printable(use.what)[:500]}"


def _scheduled_work(usage: Usage, agenda: Agenda, now: float, settings: VmSettings) -> str | None:
    if job := next(scheduled_jobs(usage), None):
        return f"{job} is running"
    return due_work(agenda, now, settings, _START_SECONDS)


def due_work(agenda: Agenda, now: float, settings: VmSettings, start_seconds: float) -> str | None:
    for at, due in agenda.work:
        near = -start_seconds < at - now <= lead_seconds(due, settings) + _WORTHWHILE_SECONDS
        if near and counts(due, settings):
            return f"{describe_due(due)} is " + (f"due in {_time(at - now)}" if at - now >= 1 else "starting")
    return None


def _time(seconds: float) -> str:
    return show_duration(round(seconds))
