"""Watch over a parked VM until there is a cause to wake it."""

import contextlib
import time

from seamless.orchestrator.doze import doze
from seamless.orchestrator.parking import Parking, TurnedRound
from seamless.orchestrator.record import ParkRecord
from seamless.protocol.errors import SeamlessError, UnknownVm

_LOOK_SECONDS, _REMOTE_LOOK_SECONDS = 3.0, 1.0  # A sink server must first have been silent for a while.
# libvirt's events prompt a look at once. This is for those that a restart of libvirtd swallowed.
_ASK_LIBVIRT_SECONDS = 30.0


def keep(parking: Parking) -> None:
    asked = 0.0
    while not parking.trigger:
        record = parking.record
        if record.alarm_at is not None and record.alarm_at <= time.time():
            parking.wake_for("timer", record.alarm_cause)
        elif trouble := parking.sink_trouble():
            parking.wake_for("failure", trouble)
        elif cause := parking.upkeep:
            parking.upkeep = ""
            with contextlib.suppress(TurnedRound):
                doze(parking, cause)
        elif time.monotonic() - asked > _ASK_LIBVIRT_SECONDS:
            asked = time.monotonic()
            _notice_interference(parking)
        elif parking.attention.wait(_until_next_look(record)):
            parking.attention.clear()
            asked = 0.0


def _until_next_look(record: ParkRecord) -> float:
    usual = _REMOTE_LOOK_SECONDS if record.sink_server else _LOOK_SECONDS
    return usual if record.alarm_at is None else min(usual, record.alarm_at - time.time())


def _notice_interference(parking: Parking) -> None:
    with contextlib.suppress(SeamlessError):  # libvirtd is away, and the VM has not changed for that.
        try:
            state = parking.machine.state()
        except UnknownVm:
            state = "removed"
        on_disk = parking.record.strategy == "disk"
        if state != ("saved" if on_disk else "paused") or not (on_disk or parking.guest_is_there()):
            parking.wake_for("outside", f"somebody else {'resumed' if state == 'running' else 'stopped'} it")
