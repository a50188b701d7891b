"""Park: the steps in order, each beside its undo. A step is journalled first, and every undo can be repeated."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from seamless.linux.waiting import wait_until
from seamless.orchestrator import sink_step, suspend
from seamless.orchestrator.guest.vetting import discover
from seamless.orchestrator.idle.alarms import next_wake
from seamless.orchestrator.parking import Parking
from seamless.orchestrator.sinks import copies
from seamless.protocol import guest
from seamless.protocol.errors import SeamlessError
from seamless.protocol.idle import GetSchedule, Schedule
from seamless.service import faults

_NEIGHBOUR_SECONDS = 1.5
# The guest's clock runs while its gateways are frozen, and their watchdogs with it.
_MOST_COPYING_SECONDS = guest.ABANDONED_SECONDS / 2


@dataclass(frozen=True)
class Step:
    name: str
    doing: str
    do: Callable[[Parking], None]
    undo: Callable[[Parking], None] | None = None  # None where the wake itself undoes it, or nothing needs to
    strategies: tuple[str, ...] = ("swap", "ram", "disk")


def _ask_guest(parking: Parking) -> None:
    parking.agent.tell(guest.BeforePark())
    schedule = parking.agent.ask(GetSchedule(), Schedule)
    if alarm := next_wake(schedule, parking.settings, datetime.now().astimezone(), name=parking.vm.name):
        parking.update(alarm_at=time.time() + alarm.in_seconds, alarm_cause=alarm.cause)


def _finish_in_guest(parking: Parking) -> None:
    if parking.clock_is_behind:  # The agent did not answer at the wake.
        parking.set_clock(10)
    if parking.agent_is_there():
        parked_at = parking.record.parked_at
        parking.agent.tell(guest.Finish(time.time() - parked_at if parked_at else 0.0), 10)


def _divert(parking: Parking) -> None:
    parking.open_gate()
    parking.connect_sink()
    for nic in parking.nics:
        nic.divert()


def _release(parking: Parking) -> None:
    if parking.pump and parking.copied:  # A copy's last answers may still be in the sink, waiting for ARP.
        parking.pump.drain(quiet_seconds=0.01, most_seconds=0.3)
        wait_until(lambda: not parking.gate.sink_seeks, _NEIGHBOUR_SECONDS)
    parking.gate.dismiss_sink()
    for nic in parking.nics:
        nic.release()
    if parking.pump:
        parking.pump.drain(quiet_seconds=0.03, most_seconds=0.5)
        for nic in parking.nics:
            nic.confirm_release()
        parking.pump.drain(quiet_seconds=0.03, most_seconds=0.5)
    parking.close_gate()


def _copy_gateways(parking: Parking) -> None:
    """One group at a time, so that no connection's hold is longer for there being others."""
    choice, sink = parking.choose(discover(parking.agent)), parking.record.sink
    if (trouble := parking.sink_trouble()) or not sink:
        raise SeamlessError(trouble)
    if choice.groups and parking.record.strategy == "swap":
        parking.agent.tell(guest.WarmUp())
    deadline = time.monotonic() + _MOST_COPYING_SECONDS
    for group in choice.groups:
        parking.proceed()
        if time.monotonic() > deadline:
            parking.guard(group, "copying it too would keep the other gateways frozen for too long")
        else:
            copies.copy_out(parking, sink, group, choice.inward_networks)


def _guard_the_rest(parking: Parking) -> None:
    parking.gate.expect(parking.rules(), ())
    parking.agent.tell(guest.ProbePeers())


STEPS = (
    Step("guest", "Running the guest's hooks and reading its timers", _ask_guest, _finish_in_guest),
    Step("sink", "Starting the sink and sending it the gateways' files", sink_step.start, sink_step.remove),
    Step("divert", "Diverting the VM's traffic through the gate", _divert, _release),
    Step("balloon", "Giving the guest's free memory back", suspend.sweep, suspend.deflate, ("swap", "disk")),
    Step("cap", "Pushing the bulk of the memory into swap", suspend.push_out_bulk, suspend.lift, ("swap",)),
    Step("copy", "Checkpointing the gateways and restoring them in the sink", _copy_gateways),
    Step("guard", "Guarding the other ports and connections", _guard_the_rest),
    Step("rehearse", "Rehearsing the wake", suspend.rehearse, strategies=("swap",)),
    Step("pause", "Pausing the VM", suspend.pause, suspend.unmark),
    Step("trim", "Keeping only what a wake needs", suspend.trim, strategies=("swap",)),
    Step("save", "Saving the VM to disk", suspend.save, strategies=("disk",)),
)


def park(parking: Parking, progress: Callable[[str, str], None]) -> dict[str, float]:
    """Returns the seconds that each step took. Raises `TurnedRound` on activity."""
    phases = {}
    for step in STEPS:
        if parking.record.strategy in step.strategies:
            parking.proceed()
            progress(step.name, step.doing)
            started = time.monotonic()
            parking.update(steps=(*parking.record.steps, step.name))
            faults.point(f"park.{step.name}.before")
            step.do(parking)
            faults.point(f"park.{step.name}.after")
            phases[step.name] = time.monotonic() - started
    parking.proceed()
    parking.update(state="parked")
    return phases
