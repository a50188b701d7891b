"""The depths of a park: the steps of each, in order, and what it needs."""

from dataclasses import dataclass

from seamless.config.settings import VmSettings
from seamless.orchestrator.cycle.steps.balloon import Balloon
from seamless.orchestrator.cycle.steps.cap import PushOut
from seamless.orchestrator.cycle.steps.copy import Copy
from seamless.orchestrator.cycle.steps.divert import Divert
from seamless.orchestrator.cycle.steps.guard import Guard
from seamless.orchestrator.cycle.steps.guest import AskGuest
from seamless.orchestrator.cycle.steps.pause import Pause
from seamless.orchestrator.cycle.steps.rehearse import Rehearse
from seamless.orchestrator.cycle.steps.save import Save
from seamless.orchestrator.cycle.steps.sink import StartSink
from seamless.orchestrator.cycle.steps.squeeze import Squeeze
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.steps.stop import Stop
from seamless.orchestrator.cycle.steps.trim import Trim
from seamless.orchestrator.cycle.steps.unplug import Unplug


@dataclass(frozen=True)
class Strategy:
    steps: tuple[type[Step], ...]
    frees_memory: bool = True  # So the VM's memory must not be pinned, and its wake needs room.
    in_swap: bool = False  # So the host needs swap, and what a wake touches is worth learning.
    ends_qemu: bool = False  # So the VM's taps go away, and it cannot be let run for a moment.
    pauses: bool = True  # So it needs a sink and a gate.

    @property
    def resting_state(self) -> str:
        """What the hypervisor says of the parked VM."""
        return "saved" if self.ends_qemu else "paused" if self.pauses else "running"

    def freed_bytes(self, resident_bytes: int, settings: VmSettings) -> int:
        """An estimate."""
        kept_bytes = settings.resident_target_bytes if self.in_swap or not self.pauses else 0
        return max(0, resident_bytes - kept_bytes) if self.frees_memory else 0


SWAP = Strategy((AskGuest, StartSink, Divert, Balloon, PushOut, Copy, Guard, Rehearse, Pause, Trim), in_swap=True)
RAM = Strategy((AskGuest, StartSink, Divert, Copy, Guard, Pause), frees_memory=False)
DISK = Strategy((AskGuest, StartSink, Divert, Balloon, Copy, Guard, Pause, Save), ends_qemu=True)
SQUEEZE = Strategy((Squeeze,), pauses=False)
UPGRADE_NAME = "upgrade"  # It is no park, and cannot be chosen as one.
UPGRADE = Strategy((Divert, Stop, Unplug), frees_memory=False, ends_qemu=True)
STRATEGIES = {"swap": SWAP, "ram": RAM, "disk": DISK, "squeeze": SQUEEZE, UPGRADE_NAME: UPGRADE}
STEPS = {step.name: step for strategy in (UPGRADE, SWAP, DISK) for step in strategy.steps}
