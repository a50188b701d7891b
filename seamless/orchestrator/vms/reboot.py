"""Before the host goes down: take each parked VM to disk, one at a time, so that it comes back parked.

A copy would not outlast the host. So a VM that has any is let take them home, and is parked again with guards only.
"""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from seamless.linux import procfs
from seamless.orchestrator.capacity.admission import Admission
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.deepen import deepen
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import Entry, Registry
from seamless.protocol.api import Progress

_REASON = "the host is about to reboot"
_ATTEMPTS = 2
_MOST_SECONDS = 900  # of the 25 minutes that the shutdown waits. The rest is for waking the others.


def _paused(entry: Entry) -> Cycle | None:
    cycle = entry.lifecycle.away
    is_parked = cycle and cycle.course.state is State.PARKED and not cycle.triggers.first
    return cycle if cycle and is_parked and cycle.strategy.pauses else None


def is_ready(entry: Entry) -> bool:
    return bool((cycle := _paused(entry)) and cycle.strategy.ends_qemu and not cycle.log.record.groups)


@dataclass(frozen=True)
class Reboot:
    registry: Registry
    policies: Policies
    admission: Admission
    events: Events
    progress: Callable[[Progress], None]

    def prepare(self) -> None:
        """Whatever is not `is_ready` afterwards must be woken."""
        deadline = time.monotonic() + _MOST_SECONDS
        with self.admission.preparing_reboot():
            for entry in [each for each in self.registry.all() if _paused(each)]:
                if self.admission.is_going_down and time.monotonic() > deadline and not is_ready(entry):
                    continue
                self.progress(Progress(entry.vm.name, "save", "Taking it to disk"))
                for attempts_left in reversed(range(_ATTEMPTS)):  # A keep-alive may turn one round.
                    try:
                        self._to_disk(entry)
                        break
                    except Exception as error:  # The other VMs must have their turn.
                        if not attempts_left or not _paused(entry):
                            message = f"it cannot stay parked through the reboot: {error}"
                            self.events.add(entry.vm.name, "park_failed", message, entry.vm.uuid)
                            break

    def _to_disk(self, entry: Entry) -> None:
        if (cycle := _paused(entry)) and cycle.log.record.groups:
            settings = dataclasses.replace(self.policies.settings(entry.vm), strategy="disk", copies="off")
            entry.lifecycle.park_afresh(settings, _REASON)
        elif cycle and not cycle.strategy.ends_qemu:
            cycle.triggers.have_done(partial(deepen, cycle, _REASON))
        if (cycle := _paused(entry)) and is_ready(entry):
            cycle.triggers.have_done(partial(_seal, cycle))


def _seal(cycle: Cycle) -> None:
    """libvirt's autostart would wake it at the boot. The first release did not record the boot that it parked in."""
    cycle.log.update(autostarts=cycle.log.record.autostarts or cycle.machine.autostarts(), boot_id=procfs.boot_id())
    cycle.log.sync()
    cycle.machine.set_autostart(False)
