"""Take a VM that is parked with a QEMU on to `disk`. It does not run meanwhile, and its copies go on answering."""

import functools
import threading

from seamless.orchestrator.cycle.check import check_disk
from seamless.orchestrator.cycle.chores import give_way
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.resume import divert_new_taps
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.cycle.steps.save import Save
from seamless.orchestrator.cycle.triggers import TurnedRound
from seamless.orchestrator.idle.alarms import FROM_DISK_SECONDS
from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.errors import Refused, SeamlessError
from seamless.service import faults

_DEEPENING = "going to disk"  # A daemon that finds this state wakes the VM.
_one_layout_at_a_time = threading.Lock()


def deepen(cycle: Cycle, reason: str) -> None:
    """In the VM's own thread. If this raises, it is parked as it was."""
    log, before, proceed = cycle.log, cycle.log.record, functools.partial(give_way, cycle)
    if job := cycle.machine.busy_with():
        raise Refused(f"{job} is under way")
    check_disk(before.hardware, cycle.traffic.nics)
    with cycle.host.admission.parking(proceed):
        proceed()
        if cycle.strategy.in_swap:
            cycle.shelf.note_pages(before.hardware.pid, before.hardware.memory_bytes)
        try:
            log.update(state=_DEEPENING, steps=(*before.steps, Save.name))
            faults.point("deepen.before")
            Save(cycle.machine, cycle.shelf, cycle.traffic, log, proceed).do()
            faults.point("deepen.after")
        except (SeamlessError, TurnedRound):
            _go_back(cycle, before)
            raise
    log.note(
        state=State.PARKED,
        strategy="disk",
        cap=None,
        cpu_weight=None,
        trimmed_bytes=0,
        alarm_at=alarm_from_disk(before),
    )
    log.sync()
    cycle.host.on_change()
    log.event("deepened", f"it went from {before.strategy} to disk, as {reason}")


def alarm_from_disk(record: ParkRecord) -> float | None:
    """Its due work needs more of a lead there."""
    return record.alarm_at and record.alarm_at - (FROM_DISK_SECONDS if record.alarm_for_work else 0)


def _go_back(cycle: Cycle, before: ParkRecord) -> None:
    """Unless libvirt is known to have given the save up, the VM is woken, which undoes the step too."""
    try:
        if cycle.triggers.first or cycle.machine.busy_with() or cycle.machine.state() != "paused":
            raise SeamlessError("its save was interrupted")
        divert_new_taps(cycle)
        cycle.step(Save).undo()
        cycle.log.note(state=State.PARKED, steps=before.steps)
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
