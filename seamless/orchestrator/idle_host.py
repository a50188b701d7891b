"""The daemon, as the automatic parker sees it."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING

from seamless.orchestrator import reports
from seamless.orchestrator.lifecycle import Lifecycle
from seamless.orchestrator.settings import VmSettings
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.idle import NOTHING_IGNORED, GetSchedule, GetUsage, IgnoreRules, Schedule, Usage

if TYPE_CHECKING:
    from seamless.orchestrator.daemon import Daemon

_SAMPLE_SECONDS = 10


class DaemonAsIdleHost:
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon

    def running(self) -> list[str]:
        in_a_cycle = {parking.vm.name for parking in self._daemon.parkings()}
        with contextlib.suppress(SeamlessError):  # libvirtd is away.
            return [name for name in self._daemon.hypervisor.running() if name not in in_a_cycle]
        return []

    def settings(self, name: str) -> VmSettings:
        return self._daemon.settings(name)

    def _awake(self, name: str) -> Lifecycle:
        lifecycle = self._daemon.lifecycle(name)
        if lifecycle.cycle:
            raise SeamlessError(f"{name} is {lifecycle.cycle.state}")
        hardware = lifecycle.vm.machine.hardware()
        if not hardware.agent_channel:
            raise Refused(f"it has no channel for the agent; run `seamless agent install {name}`")
        lifecycle.vm.agent.use(hardware.agent_channel, hardware.pid)
        return lifecycle

    def taps(self, name: str) -> tuple[str, ...]:
        return tuple(nic.tap for nic in self._daemon.lifecycle(name).vm.machine.hardware().nics)

    def usage(self, name: str, ignore: IgnoreRules = NOTHING_IGNORED) -> Usage:
        lifecycle = self._awake(name)
        usage = lifecycle.vm.agent.ask(GetUsage(ignore), Usage, _SAMPLE_SECONDS)
        return dataclasses.replace(usage, inhibitors=(*lifecycle.kept_awake, *usage.inhibitors))

    def schedule(self, name: str) -> Schedule:
        return self._awake(name).vm.agent.ask(GetSchedule(), Schedule)

    def resident_bytes(self, name: str) -> int:
        return reports.awake_bytes(self._daemon.lifecycle(name).vm.machine)

    def park(self, name: str, reason: str) -> None:
        try:
            self._daemon.lifecycle(name).park(self.settings(name), reason, lambda _: None)
        except Refused as error:  # A park that was begun has its own event.
            self.event(name, "park_failed", str(error))
            raise

    def event(self, name: str, kind: str, message: str) -> None:
        self._daemon.host.events.add(name, kind, message)
