"""Run the guest's hooks, and work out when the VM must be awake again."""

import time
from dataclasses import dataclass
from datetime import datetime

from seamless.config.settings import VmSettings
from seamless.orchestrator.cycle.steps.step import Made, Step
from seamless.orchestrator.guest.guest import Guest
from seamless.orchestrator.idle.alarms import next_wake
from seamless.orchestrator.store.park_log import ParkLog


@dataclass(frozen=True)
class AskGuest(Step):
    name = "guest"
    doing = "Running the guest's hooks and reading its timers"
    guest: Guest
    settings: VmSettings
    log: ParkLog

    def do(self) -> Made:
        self.guest.before_park()
        alarm = next_wake(self.guest.schedule(), self.settings, datetime.now().astimezone(), self.log.vm_name)
        return {"alarm_at": time.time() + alarm.in_seconds, "alarm_cause": alarm.cause} if alarm else None

    def undo(self) -> None:
        if self.guest.is_there():
            parked_at = self.log.record.parked_at
            self.guest.after_wake(time.time() - parked_at if parked_at else 0.0)
