"""One park of one VM, from its first step to the end of its wake: the record, and what is open meanwhile."""

import contextlib
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seamless.config.settings import VmSettings
from seamless.hypervisor.machine import Machine
from seamless.linux import procfs
from seamless.network.diversion import Diversion
from seamless.network.frames import Packet
from seamless.network.gate import Gate
from seamless.network.plan import Rules, flow_of
from seamless.network.probes import answer_probe
from seamless.network.pump import Pump
from seamless.network.wires import Wire
from seamless.orchestrator.guest.agent_link import AgentLink
from seamless.orchestrator.host import Host
from seamless.orchestrator.sinks.choose import Choice, choose
from seamless.orchestrator.sinks.sites import Site
from seamless.orchestrator.store.records import CopyGroup, ParkRecord
from seamless.protocol import guest
from seamless.protocol.errors import SeamlessError
from seamless.protocol.inventory import Inventory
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
        self.guest_was_reset = self.clock_is_behind = False
        self.wanted: set[str] = set()  # the groups whose copies asked for the wake
        self.wanted_port = 0  # by the client that the wake is for
        self.copied: list[CopyGroup] = list(record.groups)  # all that the tracer may have
        self.rehearsed: Sequence[int] = ()  # the pages that a wake touches whatever it is for
        self.upkeep = ""  # what the VM must briefly run for
        self.dozed_seconds = 0.0
        self.wires: dict[str, Wire] = {}  # to the sink, by the MAC address of the NIC
        self._updating = threading.RLock()

    @property
    def site(self) -> Site:
        return self.host.sites.of(self.record)

    def resident_bytes(self) -> tuple[int, int]:
        """Of the VM's cgroup, and of its sink."""
        cap, sink = self.record.cap, self.record.sink
        return cap.charged_bytes() if cap else 0, self.site.resident_bytes(sink) if sink else 0

    def sink_trouble(self) -> str:
        if trouble := self.site.trouble(self.record.sink) if self.record.sink else "its sink ended":
            return trouble
        is_cut = [wire.is_cut() for wire in self.wires.values()]
        return f"the link to its sink server {self.record.sink_server} was lost" if any(is_cut) else ""

    def choose(self, inventory: Inventory) -> Choice:
        site = self.site
        choice = choose(inventory, self.record.hardware.nics, self.settings, site.cpu_flags(), bool(site.server))
        self.update(plan=choice.plan, gateways=choice.gateways)
        self.gate.expect(self.rules(), (flow_of(socket) for group in choice.groups for socket in group.sockets))
        return choice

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

    def agent_is_there(self) -> bool:
        """Whether the guest that was parked is, with its originals."""
        return not self.guest_was_reset and self.guest_is_there()

    def set_clock(self, timeout_seconds: float) -> None:
        self.clock_is_behind = True
        if self.agent_is_there():
            self.agent.tell(guest.SetClock(time.time_ns()), timeout_seconds)
        self.clock_is_behind = False

    def open_gate(self) -> None:
        self.pump = self.pump or Pump(self.vm.name)
        for nic in self.nics:
            if nic.outer < 0:
                nic.open()
                self.pump.add(nic.outer, functools.partial(self.gate.from_network, nic))
                self.pump.add(nic.inner, functools.partial(self.gate.from_vm, nic))

    def wire_sink(self) -> None:
        for interface in self.record.interfaces:
            if self.record.sink:
                self.wires[interface.mac] = self.site.wire(self.record.sink, interface)

    def unwire_sink(self) -> None:
        while self.wires:
            self.wires.popitem()[1].close()

    def connect_sink(self) -> None:
        for nic in self.nics:
            if self.pump and (wire := self.wires.get(nic.nic.mac)):
                self.gate.attach_sink(nic, wire.send)
                self.pump.add(wire.fileno(), functools.partial(self._from_sink, nic, wire))

    def _from_sink(self, nic: Diversion, wire: Wire, data: bytes) -> None:
        if frame := wire.unwrap(data):
            self.gate.from_sink(nic, frame)

    def close_gate(self) -> None:
        if self.pump:
            self.pump.close()
            self.pump = None
        self.unwire_sink()
        with contextlib.ExitStack() as each_in_turn:
            for nic in self.nics:
                each_in_turn.callback(nic.close)
