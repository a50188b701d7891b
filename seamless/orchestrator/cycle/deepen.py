"""Take a VM that is parked with a QEMU on to `disk`. It does not run meanwhile, and its copies go on answering."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

from seamless.orchestrator.cycle.check import check_disk
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.cycle.steps.save import Save
from seamless.orchestrator.cycle.triggers import TurnedRound
from seamless.protocol.errors import Refused, SeamlessError
from seamless.service import faults

_DEEPENING = "going to disk"  # A daemon that finds this state wakes the VM.
_one_layout_at_a_time = threading.Lock()


def deepen(cycle: Cycle, reason: str, tend: Callable[[], object]) -> None:
    """In the VM's own thread, which `tend` does the chores of. If this raises, it is parked as it was."""
    log, before = cycle.log, cycle.log.record

    def proceed() -> None:
        tend()
        if cycle.triggers.first or cycle.triggers.upkeep:
            raise TurnedRound

    if job := cycle.machine.busy_with():
        raise Refused(f"{job} is under way")
    check_disk(before.hardware, cycle.traffic.nics)
    with cycle.host.admission.parking(proceed):
        if cycle.strategy.in_swap:
            cycle.shelf.note_pages(before.hardware.pid, before.hardware.memory_bytes)
        log.update(state=_DEEPENING, steps=(*before.steps, Save.name))
        save = cycle.step(Save)
        try:
            faults.point("deepen.before")
            dataclasses.replace(save, proceed=proceed).do()  # type: ignore[call-arg]
            faults.point("deepen.after")
        except (SeamlessError, TurnedRound) as error:
            if not before.hardware.is_alive() or cycle.triggers.first:
                cycle.triggers.wake_for("failure", str(error))  # The wake undoes the step.
                raise
            with _or_wake(cycle):
                for nic in cycle.traffic.nics:
                    nic.follow(nic.nic)
                save.undo()
                log.note(state=State.PARKED, steps=before.steps)
            raise
    log.note(state=State.PARKED, strategy="disk", cap=None, cpu_weight=None, trimmed_bytes=0)
    log.sync()
    cycle.host.on_change()
    log.event("deepened", f"it went from {before.strategy} to disk, as {reason}")


@contextlib.contextmanager
def _or_wake(cycle: Cycle) -> Iterator[None]:
    try:
        yield
    except (SeamlessError, OSError) as error:
        cycle.triggers.wake_for("failure", str(error))


def lay_out(cycle: Cycle) -> None:
    """In a thread of its own. Until this is done, a wake reads the whole image."""

    def is_wanted() -> bool:
        return bool(cycle.triggers.first) or cycle.host.admission.is_closing

    try:
        with _one_layout_at_a_time:
            if not is_wanted() and cycle.shelf.lay_out(is_wanted):
                cycle.log.event("laid_out", "it will wake before its memory has been read")
    except (SeamlessError, OSError) as error:
        cycle.log.event("not_laid_out", f"its wake will read all its memory first: {error}")
