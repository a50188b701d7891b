"""The parts of one park of one VM, put together. Each keeps its own state, and a step gets only those that it names."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from seamless.config.settings import VmSettings
from seamless.hypervisor.machine import Hardware, Machine
from seamless.network.gate import STALLED
from seamless.network.intake import Intake
from seamless.network.lore import Lore
from seamless.orchestrator.cycle.host import Host
from seamless.orchestrator.cycle.round import Round
from seamless.orchestrator.cycle.state import Course, State
from seamless.orchestrator.cycle.steps.save import Save
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.strategies import RAM, STRATEGIES, Strategy
from seamless.orchestrator.cycle.traffic import Traffic
from seamless.orchestrator.cycle.triggers import Triggers, TurnedRound
from seamless.orchestrator.guest.agent import AgentGuest
from seamless.orchestrator.guest.agent_link import AgentLink
from seamless.orchestrator.guest.bare import BareGuest, QemuAgentGuest
from seamless.orchestrator.guest.clock_lag import ClockLag
from seamless.orchestrator.guest.guest import Guest
from seamless.orchestrator.guest.signs import Signs
from seamless.orchestrator.sinks.copies import Copies
from seamless.orchestrator.sinks.vm_sink import VmSink
from seamless.orchestrator.store.journal import Journal
from seamless.orchestrator.store.park_log import ParkLog
from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.errors import SeamlessError
from seamless.swap_suspend.squeeze import Squeezer
from seamless.swap_suspend.working_set import WorkingSet

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vm:
    """What stays from one park to the next."""

    uuid: str
    name: str
    machine: Machine
    agent: AgentLink
    working_set: WorkingSet
    intake: Intake = dataclasses.field(default_factory=Intake)
    round: Round = dataclasses.field(default_factory=Round)
    lore: Lore = dataclasses.field(default_factory=Lore)
    signs: Signs = dataclasses.field(default_factory=Signs)

    def clock_lag(self, journal: Journal) -> ClockLag:
        return ClockLag(journal, self.uuid, self.name, self.signs)

    def has_viewer(self) -> bool:
        """They are counted once, and from then on the hypervisor's events are followed."""
        if self.signs.viewers is None:
            self.signs.viewers = self.machine.viewers()
        return bool(self.signs.viewers)

    def guest(self, hardware: Hardware, kind: str = "", afresh: bool = False) -> Guest:
        """The one place that decides what kind of guest it is, unless a park has done so."""
        if kind == AgentGuest.kind or not (kind or self.agent.is_missing(hardware, afresh)):
            return AgentGuest(hardware, self.agent)
        if hardware.has_qemu_agent:
            return QemuAgentGuest(hardware, self.machine, self.signs.refuses_time)
        return BareGuest(hardware, self.machine)


class Cycle:
    def __init__(self, host: Host, vm: Vm, settings: VmSettings, record: ParkRecord, reason: str) -> None:
        self.host, self.vm, self.settings, self.reason = host, vm, settings, reason
        self.machine, self.working_set = vm.machine, vm.working_set
        self.guest, self.clock_lag = vm.guest(record.hardware, record.guest), vm.clock_lag(host.journal)
        self.shelf, self.qemu_swap = vm.machine.shelf(host.saved_folder), vm.machine.qemu_swap(host.saved_folder)
        self.kept_old_qemu: str | None = None  # why, after an upgrade; empty if it has the new one
        self.outlived_host = record.is_from_earlier_boot  # until it turns out to have stayed parked
        self.round, self.signs = vm.round, vm.signs
        self.ran_seconds = 0.0  # of its allowance for brief runs
        self.resumed_seconds = 0.0  # that the last brief run took to begin
        self.setting_clock: Callable[[], None] | None = None  # waits for what the present brief run has begun
        self.course = Course(vm.name, State.PARKED if record.state == State.PARKED else State.PARKING)
        self.triggers, self._yields_at = Triggers(), 0.0
        self._revision = 0  # the last at which `notice_resume` looked
        self.guest.is_wanted = lambda: self.course.state is State.PARKING and self._must_turn_round()
        self.log = ParkLog(host.journal, host.events, vm.name, record)
        self.traffic = Traffic(
            vm.name, host.diversions(record.hardware), record.plan, settings, self.triggers, vm.intake, vm.lore
        )
        self.sink = VmSink(host.sites, self.log)
        self.copies = Copies(self.log, self.sink, self.traffic.gate, self.guest, settings, host.workers)
        self.traffic.gate.copies_may_speak = lambda: time.monotonic() < self.guest.frozen_until
        for nic in self.traffic.nics:
            nic.has_tap = lambda: self.guest.hardware.is_alive()
        self.triggers.is_deaf = self._is_sealed

    @property
    def strategy(self) -> Strategy:
        return STRATEGIES.get(self.log.record.strategy, RAM)  # A later release's park is only ever woken.

    def _is_sealed(self) -> bool:
        """Its clients repeat themselves after the host's boot."""
        return self.host.admission.is_going_down and Save.name in self.log.record.steps and not self.log.record.groups

    @functools.cached_property
    def squeezer(self) -> Squeezer:
        record = self.log.record
        if not record.cap:
            raise SeamlessError("its cgroup has ended")
        return Squeezer(record.cap, record.hardware.pid, self.settings.resident_target_bytes)

    @property
    def is_squeezed(self) -> bool:
        return self.course.state is State.PARKED and not self.strategy.pauses and not self.triggers.first

    def step(self, kind: type[Step]) -> Step:
        return kind(**{need.name: getattr(self, need.name) for need in dataclasses.fields(kind)})

    def proceed(self) -> None:
        """Called between the small pieces of a park. Raises `TurnedRound` if the VM is wanted."""
        self.yield_to_wakes()
        self.check_unwanted()

    def yield_to_wakes(self) -> None:
        """Frozen originals should not have to wait, and wakes without end leave a park a fifth of the time."""
        if not (self.triggers.must_run() or self.log.record.groups) and (since := time.monotonic()) >= self._yields_at:
            self.host.admission.yield_to_wakes(self.triggers.must_run)
            self._yields_at = (now := time.monotonic()) + (now - since) / 4

    def check_unwanted(self) -> None:
        if self._must_turn_round():
            raise TurnedRound

    def _must_turn_round(self) -> bool:
        if self.log.record.groups and not self.traffic.gate.copies_may_speak():
            self.triggers.wake_for("failure", STALLED)
        elif self.log.record.groups and time.monotonic() > self.guest.pause_by:
            self.triggers.wake_for("failure", "a server process was stopped for so long that its watchdog could fire")
        self.notice_resume()
        return self.triggers.first is not None

    def notice_resume(self) -> None:
        """Between the pieces of work on the paused VM. libvirt is asked only if something has changed."""
        if self.guest.is_paused and not self.triggers.first and (revision := self.machine.revision()) != self._revision:
            self._revision = revision
            with contextlib.suppress(SeamlessError):
                if self.machine.state() == "running" and self.guest.is_paused:
                    self.triggers.wake_for("outside", "somebody else resumed it")

    @property
    def client_waits(self) -> bool:
        trigger = self.triggers.first
        return self.course.slept and trigger is not None and trigger.kind in ("traffic", "copy")

    def resident_bytes(self) -> tuple[int, int]:
        """Of the VM's cgroup, and of its sink."""
        cap = self.log.record.cap
        return cap.charged_bytes() if cap else 0, self.sink.resident_bytes()

    def saved_bytes(self, kept_bytes: int | None = None) -> int:
        """`kept_bytes` is the sum of `resident_bytes`, if the caller has just read them."""
        kept_bytes = sum(self.resident_bytes()) if kept_bytes is None else kept_bytes
        return max(0, self.log.record.awake_bytes + self.log.record.swapped_bytes - kept_bytes)

    def freed_bytes(self, kept_bytes: int | None = None) -> int:
        """The one figure for the saving."""
        return max(0, self.saved_bytes(kept_bytes) - self.log.record.others_swapped_bytes)

    def has_grown(self, by_bytes: int) -> bool:
        """Since it was trimmed."""
        cap, trimmed_bytes = self.log.record.cap, self.log.record.trimmed_bytes
        return bool(cap and trimmed_bytes and cap.charged_bytes() > trimmed_bytes + by_bytes)

    def remember(self, **changes: Any) -> None:
        """In the VM's history."""
        vm, journal = self.vm, self.host.journal
        changes |= {"guest": self.log.record.guest} if self.strategy.pauses else {}
        journal.change_history(vm.uuid, vm.name, gateways=self.log.record.gateways, **changes)

    def note_failure(self, message: str) -> None:
        self.log.event("wake_failed", message)
        self.host.on_failure(self.vm.name, "wake")

    @contextlib.contextmanager
    def surviving(self, doing: str, report: bool = True) -> Iterator[None]:
        """Whatever goes wrong with one part of a wake, the others must still happen."""
        try:
            yield
        except Exception as error:
            _log.warning(
                "%s: %s", doing, error, exc_info=not isinstance(error, SeamlessError), extra={"vm": self.vm.name}
            )
            if report:
                self.note_failure(f"{doing}: {error}")
