"""A VM's states: running → parking → parked → waking → running.

One thread takes a VM round the whole cycle, so its steps never race. Everybody else only asks it to start, or gives it
a cause to wake.
"""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator

from seamless.config.settings import MIB, VmSettings
from seamless.orchestrator.cycle import parked_monitor as vigil
from seamless.orchestrator.cycle import resumption as recovery
from seamless.orchestrator.cycle.check import check
from seamless.orchestrator.cycle.park import park
from seamless.orchestrator.cycle.wake import tidy_up, wake
from seamless.orchestrator.host import Host
from seamless.orchestrator.parking import Parking, Trigger, TurnedRound, Vm
from seamless.orchestrator.store.records import History, ParkRecord
from seamless.protocol.api import Progress, WakeReport
from seamless.protocol.errors import Refused, RolledBack, SeamlessError, UnknownVm

log = logging.getLogger(__name__)
_WAKE_SECONDS = 300


class Cycle:
    def __init__(self, parking: Parking, reason: str) -> None:
        self.parking = parking
        self.reason = reason
        self.state = parking.record.state
        self.failure: SeamlessError | None = None
        self.settled = threading.Event()  # it is parked, or is running again after a failure
        self.serving = threading.Event()
        self.ended = threading.Event()


class Lifecycle:
    def __init__(self, host: Host, vm: Vm) -> None:
        self._host = host
        self.vm = vm
        self.cycle: Cycle | None = None
        self.kept_awake: list[str] = []
        self._starting = threading.Lock()

    @property
    def history(self) -> History:
        return self._host.journal.histories.get(self.vm.name, History())

    def check(self, settings: VmSettings) -> ParkRecord:
        try:
            if self.kept_awake:
                raise Refused(f"it is kept awake for {self.kept_awake[0]}")
            return check(self._host, self.vm.machine, self.vm.agent, settings)
        except UnknownVm:
            raise
        except SeamlessError as error:
            raise Refused(f"cannot park {self.vm.name}: {error}") from error

    def park(self, settings: VmSettings, reason: str, progress: Callable[[Progress], None]) -> None:
        def report(step: str, message: str) -> None:
            progress(Progress(self.vm.name, step, message))

        while True:
            with self._starting:
                if not (cycle := self.cycle):
                    report("check", "Checking the VM, its agent and the host")
                    cycle = self._begin(Parking(self._host, self.vm, settings, self.check(settings)), reason, report)
                    break
            if not cycle.parking.trigger:
                break
            if not cycle.ended.wait(_WAKE_SECONDS):
                raise Refused(f"cannot park {self.vm.name}: its last wake is not tidied up; see the daemon's log")
        cycle.settled.wait()
        if cycle.failure:
            raise cycle.failure

    def recover(self, settings: VmSettings, record: ParkRecord) -> None:
        self._begin(Parking(self._host, self.vm, settings, record), "it was parked when the daemon started", None)

    def adopt(self, settings: VmSettings, find: Callable[[], ParkRecord | None]) -> None:
        """End a park that has no record, unless a real one is under way."""
        with self._starting:
            if not self.cycle and (record := find()):
                self.recover(settings, record)

    def wake(self, cause: str) -> None:
        with self._starting:
            cycle = self.cycle
        if cycle:
            cycle.parking.wake_for("request", cause)
            if not cycle.serving.wait(_WAKE_SECONDS):
                raise SeamlessError(f"{self.vm.name} is still waking after {_WAKE_SECONDS} s; see the daemon's log")

    @contextlib.contextmanager
    def keep_awake(self, reason: str) -> Iterator[None]:
        self.kept_awake.append(reason)
        try:
            self.wake(f"it is kept awake for {reason}")
            yield
        finally:
            self.kept_awake.remove(reason)

    def _begin(self, parking: Parking, reason: str, progress: Callable[[str, str], None] | None) -> Cycle:
        self.cycle = cycle = Cycle(parking, reason)
        threading.Thread(target=self._go_round, args=(cycle, progress), name=self.vm.name, daemon=True).start()
        return cycle

    def _go_round(self, cycle: Cycle, progress: Callable[[str, str], None] | None) -> None:
        parking = cycle.parking
        try:
            try:
                if progress:
                    self._park(cycle, progress)
                else:
                    recovery.resume_park(parking)
                parking.slept = True
                cycle.settled.set()
                vigil.keep(parking)
            except Exception as error:
                self._note_failure(cycle, error)
            self._wake(cycle)
            tidy_up(parking)
            with contextlib.suppress(SeamlessError):
                self._host.journal.store_park(self.vm.name, None)
        finally:
            self.cycle = None
            for event in (cycle.serving, cycle.settled, cycle.ended):
                event.set()

    def _park(self, cycle: Cycle, progress: Callable[[str, str], None]) -> None:
        parking = cycle.parking
        with self._host.admission.parking(parking.proceed):
            phases = park(parking, progress)
        cycle.state = "parked"
        freed_bytes = max(0, parking.record.awake_bytes - sum(parking.resident_bytes()))
        self._remember(park_phases=phases, gateways=parking.record.gateways)
        self._host.on_parked(self.vm.name, phases, freed_bytes)
        parking.event("parked", f"{cycle.reason}; freed {freed_bytes // MIB} MiB in {sum(phases.values()):.1f} s")

    def _note_failure(self, cycle: Cycle, error: Exception) -> None:
        parking, name = cycle.parking, self.vm.name
        if not isinstance(error, (SeamlessError, TurnedRound)):
            log.exception("unexpected failure", extra={"vm": name})
        if isinstance(error, TurnedRound) and parking.trigger:
            demoted = [
                f"; {each.name} has no copy because {each.reason}"
                for each in parking.record.gateways
                if each.mode == "guard" and any(each.pids == group.pids for group in parking.copied)
            ]
            kind, cause = "turned_round", f"turned round by {parking.trigger.cause}{''.join(demoted)}"
        else:
            kind, cause = "park_failed", f"undone: {error}"
            parking.wake_for("failure", str(error))
            self._host.on_failure(name, "park")
        if not parking.slept:
            cycle.failure = RolledBack(f"the park of {name} was {cause}. The VM runs as before")
            parking.event(kind, f"the park was {cause}")

    def _wake(self, cycle: Cycle) -> None:
        parking = cycle.parking
        cycle.state, record = "waking", parking.record
        trigger = parking.trigger or Trigger("failure", "unknown")
        needed_bytes = record.awake_bytes if parking.slept and trigger.kind != "outside" else 0
        with self._host.admission.waking(self.vm.name, needed_bytes):
            parking.note(state="waking")
            phases = wake(parking)
        report = WakeReport(trigger.cause, time.monotonic() - trigger.at, trigger.kind, time.time(), phases)
        if parking.slept:
            self._remember(wakes=self.history.wakes + 1, last_wake=report, gateways=parking.record.gateways)
        cycle.state = "running"
        cycle.serving.set()
        if parking.slept:
            parking.event("woke", f"{report.cause}; it took {report.seconds * 1000:.0f} ms")
            self._host.on_woke(self.vm.name, report, time.time() - (record.parked_at or time.time()))
        if parking.gate.dropped_frames:
            parking.event("hold_full", f"{parking.gate.dropped_frames} frames did not fit in the hold")

    def _remember(self, **changes: object) -> None:
        with contextlib.suppress(SeamlessError):  # The journal keeps it in memory all the same.
            self._host.journal.store_history(self.vm.name, dataclasses.replace(self.history, **changes))  # type: ignore[arg-type]
