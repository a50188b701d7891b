"""The host's VMs, as the automatic parker sees them."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable

from seamless.config.settings import VmSettings
from seamless.network.watch import Sighting
from seamless.orchestrator.cycle.steps.divert import Divert
from seamless.orchestrator.cycle.strategies import STRATEGIES
from seamless.orchestrator.cycle.triggers import UNREPORTED
from seamless.orchestrator.guest.guest import Capability, Guest
from seamless.orchestrator.guest.signs import VIEWER
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.store.journal import Journal
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import Entry, Registry
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.idle import Identify, Identity, IgnoreRules, Job, Schedule, Usage


def _can_be_sampled(entry: Entry) -> bool:
    return cycle.is_squeezed if (cycle := entry.lifecycle.cycle) else entry.state == "running"


class WatchedVms:
    def __init__(self, registry: Registry, policies: Policies, events: Events, journal: Journal) -> None:
        self._journal = journal
        self._registry, self._policies, self._events = registry, policies, events

    def running(self) -> list[str]:
        with contextlib.suppress(SeamlessError):  # libvirtd is away.
            return [each.vm.name for each in self._registry.all() if _can_be_sampled(each)]
        return []

    def settings(self, name: str) -> VmSettings:
        entry = self._registry.holder(name) or self._registry.get(name)  # A wake asks, and must not wait for libvirt.
        return self._policies.settings(entry.vm)

    def _guest(self, name: str) -> Guest:
        entry = self._registry.get(name)
        if (cycle := entry.lifecycle.cycle) and not cycle.is_squeezed:
            raise SeamlessError(f"{name} is {cycle.course.state}")
        return entry.vm.guest(entry.hardware())

    def taps(self, name: str) -> tuple[str, ...]:
        entry = self._registry.get(name)
        hardware = cycle.guest.hardware if (cycle := entry.lifecycle.cycle) else entry.hardware()
        return tuple(nic.tap for nic in hardware.nics)

    def is_tidying(self, name: str) -> bool:
        cycle = self._registry.get(name).lifecycle.cycle
        return cycle is not None and not cycle.course.is_away

    def wanted_at(self, name: str) -> float:
        return self._registry.get(name).lifecycle.wanted_at

    def squeezed_seconds(self, name: str) -> float | None:
        cycle = self._registry.get(name).lifecycle.cycle
        return time.time() - (cycle.log.record.parked_at or 0) if cycle and cycle.is_squeezed else None

    def end_squeeze(self, name: str, kind: str, cause: str) -> None:
        if (cycle := self._registry.get(name).lifecycle.cycle) and cycle.is_squeezed:
            cycle.triggers.wake_for(kind or UNREPORTED, cause)

    def end_round(self, name: str) -> None:
        if entry := self._registry.holder(name):
            entry.lifecycle.end_round()

    def identify(self, name: str, request: Identify) -> Identity:
        return self._guest(name).identify(request)

    def start_updates(self, name: str) -> None:
        self._guest(name).start_updates()

    def usage(self, name: str, ignore: IgnoreRules) -> Usage:
        entry, guest = self._registry.get(name), self._guest(name)
        usage, lag = guest.usage(ignore), entry.vm.clock_lag(self._journal)
        usage = self._policies.bound_inhibitors(entry.vm, usage)
        jobs = [Job(VIEWER, 0)] if entry.vm.has_viewer() else []
        if Capability.CLOCK not in guest.can and lag.needs_correction(self.settings(name)):
            jobs.append(Job(f"a time server to correct {lag.describe()}", 0))
        inhibitors = (*entry.lifecycle.holds(), *usage.inhibitors)
        if usage.jobs is None:  # The first release's agent reports none.
            return dataclasses.replace(usage, inhibitors=(*inhibitors, *(job.what for job in jobs)))
        return dataclasses.replace(usage, inhibitors=inhibitors, jobs=(*usage.jobs, *jobs))

    def overhear(self, name: str, sightings: Iterable[Sighting]) -> None:
        entry = self._registry.get(name)
        if (cycle := entry.lifecycle.cycle) and cycle.strategy.pauses:  # Its gate sees the same.
            return
        for seen in sightings:
            entry.vm.lore.overhear(seen.packet, seen.to_vm, seen.at)
            if not seen.to_vm:
                entry.vm.clock_lag(self._journal).overhear(seen.packet, seen.at)

    def schedule(self, name: str) -> Schedule:
        return self._guest(name).schedule()

    def freeable_bytes(self, name: str) -> int:
        settings = self.settings(name)
        return STRATEGIES[settings.strategy].freed_bytes(self._registry.get(name).awake_bytes(), settings)

    def refusal(self, name: str, strategy: str) -> str:
        try:
            self._registry.get(name).lifecycle.check(dataclasses.replace(self.settings(name), strategy=strategy))
        except Refused as error:
            return str(error)
        return ""

    def park(self, name: str, reason: str, strategy: str = "", missed_use: Callable[[], str] = str) -> None:
        lifecycle, settings = self._registry.get(name).lifecycle, self.settings(name)

        def progress(_step: str, _doing: str) -> None:
            if (cycle := lifecycle.cycle) and cycle.log.record.steps[-1:] == (Divert.name,) and (use := missed_use()):
                cycle.triggers.wake_for("traffic", use)

        try:
            lifecycle.park(
                dataclasses.replace(settings, strategy=strategy or settings.strategy),
                reason,
                progress,
                by_command=False,
            )
        except Refused as error:  # A park that was begun has its own event.
            self._events.add(name, "park_failed", str(error), lifecycle.vm.uuid)
            raise

    def event(self, name: str, kind: str, message: str) -> None:
        self._events.add(name, kind, message, self._registry.get(name).vm.uuid)
