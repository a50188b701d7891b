"""The daemon's parts, put together. No part is given this class."""

import contextlib
import dataclasses
import logging
import socket
from pathlib import Path

from seamless import ssh
from seamless.config.doubts import doubts
from seamless.config.file import load_config
from seamless.config.settings import RELOADABLE, FleetSettings, VmSettings
from seamless.hypervisor.machine import Hypervisor
from seamless.linux import own_memory, procfs
from seamless.linux.file_watch import FileWatch
from seamless.linux.waiting import wait_until
from seamless.orchestrator.api.metrics import Metrics
from seamless.orchestrator.api.operations import Operations
from seamless.orchestrator.capacity.admission import Admission
from seamless.orchestrator.cycle import parked_monitor
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.host import Host
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.fleet.member import Member
from seamless.orchestrator.idle.parker import AutoParker
from seamless.orchestrator.idle.rounds import Wake
from seamless.orchestrator.sinks.placing import Sites
from seamless.orchestrator.sinks.sites import LocalSite
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.store.journal import Journal
from seamless.orchestrator.store.ledger import Ledger
from seamless.orchestrator.vms.bookkeeper import LOOK_SECONDS, Bookkeeper
from seamless.orchestrator.vms.idle_host import WatchedVms
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.recovery import Recovery
from seamless.orchestrator.vms.registry import Registry
from seamless.orchestrator.vms.reports import Reports
from seamless.orchestrator.vms.savings import Savings
from seamless.orchestrator.vms.sink_news import SinkNews
from seamless.protocol.api import Finding, WakeReport
from seamless.protocol.errors import SeamlessError
from seamless.service.logs import configure_logging
from seamless.service.workers import Workers
from seamless.sink.container import Containers
from seamless.sink.file_cache import FileCache
from seamless.sink.host import SinkHost
from seamless.sink.tracer_link import TracerLink

log = logging.getLogger(__name__)
_SETTLE_SECONDS = 30


class Daemon:
    def __init__(self, config_path: Path | None, hypervisor: Hypervisor) -> None:
        self._config_path = config_path
        self.config = load_config(config_path)
        self.workers = workers = Workers()
        settings = self.config.daemon
        journal = Journal(settings.state_dir / "journal.db")
        events, news = Events(journal), SinkNews(self._cycles)
        sink_host = SinkHost(
            Containers(settings.docker_host, settings.sink_image, settings.cgroup_parent, str(settings.state_dir)),
            FileCache(settings.state_dir / "files"),
            TracerLink(settings.run_dir / "tracer.sock", news.on_notice, news.on_connect),
            settings.run_dir,
        )
        sites = Sites(
            LocalSite(sink_host),
            lambda server: ssh.connect(server, ssh.Identity(settings.ssh_key, settings.known_hosts)),
            lambda: [cycle.log.record for cycle in self._cycles()],
            news.on_notice,
            workers,
        )
        self.admission = admission = Admission(
            lambda: self.config.daemon,
            lambda: procfs.meminfo_bytes("MemAvailable"),
            lambda: self.parker.idlest(),
            lambda name, reason: watched.park(name, reason),
            workers,
        )
        self.host = Host(
            *(settings, journal, events, sites, admission, workers),
            on_change=lambda: self.registry.note_change(),
            on_parked=self._on_parked,
            on_woke=self._on_woke,
            on_failure=lambda *failure: self.metrics.observe_failure(*failure),
            files=FileWatch(),
            vm_settings=lambda uuid: (
                policies.settings(each.vm) if (each := self.registry.known(uuid)) else VmSettings()
            ),
        )
        self.registry: Registry = Registry(hypervisor, self.host)
        policies: Policies = Policies(lambda: self.config, journal, events)
        watched: WatchedVms = WatchedVms(self.registry, policies, events, journal)
        self.parker: AutoParker = AutoParker(watched, lambda: self.config.daemon.sample_interval_seconds, workers)
        reports = Reports(journal, policies, sites, sink_host.shared_bytes, self.parker.reason, self.parker.advice)
        ledger, self._policies = Ledger(settings.state_dir / "history.db"), policies
        self._bookkeeper = Bookkeeper(ledger, self.registry, self.parker.outlook)
        name = self.config.fleet.name if self.config.fleet else socket.gethostname()
        savings = Savings(ledger, self._bookkeeper, policies, self.parker.monitors, admission.room_bytes, name)
        self.operations = Operations(self.registry, policies, reports, admission, events, self.reload, savings)
        self.metrics: Metrics = Metrics(self.operations)
        self.recovery = Recovery(self.host, self.registry, policies, sink_host, news)
        self.fleet = None
        if fleet := self.config.fleet:
            self.fleet = Member(fleet, lambda: self.config, self.registry, policies, reports, admission, events)
        hypervisor.watch(self._on_change)

    def start(self) -> None:
        """All the work that no request prompts."""
        self.parker.start()
        self.workers.start("consoles", self.host.files.deliver)
        self.workers.start("doubts", self._log_doubts)
        self.workers.every("look at parked VMs", 3, lambda: list(map(parked_monitor.look_at, self._cycles())))
        self.workers.every("look at the hypervisor", 30, self.registry.look_again)
        self.workers.start(
            "history's news", self._bookkeeper.follow, self.workers.stopping, self.admission.yield_to_wakes
        )
        self.workers.every("history", LOOK_SECONDS, self._keep_books)
        self.workers.every("expiry of overrides", 10, self._expire_overrides)
        self.workers.every("sweep", 30, self.recovery.sweep)
        self.workers.every("search for strays", 1, self.recovery.mend_strays)
        self.workers.every(
            "return of memory", 30, lambda: None if self.admission.is_waking() else own_memory.give_back()
        )
        if self.fleet:
            self.fleet.start(self.workers)

    def stop(self) -> None:
        """Leave each VM either parked or running, rather than on its way."""
        self.admission.close()
        for cycle in self._cycles():
            if cycle.course.state is State.PARKING:
                cycle.triggers.wake_for("request", "the daemon's stopping")
        self.parker.close()
        self.workers.stop()
        wait_until(lambda: all(map(_is_at_rest, self._cycles())), _SETTLE_SECONDS)
        self._keep_books(flush=True)

    def reload(self) -> list[Finding]:
        """Read the configuration again. A bad one raises, and the old settings stay."""
        fresh, current = load_config(self._config_path), self.config.daemon
        daemon = dataclasses.replace(current, **{name: getattr(fresh.daemon, name) for name in RELOADABLE})
        self.config = dataclasses.replace(fresh, daemon=daemon)
        configure_logging(daemon.log_level, daemon.log_format)
        log.info("the configuration was read again")
        if daemon != fresh.daemon:
            log.warning("the new paths, addresses or image under [daemon] take effect at the next restart")
        if not _same_fleet(self.fleet.settings if self.fleet else None, fresh.fleet):
            log.warning("the changes under [fleet] take effect at the next restart")
        return self._log_doubts()

    def _log_doubts(self) -> list[Finding]:
        names = None
        with contextlib.suppress(SeamlessError):  # libvirtd is away.
            names = self.operations.names()
        for finding in (found := doubts(self.config, names)):
            log.warning("%s; %s", finding.detail, finding.fix)
        return found

    def _cycles(self) -> list[Cycle]:
        return self.registry.cycles()

    def _on_change(self, uuid: str, happening: str) -> None:
        self.registry.note_change(uuid, happening)
        if happening == "start":
            self.recovery.suspects.add(uuid)

    def _keep_books(self, flush: bool = False) -> None:
        try:
            self._bookkeeper.keep_up(flush)
        except SeamlessError as error:
            log.error("%s", error)

    def _expire_overrides(self) -> None:
        with contextlib.suppress(SeamlessError):  # The journal's disk is full.
            for entry in self.registry.last_known():
                self._policies.expire(entry.vm)

    def _on_parked(self, name: str, phases: dict[str, float], freed_bytes: int) -> None:
        self.metrics.observe_park(name, phases, freed_bytes)
        if entry := self.registry.holder(name):
            self._bookkeeper.notice(entry)

    def _on_woke(self, name: str, report: WakeReport, wake: Wake, needed_bytes: int) -> None:
        self.metrics.observe_wake(name, report)
        self.parker.note_wake(name, report, wake)
        if self.fleet and needed_bytes:
            self.fleet.hot_spots.note_wake(name, needed_bytes)
        if entry := self.registry.holder(name):
            self._bookkeeper.notice(entry, report)


def _is_at_rest(cycle: Cycle) -> bool:
    return cycle.course.is_stuck or (cycle.course.state is State.PARKED and not cycle.triggers.first)


def _same_fleet(joined: FleetSettings | None, fresh: FleetSettings | None) -> bool:
    return joined == (dataclasses.replace(fresh, hot_spots=joined.hot_spots) if joined and fresh else fresh)
