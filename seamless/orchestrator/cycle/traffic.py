"""A VM's NICs, its gate, and the thread that carries frames between them and the sink."""

import contextlib
import functools
from collections.abc import Mapping

from seamless.config.settings import VmSettings
from seamless.network.diversion import Diversion
from seamless.network.exchanges import KeepaliveLimits
from seamless.network.frames import Packet
from seamless.network.gate import Gate
from seamless.network.intake import Intake
from seamless.network.lore import Lore
from seamless.network.plan import Plan, Rules
from seamless.network.probes import answer_probe
from seamless.network.pump import Pump
from seamless.network.wires import Wire
from seamless.orchestrator.cycle.triggers import Triggers


class Traffic:
    def __init__(
        self,
        vm_name: str,
        nics: list[Diversion],
        plan: Plan,
        settings: VmSettings,
        triggers: Triggers,
        intake: Intake,
        lore: Lore,
    ) -> None:
        self._vm_name, self._settings = vm_name, settings
        self.nics = nics
        self.gate = Gate(
            Rules(plan, settings.ignore_sources, settings.wake_sources),
            functools.partial(triggers.wake_for, "traffic"),
            self._answer_monitor,
            triggers.need_upkeep,
            settings.heartbeat_max_bytes,
            KeepaliveLimits(
                settings.keepalive_ports, settings.keepalive_max_bytes, settings.keepalive_min_interval_seconds
            ),
            lore,
        )
        self.gate.on_intake = functools.partial(self._judge_intake, intake, triggers)
        self.pump: Pump | None = None

    def _judge_intake(self, intake: Intake, triggers: Triggers, packet: Packet) -> None:
        settings = self._settings
        on_own_port = {packet.source_port, packet.destination_port}.intersection(settings.keepalive_ports)
        most_bytes = max(settings.keepalive_max_bytes, (on_own_port and settings.heartbeat_max_bytes) or 0)
        if not intake.is_keepalive(packet, on_own_port, most_bytes, settings.keepalive_min_interval_seconds):
            triggers.carry_home(f"a stand-in copy received {packet.describe()}, which the VM must not miss")

    def _answer_monitor(self, packet: Packet) -> bytes | None:
        probe = next((each for each in self._settings.probe_replies if each.port == packet.destination_port), None)
        return answer_probe(packet, probe.http_status, probe.http_body) if probe else None

    def open(self) -> None:
        pump = self.pump = self.pump or Pump(self._vm_name)
        for nic in self.nics:
            if nic.outer < 0:
                nic.open()
                self._serve(pump, nic)

    def _serve(self, pump: Pump, nic: Diversion) -> None:
        pump.add(nic.outer, functools.partial(self.gate.from_network, nic))
        pump.add(nic.inner, functools.partial(self.gate.from_vm, nic))

    def connect_sink(self, wires: Mapping[str, Wire]) -> None:
        for nic in self.nics:
            if self.pump and (wire := wires.get(nic.nic.mac)):
                self.gate.attach_sink(nic, wire.send)
                self.pump.add(wire.fileno(), functools.partial(self._from_sink, nic, wire))

    def disconnect_sink(self) -> None:
        """Nobody reads or writes its wires afterwards. The VM's frames wait in their taps for the new pump."""
        self.gate.detach_sinks()
        if old := self.pump:
            self.pump = Pump(self._vm_name)
            old.close()
            for nic in self.nics:
                self._serve(self.pump, nic)

    def _from_sink(self, nic: Diversion, wire: Wire, data: bytes) -> None:
        if frame := wire.unwrap(data):
            self.gate.from_sink(nic, frame)

    def close(self) -> None:
        if self.pump:
            self.pump.close()
            self.pump = None
        with contextlib.ExitStack() as each_in_turn:
            for nic in self.nics:
                each_in_turn.callback(nic.close)
