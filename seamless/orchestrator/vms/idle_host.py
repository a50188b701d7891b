"""The daemon, as the automatic parker sees it."""

import contextlib
import dataclasses
import math
import time
from typing import TYPE_CHECKING

from seamless.config.file import Config
from seamless.config.settings import VmSettings
from seamless.hypervisor.machine import Hardware
from seamless.orchestrator.cycle.lifecycle import Lifecycle
from seamless.orchestrator.vms import reports
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.idle import NOTHING_IGNORED, GetSchedule, GetUsage, IgnoreRules, Schedule, Usage

if TYPE_CHECKING:
    from seamless.orchestrator.daemon import Daemon

_SAMPLE_SECONDS = 10
_DESCRIBE_SECONDS = 60  # libvirt's events prompt it at once. This is for those that a restart of libvirtd swallowed.


class DaemonAsIdleHost:
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon
        self._described: dict[str, tuple[float, Lifecycle, Hardware]] = {}
        self._settings: dict[str, tuple[Config, dict[str, str], VmSettings]] = {}
        self._changed_at: dict[str, float] = {}

    def note_change(self, name: str) -> None:
        self._changed_at[name] = time.monotonic()

    def _describe(self, name: str) -> tuple[Lifecycle, Hardware]:
        """Asking libvirt at every sample would cost more than all the rest of it."""
        now, known = time.monotonic(), self._described.get(name)
        if not known or known[0] <= max(now - _DESCRIBE_SECONDS, self._changed_at.get(name, -math.inf)):
            lifecycle = self._daemon.lifecycle(name)
            known = self._described[name] = now, lifecycle, lifecycle.vm.machine.hardware()
        return known[1:]

    def running(self) -> list[str]:
        in_a_cycle = {parking.vm.name for parking in self._daemon.parkings()}
        with contextlib.suppress(SeamlessError):  # libvirtd is away.
            return [name for name in self._daemon.hypervisor.running() if name not in in_a_cycle]
        return []

    def settings(self, name: str) -> VmSettings:
        """Every sample asks, so the answer is kept for as long as what it was made from."""
        config, overrides = self._daemon.config, dict(self._daemon.host.journal.policies.get(name, {}))
        known = self._settings.get(name)
        if not known or known[0] is not config or known[1] != overrides:
            known = self._settings[name] = config, overrides, config.for_vm(name, overrides)
        return known[2]

    def _awake(self, name: str) -> Lifecycle:
        lifecycle, hardware = self._describe(name)
        if cycle := lifecycle.cycle:
            raise SeamlessError(f"{name} is {cycle.state}")
        if not hardware.agent_channel:
            raise Refused(f"it has no channel for the agent; run `seamless agent install {name}`")
        lifecycle.vm.agent.use(hardware.agent_channel, hardware.pid)
        return lifecycle

    def taps(self, name: str) -> tuple[str, ...]:
        return tuple(nic.tap for nic in self._describe(name)[1].nics)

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
