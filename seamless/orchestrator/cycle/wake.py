"""Wake: all that a client waits for. It also turns a park round. `tidy_up` then undoes the park's steps."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.resume import has_new_qemu, resume
from seamless.orchestrator.cycle.steps.pause import Pause
from seamless.orchestrator.cycle.steps.rehearse import Rehearse
from seamless.orchestrator.guest.guest import Capability
from seamless.protocol.caller import NoAnswer
from seamless.protocol.errors import SeamlessError
from seamless.service import faults
from seamless.swap_suspend.pages import mapped_pages

PHASES = ("turn", "resume", "clock", "first reply", "graft")
_CLOCK_SECONDS = 3.0
_STALE_SECONDS = 0.25
_HEAD_START_SECONDS = 0.25
_GRAFT_ROUNDS = 3
SLOW_REPLY_SECONDS = 1.0


@dataclass(frozen=True)
class Woken:
    phases: dict[str, float]  # the seconds that each took
    port: int  # that its client wanted
    used_pages: Callable[[], list[int] | None]  # by its first reply, if they are worth learning


def wake(cycle: Cycle) -> Woken:
    """Returns when the VM serves, or has turned out to be gone. If it raises, it can be repeated."""
    record, gate, ahead = cycle.log.record, cycle.traffic.gate, cycle.host.workers.ahead
    groups, phases = cycle.copies.away(), {}
    was_paused = Pause.name in record.steps or Rehearse.name in record.steps

    @contextlib.contextmanager
    def phase(name: str, doing: str) -> Iterator[None]:
        cycle.course.doing, started = doing, time.monotonic()
        yield
        phases[name] = time.monotonic() - started

    if cycle.client_waits and not gate.runs_briefly:  # A brief run has taken its turn.
        with phase("turn", "waiting for its turn"), cycle.surviving("turn"):
            take_turn(cycle)
    for group in groups:
        gate.recall(group.token)
    wanted_ports = {each.local.port for group in groups if group.token in cycle.copies.wanted for each in group.sockets}
    port = min(wanted_ports or gate.waiting_ports(), default=0)
    used_pages = ahead("pages", lambda: _follow_pages(cycle, port)) if cycle.strategy.in_swap else lambda: None
    # The request waits in the agent's channel, and is the first thing that the guest finds.
    has_channel = Capability.INSIGHT in cycle.guest.can and not has_new_qemu(record)
    early, cycle.setting_clock = cycle.setting_clock, None
    is_ahead = bool(early) or (has_channel and not gate.runs_briefly)  # of the resume

    def begin_clock() -> None:
        nonlocal early
        early = early or ahead("clock", lambda: set_clock(cycle))

    if was_paused and has_channel:
        begin_clock()
    copied_ports = {socket.local.port for group in groups for socket in group.sockets}
    # If the client is waiting for another server, the copies would only take the host's CPUs and the guest's from it.
    if groups and (cycle.copies.wanted or not port or gate.waiting_ports() & copied_ports):
        ahead("export", lambda: [cycle.copies.export(group) for group in groups])
    if was_paused:
        if gate.runs_briefly:
            phases["resume"] = cycle.resumed_seconds
        else:
            with phase("resume", "resuming it"):
                resume(cycle, begin_clock)
        with phase("clock", "setting its clock"), cycle.surviving("setting its clock"), contextlib.suppress(NoAnswer):
            # The client is not kept waiting for a slow agent. Its clock is then set after the wake.
            is_stale = is_ahead and phases["resume"] > _STALE_SECONDS
            _finish_clock(cycle, early, is_stale)
    ports = gate.open()
    if groups and ports and not cycle.copies.wanted and not ports & copied_ports:
        with phase("first reply", "waiting for its first reply"):
            if gate.replied.wait(_HEAD_START_SECONDS):
                end_turn(cycle)
    with phase("graft", "taking over from its stand-in copies, if it has any"):
        _bring_copies_home(cycle)
    return Woken(phases, port, used_pages)


def _follow_pages(cycle: Cycle, port: int) -> list[int] | None:
    """A wake that no client waits for says nothing about what a client needs, and other VMs' clients go first."""
    pid = cycle.log.record.hardware.pid
    cycle.working_set.fetch_spare(pid, port)
    if not cycle.client_waits:
        return None
    cycle.traffic.gate.replied.wait(SLOW_REPLY_SECONDS)
    return mapped_pages(pid) if cycle.host.admission.wakes <= 1 else None


def take_turn(cycle: Cycle) -> None:
    """A guest that has answered stays busy for a while, and must not slow those whose clients still wait."""
    cycle.host.admission.turns.take(cycle.vm.uuid)
    if weight := cycle.log.record.cpu_weight:
        weight.favour()


def end_turn(cycle: Cycle) -> None:
    cycle.host.admission.turns.end(cycle.vm.uuid)
    if weight := cycle.log.record.cpu_weight:
        weight.restore()


def set_clock(cycle: Cycle) -> None:
    faults.point("wake.clock")
    if cycle.guest.is_there():
        cycle.guest.set_clock(_CLOCK_SECONDS)


def _finish_clock(cycle: Cycle, early: Callable[[], None] | None, is_stale: bool) -> None:
    if early and not is_stale:
        early()
        return
    if early:
        with contextlib.suppress(SeamlessError):
            early()
    set_clock(cycle)


def _bring_copies_home(cycle: Cycle) -> None:
    """A group that fails is tried again after the others."""
    for attempt in range(1, _GRAFT_ROUNDS + 1):
        for group in cycle.copies.away():
            with cycle.surviving(f"taking over from the copy of {group.name}", report=attempt == _GRAFT_ROUNDS):
                cycle.copies.bring_home(group)
    for group in cycle.copies.away():
        cycle.copies.abandon(group, "it failed again and again to take over from its stand-in copy")
