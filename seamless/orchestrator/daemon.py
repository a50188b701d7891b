"""The daemon: owns this host's VMs, and serves the API, the metrics and the automatic parker."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from seamless import ssh
from seamless.config.file import describe, load_config
from seamless.config.settings import FleetSettings, VmSettings
from seamless.hypervisor.machine import Hypervisor
from seamless.linux import procfs
from seamless.orchestrator.api.metrics import Metrics
from seamless.orchestrator.capacity.admission import Admission
from seamless.orchestrator.cycle import interference
from seamless.orchestrator.cycle.lifecycle import Lifecycle
from seamless.orchestrator.fleet.member import Member
from seamless.orchestrator.guest.agent_link import AgentLink
from seamless.orchestrator.host import Host
from seamless.orchestrator.idle.parker import AutoParker
from seamless.orchestrator.parking import Parking, Vm
from seamless.orchestrator.sinks.placing import Sites
from seamless.orchestrator.sinks.sites import LocalSite
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.store.journal import Journal
from seamless.orchestrator.vms import reports
from seamless.orchestrator.vms.idle_host import DaemonAsIdleHost
from seamless.orchestrator.vms.recovery import Leftovers
from seamless.orchestrator.vms.sink_news import SinkNews
from seamless.orchestrator.vms.wake_or_save import wake_or_save
from seamless.protocol.api import Event, Explanation, Finding, Policy, Progress, Unparked, VmStatus, WakeReport
from seamless.protocol.errors import SeamlessError
from seamless.service.logs import configure_logging
from seamless.sink.container import Containers
from seamless.sink.file_cache import FileCache
from seamless.sink.host import SinkHost
from seamless.sink.tracer_link import TracerLink
from seamless.swap_suspend.working_set import WorkingSet

log = logging.getLogger(__name__)
_RELOADABLE = ("log_level", "log_format", "max_concurrent_parks", "memory_reserve_bytes", "sample_interval_seconds")


class Daemon:
    def __init__(self, config_path: Path | None, hypervisor: Hypervisor) -> None:
        self._config_path = config_path
        self.config = load_config(config_path)
        self.hypervisor = hypervisor
        self._lifecycles: dict[str, Lifecycle] = {}
        self._lock = threading.Lock()
        settings = self.config.daemon
        journal = Journal(settings.state_dir / "journal.db")
        self._idle_host = idle_host = DaemonAsIdleHost(self)
        self.metrics = Metrics(self)
        self.parker = AutoParker(idle_host, lambda: self.config.daemon.sample_interval_seconds)
        self.sink_news = SinkNews(self.parkings)
        sink_host = SinkHost(
            Containers(settings.docker_host, settings.sink_image, settings.cgroup_parent, str(settings.state_dir)),
            FileCache(settings.state_dir / "files"),
            TracerLink(settings.run_dir / "tracer.sock", self.sink_news.on_notice, self.sink_news.on_connect),
            settings.run_dir,
        )
        sites = Sites(
            LocalSite(sink_host),
            lambda server: ssh.connect(server, ssh.Identity(settings.ssh_key, settings.known_hosts)),
            lambda: [parking.record for parking in self.parkings()],
            self.sink_news.on_notice,
        )
        self.host = Host(
            settings,
            journal,
            Events(journal),
            sink_host,
            sites,
            Admission(
                lambda: self.config.daemon,
                lambda: procfs.meminfo_bytes("MemAvailable"),
                self.parker.idlest,
                idle_host.park,
            ),
            self.metrics.observe_park,
            self._on_woke,
            self.metrics.observe_failure,
        )
        self.fleet = Member(self, self.config.fleet) if self.config.fleet else None
        self.leftovers = Leftovers(self)
        hypervisor.watch(self._on_change)

    def lifecycle(self, name: str, known: bool = False) -> Lifecycle:
        """Raises `UnknownVm`, unless the caller knows of the VM from elsewhere."""
        lifecycle = self._lifecycles.get(name)
        machine = lifecycle.vm.machine if lifecycle else self.hypervisor.machine(name)
        if not known and not (lifecycle and lifecycle.cycle):
            machine.state()
        with self._lock:
            vm = Vm(name, machine, AgentLink(name), WorkingSet())
            return self._lifecycles.setdefault(name, Lifecycle(self.host, vm))

    def parkings(self) -> list[Parking]:
        cycles = [lifecycle.cycle for lifecycle in list(self._lifecycles.values())]
        return [cycle.parking for cycle in cycles if cycle]

    def cycle_states(self) -> dict[str, str]:
        """Of the VMs that are parked or on their way. Asks nobody."""
        return {name: cycle.state for name, each in list(self._lifecycles.items()) if (cycle := each.cycle)}

    def settings(self, name: str) -> VmSettings:
        return self.config.for_vm(name, self.host.journal.policies.get(name, {}))

    def _on_change(self, name: str, happening: str) -> None:
        self._idle_host.note_change(name)
        if (lifecycle := self._lifecycles.get(name)) and (cycle := lifecycle.cycle):
            cycle.parking.attention.set()
            if cycle.state != "running":
                interference.notice(cycle.parking, happening)
        if happening == "start":
            self.leftovers.suspect(name)
        self._tell_fleet(name)

    def _tell_fleet(self, name: str) -> None:
        if self.fleet:
            self.fleet.census.note_change(name)

    def _on_woke(self, name: str, report: WakeReport, parked_seconds: float) -> None:
        self.metrics.observe_wake(name, report)
        self.parker.note_wake(name, report, parked_seconds)
        if self.fleet and (cycle := self._lifecycles[name].cycle):
            self.fleet.hot_spots.note_wake(name, cycle.parking.record.awake_bytes)

    def names(self) -> list[str]:
        parked = {parking.vm.name for parking in self.parkings()}
        try:
            return sorted({*self.hypervisor.names(), *parked})
        except SeamlessError:  # Parked VMs can be seen and asked to wake while libvirtd is away.
            if not parked:
                raise
            return sorted(parked)

    def owners(self, name: str) -> tuple[str, ...]:
        with contextlib.suppress(SeamlessError):
            return self.settings(name).owners
        return ()

    def status(self, name: str) -> VmStatus:
        return reports.status(self.host, self.lifecycle(name), self.settings(name))

    def park(self, name: str, strategy: str | None, dry_run: bool, progress: Callable[[Progress], None]) -> VmStatus:
        lifecycle, settings = self.lifecycle(name), self.settings(name)
        settings = dataclasses.replace(settings, strategy=strategy or settings.strategy)
        if not dry_run:
            lifecycle.park(settings, "it was asked to park", progress)
        elif not (cycle := lifecycle.cycle) or cycle.state == "running":
            return dataclasses.replace(self.status(name), gateways=lifecycle.check(settings).gateways)
        return self.status(name)

    def wake(self, name: str) -> VmStatus:
        self.lifecycle(name).wake("a request to wake it")
        return self.status(name)

    def room_bytes(self) -> int:
        return self.host.admission.room_bytes()

    def wake_or_save(self, progress: Callable[[Progress], None]) -> list[Unparked]:
        return wake_or_save(self, progress)

    def why(self, name: str) -> Explanation:
        return reports.explanation(self.lifecycle(name), self.status(name), self.parker.reason)

    def policy(self, name: str, changes: Mapping[str, str | None]) -> Policy:
        self.lifecycle(name)
        with self._lock:
            merged = {**self.host.journal.policies.get(name, {}), **changes}
            overrides = {key: value for key, value in merged.items() if value is not None}
            settings = self.config.for_vm(name, overrides)
            if changes:
                self.host.journal.store_policy(name, overrides)
                self._tell_fleet(name)
        return Policy(name, overrides, describe(settings))

    def replace_policy(self, name: str, overrides: Mapping[str, str]) -> None:
        """For a VM that is about to come from another host, or has left for one."""
        with self._lock:
            self.host.journal.store_policy(name, overrides)
        self._tell_fleet(name)

    def keep_awake(self, name: str, reason: str) -> AbstractContextManager[None]:
        return self.lifecycle(name).keep_awake(reason)

    def events(self, follow: bool) -> Generator[Event | None, None, None]:
        return self.host.events.read(follow)

    def examine(self, name: str) -> list[Finding]:
        return reports.findings(self.host, self.lifecycle(name), self.settings(name))

    def reload(self) -> None:
        fresh, current = load_config(self._config_path), self.config.daemon
        daemon = dataclasses.replace(current, **{name: getattr(fresh.daemon, name) for name in _RELOADABLE})
        self.config = dataclasses.replace(fresh, daemon=daemon)
        configure_logging(daemon.log_level, daemon.log_format)
        log.info("the configuration was read again")
        if daemon != fresh.daemon:
            log.warning("the new paths, addresses or image under [daemon] take effect at the next restart")
        if not _same_fleet(self.fleet.settings if self.fleet else None, fresh.fleet):
            log.warning("the changes under [fleet] take effect at the next restart")


def _same_fleet(joined: FleetSettings | None, fresh: FleetSettings | None) -> bool:
    return joined == (dataclasses.replace(fresh, hot_spots=joined.hot_spots) if joined and fresh else fresh)
