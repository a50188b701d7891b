"""Take the guest's free pages back, so that they need not be written out."""

from collections.abc import Callable
from dataclasses import dataclass

from seamless.hypervisor.machine import Machine
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.guest.guest import Guest
from seamless.orchestrator.store.park_log import ParkLog
from seamless.swap_suspend import balloon


@dataclass(frozen=True)
class Balloon(Step):
    name = "balloon"
    doing = "Taking back the guest's free memory, if that is worthwhile"
    vital = True
    machine: Machine
    guest: Guest
    log: ParkLog
    proceed: Callable[[], None]

    def do(self) -> None:
        if spare_bytes := balloon.worthwhile_bytes(self.guest.hardware, self.guest.memory()):
            self.log.update(balloon_bytes=self.machine.balloon_bytes())
            if not balloon.move(self.machine, self.log.record.balloon_bytes - spare_bytes, self.proceed):
                self.log.event("no_balloon", "the guest's balloon does not respond, so its free memory is swapped too")
            self.undo()

    def undo(self) -> None:
        if self.log.record.balloon_bytes and self.guest.hardware.is_alive():
            balloon.move(self.machine, self.log.record.balloon_bytes)
            self.log.note(balloon_bytes=0)
