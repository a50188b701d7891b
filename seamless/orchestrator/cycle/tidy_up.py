"""Once the VM serves: learn what its wake touched, and undo each step that the park began, the last one first."""

import itertools
import time

from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.strategies import STEPS
from seamless.orchestrator.cycle.wake import SLOW_REPLY_SECONDS, Woken, end_turn
from seamless.orchestrator.guest.bare import QemuAgentGuest
from seamless.service import faults

_LEARNING_SECONDS = 0.5
_UNDO_ATTEMPTS = 5


def tidy_up(cycle: Cycle, woken: Woken) -> None:
    served_at, admission, pid = time.monotonic(), cycle.host.admission, cycle.guest.hardware.pid
    if cycle.client_waits:
        with admission.hurrying():
            cycle.traffic.gate.replied.wait(SLOW_REPLY_SECONDS)
    end_turn(cycle)
    admission.yield_to_wakes()
    learning = False
    with cycle.surviving("noting which memory its wake used"):
        if cycle.client_waits and (pages := woken.used_pages()) is not None:
            learning = True
            cycle.working_set.remember_wake(pid, woken.port, pages, cycle.log.record.servers)
    if cycle.client_waits and cycle.strategy.ends_qemu:
        with cycle.surviving("noting which memory its wake used", report=False):
            cycle.shelf.note_pages(pid, cycle.guest.hardware.memory_bytes)
    begun = [STEPS[name] for name in cycle.log.record.steps if name in STEPS]
    while any(step.vital for step in begun):
        _undo(cycle, begun.pop())
    if learning:  # The network is the VM's own again, and nothing else has disturbed its memory.
        with cycle.surviving("noting which memory its wake used"):
            time.sleep(max(0, served_at + _LEARNING_SECONDS - time.monotonic()))
            cycle.working_set.remember_aftermath(pid)
    while begun:
        _undo(cycle, begun.pop())
    if cycle.course.slept and cycle.guest.kind == QemuAgentGuest.kind and cycle.guest.is_there():
        cycle.vm.signs.refuses_time = not cycle.guest.has_right_time
        if cycle.vm.signs.refuses_time:
            cycle.log.event("clock_not_set", f"qemu-guest-agent did not correct {cycle.clock_lag.describe()}")
    with cycle.surviving("ending the diversion of its traffic"):
        cycle.traffic.close()


def _undo(cycle: Cycle, step: type[Step]) -> None:
    """A vital step is tried for as long as there is a VM. What any other leaves behind is swept up later."""
    cycle.course.doing = doing = f"undoing the step {step.name}"
    for attempt in itertools.count(1):
        with cycle.surviving(doing, report=attempt == _UNDO_ATTEMPTS):
            try:
                faults.point(f"undo.{step.name}")
                cycle.step(step).undo()
                break
            except Exception as error:
                if step.vital and attempt >= _UNDO_ATTEMPTS:
                    cycle.course.report(f"{doing} fails: {error}; the daemon keeps trying")
                raise
        if attempt >= _UNDO_ATTEMPTS and not (step.vital and cycle.guest.hardware.is_alive()):
            break
        time.sleep(min(attempt / 4, 3))
    cycle.course.report("")
    cycle.log.note(steps=tuple(name for name in cycle.log.record.steps if name != step.name))
