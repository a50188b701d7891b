"""Park: the strategy's steps, in order. Each is journalled before it begins, so that a wake knows what to undo."""

import time
from collections.abc import Callable

from seamless.config.settings import MIB
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.state import State, Transition
from seamless.service import faults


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
            if made := cycle.step(step).do():
                log.update(**made)
            faults.point(f"park.{step.name}.after")
            phases[step.name] = time.monotonic() - started
    return phases


def park(cycle: Cycle, progress: Callable[[str, str], None]) -> None:
    log, phases = cycle.log, take_steps(cycle, progress)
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
