"""The one thread that takes a VM round a whole cycle, so that its steps never race."""

import contextlib
import logging
import time
from collections.abc import Callable

from seamless.network.frames import Packet
from seamless.orchestrator.cycle import parked_monitor
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.resume import NotRestored
from seamless.orchestrator.cycle.state import State, Transition
from seamless.orchestrator.cycle.steps.unplug import Unplug
from seamless.orchestrator.cycle.strategies import UPGRADE
from seamless.orchestrator.cycle.tidy_up import tidy_up
from seamless.orchestrator.cycle.triggers import UNREPORTED, Trigger, TurnedRound
from seamless.orchestrator.cycle.wake import Woken, wake
from seamless.orchestrator.idle.rounds import Purpose, Wake
from seamless.protocol.api import WakeReport
from seamless.protocol.errors import SeamlessError, UnknownVm

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5
_LOOK_SECONDS = 30  # for a change whose event was lost


def go_round(cycle: Cycle, begin: Callable[[Cycle], None]) -> None:
    """`begin` parks the VM, or takes over its park. This returns only once the VM serves or is gone."""
    try:
        begin(cycle)
        cycle.host.on_change()
        parked_monitor.watch(cycle)
    except Exception as error:
        with cycle.surviving("noting why the park ended"):
            _note_ending(cycle, error)
    trigger = cycle.triggers.first or Trigger("failure", "unknown")
    cycle.course.move(Transition.WAKE)
    gate, is_reported = cycle.traffic.gate, cycle.course.slept and trigger.kind != UNREPORTED
    needs_room = is_reported and cycle.strategy.frees_memory and cycle.strategy.pauses
    needed_bytes, heard = cycle.log.record.awake_bytes if needs_room else 0, gate.guards.last_heard
    woken = _wake_for_good(cycle, 0 if trigger.kind == "outside" else needed_bytes)
    seconds = time.monotonic() - trigger.at + (cycle.resumed_seconds if gate.runs_briefly else 0)
    report = WakeReport(trigger.cause, seconds, trigger.kind, time.time(), woken.phases)
    came_back = is_reported and not cycle.course.is_lost and cycle.guest.hardware.is_alive()
    if came_back:
        cycle.remember(wakes=cycle.host.journal.history(cycle.vm.uuid).wakes + 1, last_wake=report)
    cycle.host.on_change()
    cycle.course.move(Transition.SERVE)
    with cycle.surviving("reporting the wake"):
        if came_back:
            cycle.log.event("woke", f"{report.cause}; it took {report.seconds * 1000:.0f} ms")
            if (occasion := _occasion(cycle, trigger, heard)).purpose:
                cycle.round.begin(cycle.log.record.rest_since)
            cycle.host.on_woke(cycle.vm.name, report, occasion, needed_bytes)
        elif is_reported and not cycle.outlived_host:
            cycle.log.event("stopped", f"it was stopped while it was parked ({report.cause})")
        if cycle.outlived_host:
            _report_outcome_of_boot(cycle)
        for flow, seconds in list(cycle.traffic.gate.gave_up.items()):
            cycle.log.note_loss(f"{flow.peer} port {flow.peer_port} hung up after {seconds:.0f} s without an answer")
        if dropped := cycle.traffic.gate.dropped_frames:
            cycle.log.event("hold_full", f"{dropped} packets were dropped, as more came than could be kept for the VM")
    with cycle.surviving("tidying up"):
        tidy_up(cycle, woken)
        with contextlib.suppress(SeamlessError):
            cycle.log.close()


def _report_outcome_of_boot(cycle: Cycle) -> None:
    if cycle.guest.is_there():
        cycle.log.event("resumed", "the host went down, and it has been resumed whole from disk")
    else:
        start = "" if cycle.guest.hardware.is_alive() else f" at `virsh start {cycle.vm.name}`"
        cycle.log.event("memory_lost", f"the host went down with its memory, and it boots as after a power cut{start}")


def _occasion(cycle: Cycle, trigger: Trigger, heard: Packet | None) -> Wake:
    record, knock, purpose = cycle.log.record, cycle.traffic.gate.guards.knock, Purpose.USE
    if trigger.kind == "upkeep":
        purpose = Purpose.UPKEEP
    elif trigger.kind == "timer" and record.alarm_for_work:
        purpose = Purpose.WORK
    elif knock and trigger.cause == knock.describe() and (knock.is_ssh or not knock.has_asked):
        purpose = Purpose.CALLER
    elif trigger.cause == cycle.traffic.gate.guards.bare_close:
        knock = None
        purpose = Purpose.CALLER
    return Wake(
        at=trigger.at,
        parked_seconds=time.time() - record.parked_at if record.parked_at else 0,
        strategy=record.strategy,
        purpose=Purpose.USE if cycle.triggers.requested else purpose,
        knock=knock,
        heard=heard if cycle.client_waits else None,
        parking_seconds=sum(cycle.host.journal.history(cycle.vm.uuid).park_phases.values()),
    )


def _note_ending(cycle: Cycle, error: Exception) -> None:
    if not isinstance(error, (SeamlessError, TurnedRound)):
        log.exception("unexpected failure", extra={"vm": cycle.vm.name})
    if isinstance(error, TurnedRound) and (trigger := cycle.triggers.first):
        demoted = [
            f"; {each.name} has no stand-in copy because {each.reason}"
            for each in cycle.log.record.gateways
            if each.mode == "guard" and any(each.pids == group.pids for group in cycle.copies.begun)
        ]
        kind, cycle.course.undone = "turned_round", f"called off: {trigger.cause}{''.join(demoted)}"
    else:
        kind, cycle.course.undone = "park_failed", f"undone: {error}"
        cycle.triggers.wake_for("failure", str(error))
        cycle.host.on_failure(cycle.vm.name, "park")
    if not (cycle.course.slept or cycle.outlived_host):
        cycle.log.event(kind, f"the {'upgrade' if cycle.strategy is UPGRADE else 'park'} was {cycle.course.undone}")


def _wake_for_good(cycle: Cycle, needed_bytes: int) -> Woken:
    if problem := cycle.log.record.problem:  # An earlier daemon left it to the operator.
        _fail(cycle, problem)
        _await_operator(cycle, "stopped" if Unplug.name in cycle.log.record.steps else "saved")
    while True:
        try:
            with cycle.host.admission.waking(cycle.vm.name, needed_bytes):
                cycle.log.note(state=State.WAKING, problem="")
                return wake(cycle)
        except NotRestored as error:
            if not error.is_intact:  # Whatever runs next is a new boot.
                cycle.course.is_lost = cycle.guest.was_reset = True
            cycle.log.note(state=State.FAILED, problem=str(error))
            _fail(cycle, str(error))
            _await_operator(cycle, error.state)
        except Exception as error:
            _fail(cycle, f"{error}; the daemon keeps trying")
            time.sleep(_RETRY_SECONDS)


def _fail(cycle: Cycle, problem: str) -> None:
    if not cycle.course.failures or problem != cycle.course.problem:
        with cycle.surviving("reporting a failure", report=False):
            cycle.note_failure(f"it did not come back: {problem}")
    cycle.triggers.requested = False
    cycle.course.move(Transition.FAIL, problem)


def _await_operator(cycle: Cycle, state: str) -> None:
    """Until somebody asks for another try, or starts or removes the VM."""
    while not cycle.triggers.requested:
        cycle.triggers.attention.wait(_LOOK_SECONDS)
        cycle.triggers.attention.clear()
        try:
            if cycle.machine.state() != state:
                return
        except UnknownVm:
            return
        except SeamlessError as error:
            log.debug("cannot look at it: %s", error, extra={"vm": cycle.vm.name})
