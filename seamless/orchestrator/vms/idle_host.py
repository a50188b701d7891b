"""The host's VMs, as the automatic parker sees them."""

import contextlib
import dataclasses

from seamless.config.settings import VmSettings
from seamless.orchestrator.cycle.strategies import STRATEGIES
from seamless.orchestrator.guest.guest import Guest
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import Registry
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.idle import IgnoreRules, Schedule, Usage


class WatchedVms:
    def __init__(self, registry: Registry, policies: Policies, events: Events) -> None:
        self._registry, self._policies, self._events = registry, policies, events

    def running(self) -> list[str]:
        with contextlib.suppress(SeamlessError):  # libvirtd is away.
            return [
                each.vm.name for each in self._registry.all() if each.state == "running" and not each.lifecycle.cycle
            ]
        return []

    def settings(self, name: str) -> VmSettings:
        entry = self._registry.holder(name) or self._registry.get(name)  # A wake asks, and must not wait for libvirt.
        return self._policies.settings(entry.vm)

    def _guest(self, name: str) -> Guest:
        entry = self._registry.get(name)
        if cycle := entry.lifecycle.cycle:
            raise SeamlessError(f"{name} is {cycle.course.state}")
        return entry.vm.guest(entry.hardware())

    def taps(self, name: str) -> tuple[str, ...]:
        return tuple(nic.tap for nic in self._registry.get(name).hardware().nics)

    def usage(self, name: str, ignore: IgnoreRules) -> Usage:
        usage = self._guest(name).usage(ignore)
        return dataclasses.replace(
            usage, inhibitors=(*self._registry.get(name).lifecycle.kept_awake, *usage.inhibitors)
        )

    def schedule(self, name: str) -> Schedule:
        return self._guest(name).schedule()

    def freeable_bytes(self, name: str) -> int:
        settings = self.settings(name)
        return STRATEGIES[settings.strategy].freed_bytes(self._registry.get(name).awake_bytes(), settings)

    def park(self, name: str, reason: str) -> None:
        lifecycle = self._registry.get(name).lifecycle
        try:
            lifecycle.park(self.settings(name), reason, lambda *_: None)
        except Refused as error:  # A park that was begun has its own event.
            self._events.add(name, "park_failed", str(error), lifecycle.vm.uuid)
            raise

    def event(self, name: str, kind: str, message: str) -> None:
        self._events.add(name, kind, message, self._registry.get(name).vm.uuid)
