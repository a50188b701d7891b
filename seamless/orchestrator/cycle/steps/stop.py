"""Pause a VM that may be in use. All its frames wait at the gate."""

import time
from dataclasses import dataclass

from seamless.orchestrator.cycle.steps.pause import Pause
from seamless.orchestrator.cycle.steps.unplug import outlive_taps


@dataclass(frozen=True)
class Stop(Pause):
    """It has the name and the undo of the step that it extends."""

    def do(self) -> None:
        self.machine.mark(parked=True)
        self.log.sync()
        self.traffic.gate.delay_for_vm()
        self.log.update(parked_at=time.time())
        outlive_taps(self.traffic, self.proceed)
        self.machine.pause()
