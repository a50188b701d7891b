"""Watch over a parked VM until there is a cause to wake it."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Collection

from seamless.orchestrator.cycle.brief_run import doze
from seamless.orchestrator.parking import Parking, TurnedRound
from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.errors import SeamlessError, UnknownVm

log = logging.getLogger(__name__)
_ROUND_SECONDS, _REMOTE_LOOK_SECONDS = 3.0, 1.0  # A sink server must first have been silent for a while.
# libvirt's events prompt a look at once. This is for those that a restart of libvirtd swallowed.
_ROUNDS_TO_ASK_LIBVIRT = 10


def keep(parking: Parking) -> None:
    """In the VM's own thread, which sleeps until something asks for its attention."""
    has_news = True
    while not parking.trigger:
        if _is_due(parking.record):
            parking.wake_for("timer", parking.record.alarm_cause)
        elif trouble := parking.sink_trouble():
            parking.wake_for("failure", trouble)
        elif cause := parking.upkeep:
            parking.upkeep = ""
            with contextlib.suppress(TurnedRound):
                doze(parking, cause)
        elif has_news:
            has_news = False
            _notice_interference(parking)
        elif has_news := parking.attention.wait(_until_next_look(parking.record)):
            parking.attention.clear()


def make_rounds(
    parkings: Callable[[], list[Parking]], paused: Callable[[], Collection[str]], stopping: threading.Event
) -> None:
    """Look at all that gives no event. Rousing each VM's thread for that would cost several times as much."""
    for number in itertools.count(1):
        if stopping.wait(_ROUND_SECONDS):
            return
        try:
            parked = [parking for parking in parkings() if parking.slept and not parking.trigger]
            for parking in (each for each in parked if not each.record.sink_server):
                if _is_due(parking.record) or parking.sink_trouble():  # The wall clock may have been stepped.
                    parking.attention.set()
            if parked and not number % _ROUNDS_TO_ASK_LIBVIRT:
                with contextlib.suppress(SeamlessError):  # libvirtd is away.
                    names = set(paused())
                    for parking in parked:
                        if parking.vm.name not in names or not parking.guest_is_there():
                            parking.attention.set()
        except Exception:
            log.exception("cannot look at the parked VMs")


def _is_due(record: ParkRecord) -> bool:
    return record.alarm_at is not None and record.alarm_at <= time.time()


def _until_next_look(record: ParkRecord) -> float | None:
    waits = [_REMOTE_LOOK_SECONDS] if record.sink_server else []
    if record.alarm_at is not None:
        waits.append(min(record.alarm_at - time.time(), threading.TIMEOUT_MAX))
    return min(waits, default=None)


def _notice_interference(parking: Parking) -> None:
    with contextlib.suppress(SeamlessError):  # libvirtd is away, and the VM has not changed for that.
        try:
            state = parking.machine.state()
        except UnknownVm:
            state = "removed"
        on_disk = parking.record.strategy == "disk"
        if state != ("saved" if on_disk else "paused") or not (on_disk or parking.guest_is_there()):
            parking.wake_for("outside", f"somebody else {'resumed' if state == 'running' else 'stopped'} it")
