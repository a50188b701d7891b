"""Write the paused VM to disk, which ends its QEMU. The wake itself restores it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from seamless.config.settings import MIB
from seamless.hypervisor.machine import Machine, Shelf
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.traffic import Traffic
from seamless.orchestrator.store.park_log import ParkLog
from seamless.protocol.errors import SeamlessError, UnknownVm

_MOST_GROWTH_BYTES = 128 * MIB


@dataclass(frozen=True)
class Save(Step):
    name = "save"
    doing = "Saving the VM to disk"
    machine: Machine
    shelf: Shelf
    traffic: Traffic
    log: ParkLog
    proceed: Callable[[], None]

    def do(self) -> None:
        record = self.log.record
        self.log.update(lessons=self.traffic.gate.lessons())  # A frame may have come just after the pause.
        self.log.sync()
        for nic in self.traffic.nics:
            nic.outlive_tap(self.proceed)
        size_bytes = record.cap.charged_bytes() if record.cap else 0

        def proceed() -> None:
            """What the save reads back from swap goes out again, so that it needs no room."""
            self.proceed()
            if record.cap and record.cap.charged_bytes() > size_bytes + _MOST_GROWTH_BYTES:
                with contextlib.suppress(OSError):  # Its QEMU has just ended.
                    record.cap.squeeze_once(size_bytes)

        try:
            self.shelf.save(record.used_bytes, proceed)
        except OSError as error:
            raise SeamlessError(f"it could not be saved: {error}") from error

    def undo(self) -> None:
        give_autostart_back(self.machine, self.log)
        self.shelf.clear()


def give_autostart_back(machine: Machine, log: ParkLog) -> None:
    if log.record.autostarts:
        with contextlib.suppress(UnknownVm):
            machine.set_autostart(True)
        log.note(autostarts=False)
