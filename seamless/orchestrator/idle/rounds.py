"""After a wake that was for no use, such as a timer's, decide from short looks when to park again.

Such a wake and the park after it are a round. A VM that was parked by command goes through rounds too.
"""

import enum
from dataclasses import dataclass
from datetime import datetime

from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.network.frames import Packet
from seamless.network.knocks import Knock
from seamless.orchestrator.idle.activity import Load, Sample, Use, busy_with, had_a_job, latest, terminal_use
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.policy import Agenda, Decision, awake_hours, due_work, obstacle, patience_seconds
from seamless.orchestrator.idle.work import other_work, scheduled_jobs
from seamless.protocol.text import printable

LOOK_SECONDS = 1.0
_CATCH_UP_SECONDS = 30.0  # A wake is load too, and so is what follows a job. Load that lasts longer is use.
_CLOSE_LOOKS_SECONDS = 60.0
_SLOW_LOOK_SECONDS = 5.0
_FREE_SHORT_PARKS = 4


class Purpose(enum.Enum):
    USE = ""
    UPKEEP = "upkeep"  # such as a tunnel's handshake
    WORK = "work of its own"
    CALLER = "a connection that asked for nothing"

    def __bool__(self) -> bool:
        return self is not Purpose.USE


@dataclass(frozen=True)
class Wake:
    at: float  # of its cause, on the monotonic clock
    parked_seconds: float
    strategy: str = ""
    purpose: Purpose = Purpose.USE
    knock: Knock | None = None
    heard: Packet | None = None  # the data that a client woke it with
    parking_seconds: float = 0.0  # that the park took


@dataclass(frozen=True)
class Rest:
    """A stretch without use, which goes on through rounds."""

    idle_since: float
    parked_seconds: float = 0.0
    short_parks: int = 0  # in a row
    backoff: Backoff | None = None  # as it was before the last wake


@dataclass(frozen=True)
class Look:
    sample: Sample
    since: float  # the sample before it
    load: Use | None = None
    load_since: float = 0.0  # without a pause or a job

    def then(self, sample: Sample, settings: VmSettings) -> "Look":
        load = busy_with((Load.between(self.sample, sample),), LOOK_SECONDS, settings)
        goes_on = load and not had_a_job(self.sample.usage, sample.usage)
        return Look(sample, self.sample.at, load, self.load_since if goes_on else sample.at)

    def use(self, wake: Wake) -> Use | None:
        load = self.load if self.sample.at - self.load_since >= _CATCH_UP_SECONDS else None
        use = latest(self.sample.traffic.use, terminal_use(self.sample), load)
        return use if use and use.at >= wake.at - _slack_seconds(wake) else None


def _slack_seconds(wake: Wake) -> float:
    """A terminal's stamp is in whole seconds, and a connection begins before the wake that it causes."""
    return 1 + (wake.at - wake.knock.at if wake.knock and wake.purpose is Purpose.CALLER else 0)


def decide_in_round(
    look: Look, wake: Wake, rest: Rest, agenda: Agenda, settings: VmSettings, now: datetime, name: str
) -> Decision:
    """A finite `wait_seconds` asks for another look."""
    sample, woke = look.sample, f"it woke for {wake.purpose.value}"
    awake_seconds = sample.at - wake.at
    if hours := awake_hours(settings, now):
        return Decision(False, hours, hands_off=True)
    if use := look.use(wake):
        return Decision(False, f"{woke}, and was then used, by {printable(use.what)[:500]}", use=use)
    if wake.purpose is Purpose.WORK and sample.usage.jobs is None:
        return Decision(False, f"{woke}, and its agent is too old to tell when that is over")
    wait_seconds = LOOK_SECONDS if awake_seconds < _CLOSE_LOOKS_SECONDS else _SLOW_LOOK_SECONDS
    if duty := obstacle(sample.usage, settings, now, name):
        return Decision(False, duty, wait_seconds, hands_off=True)

    # What was already waiting when somebody parked the VM by command may go on waiting.
    ran_seconds = sample.at - rest.idle_since - rest.parked_seconds
    waiting = [*scheduled_jobs(sample.usage, ran_seconds), *other_work(sample.usage, settings, ran_seconds)]
    traffic = latest(sample.traffic.own, sample.traffic.passing)
    waiting += [each.what for each in (look.load, traffic) if each and each.at > look.since]
    backoff = Backoff(max(0, rest.short_parks - _FREE_SHORT_PARKS))
    if backoff.setbacks and (left := backoff.wait_seconds(settings.short_park_seconds, settings) - awake_seconds) > 0:
        reason = f"its last {rest.short_parks} parks were short, so the next is in {show_duration(round(left))}"
        return Decision(False, reason, wait_seconds, squeeze=not look.load)
    work = f"{woke}, and parks again after {waiting[0]}" if waiting else due_work(agenda, sample.at, settings, 1)
    if work:
        return Decision(False, work, wait_seconds, squeeze=not look.load and awake_seconds > patience_seconds(settings))
    idle = show_duration(round(sample.at - rest.idle_since))
    return Decision(True, f"idle for {idle}, apart from {wake.purpose.value}", 0, quiet=True)
