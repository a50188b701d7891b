"""Watch over a parked VM until there is a cause to wake it."""

import contextlib
import time

from seamless.orchestrator.doze import doze
from seamless.orchestrator.parking import Parking, TurnedRound
from seamless.protocol.errors import SeamlessError, UnknownVm

_LOOK_SECONDS = 1.0
# libvirt's events prompt a look at once. This is for those that a restart of libvirtd swallowed.
_ASK_LIBVIRT_SECONDS = 10.0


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
        elif parking.attention.wait(_LOOK_SECONDS):
            parking.attention.clear()
            asked = 0.0


def _notice_interference(parking: Parking) -> None:
    with contextlib.suppress(SeamlessError):  # libvirtd is away, and the VM has not changed for that.
        try:
            state = parking.machine.state()
        except UnknownVm:
            state = "removed"
        on_disk = parking.record.strategy == "disk"
        if state != ("saved" if on_disk else "paused") or not (on_disk or parking.guest_is_there()):
            parking.wake_for("outside", f"somebody else {'resumed' if state == 'running' else 'stopped'} it")
