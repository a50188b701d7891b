"""Run the guest's hooks, and work out when the VM must be awake again."""

import contextlib
import time
from dataclasses import dataclass
from datetime import datetime

from seamless.config.settings import VmSettings
from seamless.orchestrator.cycle.round import Round
from seamless.orchestrator.cycle.steps.step import Made, Step
from seamless.orchestrator.guest.clock_lag import ClockLag
from seamless.orchestrator.guest.guest import Capability, Guest
from seamless.orchestrator.guest.signs import Signs
from seamless.orchestrator.idle.alarms import Alarm, next_wake
from seamless.orchestrator.idle.process_rules import ignore_rules
from seamless.orchestrator.idle.work import other_work, scheduled_jobs
from seamless.orchestrator.store.park_log import ParkLog
from seamless.protocol.errors import SeamlessError


@dataclass(frozen=True)
class AskGuest(Step):
    name = "guest"
    doing = "Running the guest's hooks and reading its timers, if it has the agent"
    guest: Guest
    settings: VmSettings
    round: Round
    log: ParkLog
    clock_lag: ClockLag
    signs: Signs

    def do(self) -> Made:
        if not self.round.is_under_way:
            self._note_work()
        self.guest.before_park()
        since = (self.round.is_under_way and self.round.rest_since) or time.time()
        schedule, now = self.guest.schedule(), datetime.now().astimezone()
        alarms = [next_wake(schedule, self.settings, now, self.log.vm_name, time.time() - since)]
        if Capability.CLOCK not in self.guest.can and (left := self.clock_lag.left_seconds(self.settings)) is not None:
            alarms.append(Alarm(left, "its clock has fallen behind by max_clock_lag"))
        if not (alarm := min(filter(None, alarms), key=lambda each: each.in_seconds, default=None)):
            return {"rest_since": since}
        at = time.time() + alarm.in_seconds
        return {"rest_since": since, "alarm_at": at, "alarm_cause": alarm.cause, "alarm_for_work": alarm.for_work}

    def _note_work(self) -> None:
        """The policy never parks over work. A command does, and says so."""
        with contextlib.suppress(SeamlessError):
            usage = self.guest.usage(ignore_rules(self.settings))
            if waiting := [*scheduled_jobs(usage), *other_work(usage, self.settings)]:
                work = "; ".join(waiting[:3])
                self.log.event("work_paused", f"this waits until the wake, unless you use --strategy squeeze: {work}")

    def undo(self) -> None:
        if self.guest.is_there():
            parked_at = self.log.record.parked_at
            parked_seconds = time.time() - parked_at if parked_at else 0.0
            self.guest.after_wake(parked_seconds, self.round.is_under_way)
            self.clock_lag.set(0 if self.guest.has_right_time else self.clock_lag.seconds + parked_seconds)
            self.signs.asked_time_at = None
