"""Push most of the VM into swap while it still serves."""

from collections.abc import Callable
from dataclasses import dataclass

from seamless.config.settings import MIB
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.store.park_log import ParkLog

# What the VM keeps until its gateways are copied, so that the checkpoint is not slowed by swapping.
BULK_TARGET_BYTES = 192 * MIB
FLOOR_BYTES = 4 * MIB


@dataclass(frozen=True)
class PushOut(Step):
    name = "cap"
    doing = "Moving most of the VM's memory into swap"
    vital = True
    log: ParkLog
    proceed: Callable[[], None]

    def do(self) -> None:
        if cap := self.log.record.cap:
            cap.squeeze(BULK_TARGET_BYTES, self.proceed)

    def undo(self) -> None:
        if cap := self.log.record.cap:
            cap.lift()
