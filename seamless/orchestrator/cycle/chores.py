"""What a parked VM's thread must do on time, whatever else it is busy with."""

import functools
import threading
import time

from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.triggers import Trigger, TurnedRound

_REMOTE_LOOK_SECONDS = 1.0  # A sink server must first have been silent for a while.


def due_wake(cycle: Cycle) -> Trigger | None:
    record, intake = cycle.log.record, cycle.triggers.intake
    if record.alarm_at is not None and record.alarm_at <= time.time():
        return Trigger("timer", record.alarm_cause)
    return intake if intake and intake.at <= time.monotonic() else None


def tend(cycle: Cycle) -> float:
    """Probe its peers and renew its leases. Returns the seconds until that, or a wake, is next due."""
    record, gate, on_failure = cycle.log.record, cycle.traffic.gate, functools.partial(cycle.log.event, "lease_failed")
    if (leases := gate.leases()) != record.leases:  # So that the next daemon renews whatever this one does.
        cycle.log.note(leases=leases)
    waits = [threading.TIMEOUT_MAX, gate.probe_peers(), gate.renew_leases(cycle.traffic.nics, on_failure)]
    if intake := cycle.triggers.intake:
        waits.append(intake.at - time.monotonic())
    if record.sink_server:
        waits.append(_REMOTE_LOOK_SECONDS)
    if record.alarm_at is not None:
        waits.append(record.alarm_at - time.time())
    return min(waits)


def give_way(cycle: Cycle) -> None:
    """Between the pieces of longer work. Raises `TurnedRound` if the VM must run, even for a moment."""
    cycle.yield_to_wakes()
    cycle.notice_resume()
    tend(cycle)
    if due := due_wake(cycle):
        cycle.triggers.wake_for(due.kind, due.cause)
    if cycle.triggers.must_run():
        raise TurnedRound
