"""Stop the VM, unless something has happened in it at the last moment. The wake itself resumes it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from seamless.hypervisor.machine import Machine
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.traffic import Traffic
from seamless.orchestrator.cycle.triggers import Triggers
from seamless.orchestrator.guest.guest import Guest
from seamless.orchestrator.store.park_log import ParkLog

_POLL_SECONDS, _SETTLE_SECONDS = 0.01, 8


@dataclass(frozen=True)
class Pause(Step):
    name = "pause"
    doing = "Pausing the VM"
    machine: Machine
    guest: Guest
    traffic: Traffic
    triggers: Triggers
    log: ParkLog
    proceed: Callable[[], None]

    def do(self) -> None:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while not self.traffic.gate.sleep():
            if time.monotonic() > deadline:
                self.triggers.wake_for("upkeep", "keep-alives or other small packets left no quiet moment to pause in")
            self.triggers.wanted.wait(_POLL_SECONDS)
            self.proceed()
        if doubt := self.traffic.gate.guards.doubt:
            self.triggers.wake_for("upkeep", doubt)
        # From here on nothing reaches the guest, so what it confirms stays true.
        confirmation = self.guest.confirm()
        if confirmation.activity:
            self.triggers.wake_for("traffic", confirmation.activity[:200])
        self.proceed()
        if not self.log.record.parked_at:  # After a brief run, the same park goes on.
            self.log.update(parked_at=time.time(), quiet=self.traffic.gate.quiet_connections(confirmation.keepalives))
            self.traffic.gate.tend(self.traffic.nics, self.log.record.quiet)
            self.machine.mark(parked=True)
        self.machine.pause()
        self.guest.note_paused(True)
        self.guest.pause_by = math.inf
        if (lessons := self.traffic.gate.lessons()) != self.log.record.lessons:
            self.log.note(lessons=lessons)
        self.proceed()

    def undo(self) -> None:
        if self.guest.hardware.is_alive():
            self.machine.mark(parked=False)
