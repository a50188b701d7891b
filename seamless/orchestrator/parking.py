"""One park of one VM, from its first step to the end of its wake: the record, and what is open meanwhile."""

import contextlib
import dataclasses
import functools
import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seamless.linux import procfs
from seamless.network.frames import Packet
from seamless.network.gate import Gate
from seamless.network.plan import Rules
from seamless.network.probes import answer_probe
from seamless.network.pump import Pump
from seamless.network.taps import open_sink_tap
from seamless.orchestrator.agent_link import AgentLink
from seamless.orchestrator.host import Host
from seamless.orchestrator.record import CopyGroup, ParkRecord
from seamless.orchestrator.settings import VmSettings
from seamless.protocol.errors import SeamlessError
from seamless.swap_suspend.machine import Machine
from seamless.swap_suspend.working_set import WorkingSet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vm:
    """What stays from one park to the next."""

    name: str
    machine: Machine
    agent: AgentLink
    working_set: WorkingSet


@dataclass(frozen=True)
class Trigger:
    kind: str  # as in WakeReport
    cause: str
    at: float = dataclasses.field(default_factory=time.monotonic)


class TurnedRound(Exception):
    pass


class Parking:
    def __init__(self, host: Host, vm: Vm, settings: VmSettings, record: ParkRecord) -> None:
        self.host, self.vm, self.settings, self.record = host, vm, settings, record
        self.machine, self.agent = vm.machine, vm.agent
        self.trigger: Trigger | None = None
        self.attention = threading.Event()  # set by a trigger, and by news from libvirt
        self.nics = host.diversions(record.hardware)
        self.gate = Gate(
            self.rules(),
            functools.partial(self.wake_for, "traffic"),
            self._answer_monitor,
            self._need_upkeep,
            settings.heartbeat_max_bytes,
        )
        self.pump: Pump | None = None
        self.slept = False  # the park was completed
        self.wanted: set[str] = set()  # the groups whose copies asked for the wake
        self.copied: list[CopyGroup] = list(record.groups)  # all that the tracer may have
        self.rehearsed: Sequence[int] = ()  # the pages that a wake touches whatever it is for
        self.upkeep = ""  # what the VM must briefly run for
        self.dozed_seconds = 0.0
        self._sink_taps: list[int] = []
        self._updating = threading.RLock()

    def rules(self) -> Rules:
        return Rules(self.record.plan, self.settings.ignore_sources)

    def _answer_monitor(self, packet: Packet) -> bytes | None:
        probe = next((each for each in self.settings.probe_replies if each.port == packet.destination_port), None)
        return answer_probe(packet, probe.http_status, probe.http_body) if probe else None

    def _need_upkeep(self, cause: str) -> None:
        self.upkeep = cause
        self.attention.set()

    def wake_for(self, kind: str, cause: str) -> None:
        """From any thread. The first cause counts."""
        if not self.trigger:
            self.trigger = Trigger(kind, cause)
            self.attention.set()

    def proceed(self) -> None:
        """Called between the small pieces of a park."""
        if not self.trigger and not self.record.groups:  # Frozen originals should not have to wait.
            self.host.admission.yield_to_wakes(lambda: self.trigger is not None)
        if self.trigger:
            raise TurnedRound

    def update(self, **changes: Any) -> None:
        """Journal a change before acting on it."""
        with self._updating:
            self.record = dataclasses.replace(self.record, **changes)
            self.host.journal.store_park(self.vm.name, self.record)

    def note(self, **changes: Any) -> None:
        """Like `update`, for the way back, which a full disk must not block."""
        try:
            self.update(**changes)
        except SeamlessError as error:
            log.error("%s", error, extra={"vm": self.vm.name})

    def guard(self, group: CopyGroup, reason: str) -> None:
        with self._updating:
            self.note(
                gateways=tuple(
                    dataclasses.replace(each, mode="guard", reason=reason) if each.pids == group.pids else each
                    for each in self.record.gateways
                )
            )
        self.event("guarded", f"{group.name} is guarded: {reason}")

    def event(self, kind: str, message: str) -> None:
        self.host.events.add(self.vm.name, kind, message)

    def guest_is_there(self) -> bool:
        """Whether the QEMU that was parked, or the one that took over its saved state, still exists."""
        try:
            return self.record.hardware.uuid in procfs.text(f"/proc/{self.record.hardware.pid}/cmdline")
        except OSError as error:
            return not isinstance(error, (FileNotFoundError, ProcessLookupError))

    def open_gate(self) -> None:
        self.pump = self.pump or Pump(self.vm.name)
        for nic in self.nics:
            if nic.outer < 0:
                nic.open()
                self.pump.add(nic.outer, functools.partial(self.gate.from_network, nic))
                self.pump.add(nic.inner, functools.partial(self.gate.from_vm, nic))

    def connect_sink(self) -> None:
        for interface in self.record.interfaces:
            nic = next(nic for nic in self.nics if nic.nic.mac == interface.mac)
            if self.pump and self.record.sink:
                self._sink_taps.append(tap := open_sink_tap(self.record.sink.network, interface))
                self.gate.attach_sink(nic, tap)
                self.pump.add(tap, functools.partial(self.gate.from_sink, nic))

    def close_gate(self) -> None:
        if self.pump:
            self.pump.close()
            self.pump = None
        while self._sink_taps:
            os.close(self._sink_taps.pop())
        with contextlib.ExitStack() as each_in_turn:
            for nic in self.nics:
                each_in_turn.callback(nic.close)
