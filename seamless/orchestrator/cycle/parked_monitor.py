"""Watch over a parked VM until there is a cause to wake it."""

import contextlib
import dataclasses
import functools
import math
import time

from seamless.orchestrator.cycle import chores, trim_again
from seamless.orchestrator.cycle.brief_run import run_briefly
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.deepen import alarm_from_disk, deepen, lay_out
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.cycle.triggers import TurnedRound
from seamless.protocol.errors import SeamlessError, UnknownVm
from seamless.service.workers import NoThread
from seamless.swap_suspend.squeeze import LOOK_SECONDS

_BRIEF_SHARE = 0.25


def watch(cycle: Cycle) -> None:
    """In the VM's own thread, which sleeps until something asks for its attention."""
    opened = functools.partial(cycle.triggers.wake_for, "traffic", "somebody at its console")
    while not cycle.triggers.first:  # Once for each QEMU that it has, or has not.
        with contextlib.ExitStack() as watching:
            if cycle.strategy.ends_qemu:
                with contextlib.suppress(NoThread):
                    cycle.host.workers.start("layout", lay_out, cycle)
            for console in cycle.guest.hardware.consoles if not cycle.strategy.ends_qemu else ():
                with contextlib.suppress(OSError):  # The VM has ended.
                    watching.enter_context(cycle.host.files.watching(console, opened))
            _watch_paused(cycle) if cycle.strategy.pauses else _watch_squeezed(cycle)
    _lift_filter(cycle)


def _lift_filter(cycle: Cycle) -> None:
    """Beside the resume, so that the gate need not wait for the kernel when it opens."""
    if cycle.traffic.gate.is_filtered:
        cycle.host.workers.ahead("filter", cycle.traffic.gate.hear_everything)


def _watch_squeezed(cycle: Cycle) -> None:
    triggers = cycle.triggers
    triggers.attention.set()
    while not triggers.wanted.wait(LOOK_SECONDS):
        if triggers.attention.is_set():
            triggers.attention.clear()
            notice_interference(cycle)
        with contextlib.suppress(TurnedRound, OSError):  # The VM has ended.
            if news := cycle.squeezer.look(cycle.proceed, lambda size: size < cycle.host.admission.room_bytes()):
                cycle.log.event("read_back", news)


def _watch_paused(cycle: Cycle) -> None:
    triggers, has_news = cycle.triggers, True
    ran_at, qemu = time.monotonic(), (cycle.strategy, cycle.guest.hardware.pid)
    while not triggers.first and qemu == (cycle.strategy, cycle.guest.hardware.pid):
        if errand := triggers.next_errand():
            errand()
            has_news = True
        elif triggers.is_deaf():
            triggers.attention.wait()
            triggers.attention.clear()
        elif due := chores.due_wake(cycle):
            triggers.wake_for(due.kind, due.cause)
        elif trouble := cycle.sink.trouble():
            triggers.wake_for("failure", trouble)
        elif triggers.upkeep:
            _lift_filter(cycle)
            if not cycle.log.record.groups:  # With nothing frozen, only the share of the time matters.
                cycle.ran_seconds = max(0, cycle.ran_seconds - (time.monotonic() - ran_at) * _BRIEF_SHARE)
            with contextlib.suppress(TurnedRound):
                run_briefly(cycle)
            ran_at = time.monotonic()
        elif has_news:
            has_news = False
            notice_interference(cycle)
            trim_again.trim_if_due(cycle)
        elif (until_deepening := _until_deepening(cycle, ran_at)) <= 0:
            _deepen_by_policy(cycle)
            ran_at, has_news = time.monotonic(), True
        else:
            cycle.traffic.gate.filter_noise(cycle.traffic.nics)
            if has_news := triggers.attention.wait(min(chores.tend(cycle), until_deepening)):
                triggers.attention.clear()


def _until_deepening(cycle: Cycle, ran_at: float) -> float:
    """On disk each brief run would be a whole wake. A VM that is soon to wake in any case is left too."""
    seconds, alarm_at = cycle.host.vm_settings(cycle.vm.uuid).disk_after_seconds, alarm_from_disk(cycle.log.record)
    cycle.settings = dataclasses.replace(cycle.settings, disk_after_seconds=seconds)
    if seconds is None or cycle.strategy.ends_qemu or (alarm_at is not None and alarm_at < time.time() + seconds):
        return math.inf
    return ran_at + seconds - time.monotonic()


def _deepen_by_policy(cycle: Cycle) -> None:
    try:
        deepen(cycle, "it had not run for its disk_after")
    except TurnedRound:
        pass
    except (SeamlessError, OSError) as error:
        if str(error) != cycle.course.undone:  # It is tried again and again.
            cycle.course.undone = str(error)
            cycle.log.event("not_deepened", f"it cannot go to disk: {error}")


def look_at(cycle: Cycle) -> None:
    """From another thread, for all that gives no event. Rousing each VM's thread would cost several times as much."""
    if (
        cycle.course.state is State.PARKED
        and cycle.strategy.pauses
        and (
            chores.due_wake(cycle)  # The wall clock may have been stepped.
            or cycle.sink.trouble()
            or cycle.machine.revision() != cycle.course.seen_revision
            or trim_again.is_due(cycle)
            or cycle.host.vm_settings(cycle.vm.uuid).disk_after_seconds != cycle.settings.disk_after_seconds
        )
    ):
        cycle.triggers.attention.set()


def is_undisturbed(cycle: Cycle, state: str) -> bool:
    """`state` is the hypervisor's."""
    return state == cycle.strategy.resting_state and (cycle.strategy.ends_qemu or cycle.guest.hardware.is_alive())


def notice_interference(cycle: Cycle) -> None:
    with contextlib.suppress(SeamlessError):  # libvirtd is away, and the VM has not changed for that.
        revision = cycle.machine.revision()
        try:
            state = cycle.machine.state()
        except UnknownVm:
            state = "removed"
        if not is_undisturbed(cycle, state):
            active = "started" if cycle.strategy.ends_qemu or not cycle.guest.hardware.is_alive() else "resumed"
            deed = active if state in ("running", "paused") else "stopped"
            deed = "paused" if state == "paused" and deed == "resumed" else deed
            cycle.triggers.wake_for("outside", f"somebody else {deed} it")
        elif state == "paused" and cycle.machine.hardware().nics != cycle.guest.hardware.nics:
            cycle.triggers.wake_for("outside", "somebody else changed its NICs, or the state of a link")
        cycle.course.seen_revision = revision
