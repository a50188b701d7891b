"""Push what the running VM does not touch into swap. `parked_monitor` goes on with that."""

import time
from dataclasses import dataclass

from seamless.orchestrator.cycle.steps.cap import PushOut
from seamless.orchestrator.cycle.triggers import Triggers
from seamless.swap_suspend.squeeze import Squeezer


@dataclass(frozen=True)
class Squeeze(PushOut):
    """It has the name and the undo of the step that it extends, so that any release can undo it."""

    doing = "Moving the memory that the VM does not use into swap"
    squeezer: Squeezer
    triggers: Triggers

    def do(self) -> None:
        self.squeezer.squeeze(self.proceed, self.triggers.wanted.wait)
        self.log.update(parked_at=time.time())
