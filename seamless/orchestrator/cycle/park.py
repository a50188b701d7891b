"""Park: the strategy's steps, in order. Each is journalled before it begins, so that a wake knows what to undo."""

import contextlib
import time
from collections.abc import Callable

from seamless.config.settings import MIB
from seamless.orchestrator.cycle.brief_run import run_briefly
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.state import State, Transition
from seamless.orchestrator.cycle.steps.step import Made
from seamless.orchestrator.cycle.steps.trim import Trim
from seamless.orchestrator.cycle.triggers import TurnedRound
from seamless.service import faults

_MOST_CALLERS = 2


class _CutIn(Exception):
    """A new connection waits for the paused VM."""


def take_steps(cycle: Cycle, progress: Callable[[str, str], None]) -> dict[str, float]:
    """Returns the seconds that each took. Raises `TurnedRound` if the VM is wanted meanwhile."""
    log, phases = cycle.log, dict[str, float]()
    with cycle.host.admission.parking(cycle.proceed):
        for step in (kind for kind in cycle.strategy.steps if kind.needs in cycle.guest.can):
            cycle.proceed()
            cycle.course.doing = step.doing[0].lower() + step.doing[1:]
            progress(step.name, step.doing)
            started = time.monotonic()
            log.update(steps=(*log.record.steps, step.name))
            if not phases:  # After a power cut, `events` can then say what became of the VM.
                log.sync()
            faults.point(f"park.{step.name}.before")
            if made := _trim_between_callers(cycle) if step is Trim else cycle.step(step).do():
                log.update(**made)
            faults.point(f"park.{step.name}.after")
            phases[step.name] = time.monotonic() - started
    return phases


def _trim_between_callers(cycle: Cycle) -> Made:
    """The VM is paused by now. Only the first callers cut in, or frequent health checks would starve the park."""

    def proceed() -> None:
        cycle.proceed()
        if cycle.triggers.upkeep and cycle.traffic.gate.has_caller():
            raise _CutIn

    for _ in range(_MOST_CALLERS):
        with contextlib.suppress(_CutIn):
            return Trim(cycle.working_set, cycle.settings, cycle.log, proceed).do()
        with contextlib.suppress(TurnedRound):
            run_briefly(cycle)
        if cycle.triggers.first:
            return None
    return cycle.step(Trim).do()


def park(cycle: Cycle, progress: Callable[[str, str], None]) -> None:
    log, phases = cycle.log, take_steps(cycle, progress)
    if not cycle.resumed_seconds:  # A caller that has cut in gets a proper wake, with its room and its round.
        cycle.proceed()
    log.update(state=State.PARKED)
    if cycle.strategy.ends_qemu:
        log.sync()
    if cycle.strategy.pauses:
        cycle.round.end()
    freed_bytes = cycle.freed_bytes()
    record = log.record
    cycle.remember(park_phases=phases, parked_pid=record.hardware.pid, others_swapped_bytes=record.others_swapped_bytes)
    cycle.host.on_parked(cycle.vm.name, phases, freed_bytes)
    log.event(
        "parked" if cycle.strategy.pauses else "squeezed",
        f"{cycle.reason}; freed {freed_bytes // MIB} MiB in {sum(phases.values()):.1f} s",
    )
    cycle.course.move(Transition.PARK)
