"""End the paused VM's QEMU, so that the installed one can take its place. `resume` starts that."""

from collections.abc import Callable
from dataclasses import dataclass

from seamless.hypervisor.machine import QemuSwap
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.traffic import Traffic
from seamless.orchestrator.store.park_log import ParkLog
from seamless.protocol.errors import SeamlessError


@dataclass(frozen=True)
class Unplug(Step):
    name = "unplug"
    doing = "Moving the VM to the installed QEMU"
    qemu_swap: QemuSwap
    log: ParkLog

    def do(self) -> None:
        try:
            self.qemu_swap.unplug(self.log.record.hardware, self.log.record.used_bytes)
        except OSError as error:
            raise SeamlessError(f"it could not be saved: {error}") from error

    def undo(self) -> None:
        self.qemu_swap.clear()


def outlive_taps(traffic: Traffic, proceed: Callable[[], None]) -> None:
    """Frames that only the tap's own filter could judge are lost instead of held, and their senders repeat them."""
    for nic in traffic.nics:
        if nic.can_outlive_tap:
            nic.outlive_tap(proceed)
