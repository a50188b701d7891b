"""Write the paused VM to disk, which ends its QEMU. The wake itself restores it."""

from collections.abc import Callable
from dataclasses import dataclass

from seamless.hypervisor.machine import Machine
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.traffic import Traffic


@dataclass(frozen=True)
class Save(Step):
    name = "save"
    doing = "Saving the VM to disk"
    machine: Machine
    traffic: Traffic
    proceed: Callable[[], None]

    def do(self) -> None:
        for nic in self.traffic.nics:
            nic.outlive_tap(self.proceed)
        self.machine.save()
