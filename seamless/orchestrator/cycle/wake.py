"""Wake: the critical path, and then the undo of each step that the park began. It also turns a park round."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from seamless.orchestrator.cycle.park import STEPS
from seamless.orchestrator.parking import Parking
from seamless.orchestrator.sinks import copies
from seamless.protocol.errors import SeamlessError, UnknownVm
from seamless.service import faults

log = logging.getLogger(__name__)
_CLOCK_SECONDS = 3.0
_STALE_SECONDS = 0.25
_SLOW_REPLY_SECONDS, _LEARNING_SECONDS = 1.0, 0.5
_HEAD_START_SECONDS = 0.25
_UNDO_ATTEMPTS = 5
_RESTORE_ATTEMPTS = 3
# Giving up on these would leave the VM unreachable or short of memory. Any other leftover is swept up later.
_HARMFUL_STEPS = ("divert", "balloon", "cap")


def wake(parking: Parking) -> dict[str, float]:
    """Returns, with the seconds that each phase took, when the VM serves or has turned out to be gone."""
    phases: dict[str, float] = {}
    groups, was_paused = parking.record.groups, bool({"pause", "rehearse"} & set(parking.record.steps))

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        started = time.monotonic()
        with _surviving(parking, name):
            yield
        phases[name] = time.monotonic() - started

    if _client_waits(parking):
        with phase("turn"):
            _take_turn(parking)
    for group in groups:
        parking.gate.recall(group.token)
    if parking.slept and parking.record.strategy == "swap":
        parking.wanted_port = _wanted_port(parking)
        arguments = (parking.record.hardware.pid, parking.wanted_port)
        threading.Thread(target=parking.vm.working_set.fetch_spare, args=arguments, daemon=True).start()
    with ThreadPoolExecutor(1, "export") as exporter, ThreadPoolExecutor(1, "clock") as clock:
        # The request waits in the agent's channel, and is the first thing that the guest finds.
        setting = clock.submit(_set_clock, parking) if was_paused and "save" not in parking.record.steps else None
        exports = {group.token: exporter.submit(copies.export, parking, group) for group in groups}
        if was_paused:
            with phase("resume"):
                _resume(parking)
            with phase("clock"):
                if not setting or phases["resume"] > _STALE_SECONDS:
                    setting = clock.submit(_set_clock, parking)
                setting.result()
        ports = parking.gate.open()
        copied_ports = {socket.local.port for group in groups for socket in group.sockets}
        if groups and ports and not parking.wanted and not ports & copied_ports:
            # The client is waiting for another server, which a graft would take the guest's CPU from.
            with phase("first reply"):
                if parking.gate.replied.wait(_HEAD_START_SECONDS):
                    _end_turn(parking)
        with phase("graft"):
            # Those that a client is waiting for go first.
            for group in sorted(groups, key=lambda group: group.token not in parking.wanted):
                with _surviving(parking, "graft"):
                    faults.point("wake.graft")
                if parking.agent_is_there():
                    copies.bring_home(parking, group, exports[group.token].result())
                else:
                    copies.abandon(parking, group, "the VM was stopped or reset while it was parked", everything=True)
    return phases


def _client_waits(parking: Parking) -> bool:
    return parking.slept and parking.trigger is not None and parking.trigger.kind in ("traffic", "copy")


def _take_turn(parking: Parking) -> None:
    """A guest that has answered stays busy for a while, and must not slow those whose clients still wait."""
    parking.host.admission.turns.take(parking.vm.name)
    if parking.record.cpu_weight:
        parking.record.cpu_weight.favour()


def _end_turn(parking: Parking) -> None:
    parking.host.admission.turns.end(parking.vm.name)
    if parking.record.cpu_weight:
        parking.record.cpu_weight.restore()


def _wanted_port(parking: Parking) -> int:
    wanted = (group for group in parking.record.groups if group.token in parking.wanted)
    return min(
        {socket.local.port for group in wanted for socket in group.sockets} or parking.gate.waiting_ports(), default=0
    )


def _set_clock(parking: Parking) -> None:
    faults.point("wake.clock")
    parking.set_clock(_CLOCK_SECONDS)


def _resume(parking: Parking) -> None:
    """Keeps trying for as long as there is a VM to resume: libvirtd may be restarting."""
    restores = 0
    while True:
        try:
            faults.point("wake.resume")
            if "save" in parking.record.steps:
                restores += parking.machine.state() == "saved"
                _restore(parking)
            if parking.guest_is_there():
                parking.machine.resume()
            return
        except UnknownVm:
            return
        except Exception as error:
            if restores >= _RESTORE_ATTEMPTS:
                raise SeamlessError(f"{error}; its saved state is intact, so mend that and `virsh start` it") from error
            log.error("cannot resume yet: %s", error, extra={"vm": parking.vm.name})
            time.sleep(0.5)


def _restore(parking: Parking) -> None:
    if parking.machine.state() == "saved":
        parking.machine.restore_paused()
    if parking.machine.state() != "stopped":
        hardware = parking.machine.hardware()
        parking.note(hardware=hardware, cap=None)
        parking.agent.use(hardware.agent_channel, hardware.pid)
        for diversion, nic in zip(parking.nics, hardware.nics, strict=False):
            diversion.follow(nic)


def tidy_up(parking: Parking) -> None:
    """Off the critical path."""
    served_at, record, admission = time.monotonic(), parking.record, parking.host.admission
    if _client_waits(parking):
        with admission.hurrying():
            parking.gate.replied.wait(_SLOW_REPLY_SECONDS)
    _end_turn(parking)  # Also one that a killed daemon took.
    # A wake that no client was waiting for says nothing about what a client needs.
    learning = _client_waits(parking) and record.strategy == "swap"
    if admission.is_waking():  # Other VMs' clients go first, and by then the guest has touched much else.
        learning = False
        admission.yield_to_wakes()
    if learning:
        parking.vm.working_set.remember_wake(record.hardware.pid, parking.wanted_port)
    for step in reversed(STEPS):
        if step.name == "sink":  # The network is the VM's own again, and nothing else has disturbed its memory.
            if learning:
                time.sleep(max(0, served_at + _LEARNING_SECONDS - time.monotonic()))
                parking.vm.working_set.remember_aftermath(record.hardware.pid)
            for group in parking.copied:
                copies.discard(parking, group)
        if step.name in parking.record.steps:
            if step.undo:
                _insist(parking, step.name, step.undo)
            parking.note(steps=tuple(name for name in parking.record.steps if name != step.name))
    with _surviving(parking, "closing the gate"):
        parking.close_gate()


def _insist(parking: Parking, name: str, undo: Callable[[Parking], None]) -> None:
    for attempt in itertools.count(1):
        with _surviving(parking, f"undoing {name}", report=attempt == _UNDO_ATTEMPTS):
            faults.point(f"undo.{name}")
            undo(parking)
            return
        if attempt >= _UNDO_ATTEMPTS and not (name in _HARMFUL_STEPS and parking.guest_is_there()):
            return
        time.sleep(min(attempt / 4, 3))


@contextlib.contextmanager
def _surviving(parking: Parking, doing: str, report: bool = True) -> Iterator[None]:
    """Whatever goes wrong with one part of a wake, the others must still happen."""
    try:
        yield
    except Exception as error:
        log.warning(
            "%s: %s", doing, error, exc_info=not isinstance(error, SeamlessError), extra={"vm": parking.vm.name}
        )
        if report:
            parking.event("wake_failed", f"{doing}: {error}")
            parking.host.on_failure(parking.vm.name, "wake")
