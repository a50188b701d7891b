"""This host as a member of a fleet: the parts, put together."""

import functools
from collections.abc import Callable

from seamless.config.file import Config
from seamless.config.settings import FleetSettings
from seamless.linux import procfs
from seamless.linux.waiting import wait_until
from seamless.orchestrator.capacity.admission import Admission
from seamless.orchestrator.fleet import drain, publisher
from seamless.orchestrator.fleet.directory import Directory, HostRecord
from seamless.orchestrator.fleet.hot_spots import HotSpots
from seamless.orchestrator.fleet.local_vms import LocalVms
from seamless.orchestrator.fleet.membership import Membership
from seamless.orchestrator.fleet.mover import Mover
from seamless.orchestrator.fleet.peer import Peer
from seamless.orchestrator.fleet.reception import Reception
from seamless.orchestrator.fleet.store import Store
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import Registry
from seamless.orchestrator.vms.reports import Reports
from seamless.protocol.api import Drained, FleetHost, Progress
from seamless.protocol.errors import Refused, SeamlessError, UnknownVm
from seamless.protocol.peers import MIGRATION_SECONDS, OPERATOR, Requester
from seamless.service.workers import Workers
from seamless.ssh import Identity

_ANSWER_SECONDS = 30  # for a destination to say whether it has room


class Member:
    def __init__(
        self,
        settings: FleetSettings,
        config: Callable[[], Config],
        registry: Registry,
        policies: Policies,
        reports: Reports,
        admission: Admission,
        events: Events,
    ) -> None:
        self.name, self.settings = settings.name, settings
        self._registry, self._admission, daemon = registry, admission, config().daemon
        self._identity = Identity(daemon.ssh_key, daemon.known_hosts)
        self._membership = Membership(daemon.state_dir / "fleet.json")
        self.directory = Directory(Store(settings), settings.prefix)
        self.reception = Reception(settings, self._membership, registry, policies, admission, events)
        self._mover = Mover(
            self.name,
            self.directory,
            lambda host: self.peer(host, OPERATOR, _ANSWER_SECONDS),
            registry,
            policies,
            events,
        )
        self.hot_spots = HotSpots(
            registry, self._mover, admission.room_bytes, lambda: bool((fleet := config().fleet) and fleet.hot_spots)
        )
        vms = LocalVms(self.name, registry, policies, reports)
        self._publisher = publisher.Publisher(self.directory, self._record, vms.take, functools.partial(events.add, ""))

    def start(self, workers: Workers) -> None:
        workers.every("update of the fleet's directory", publisher.TICK_SECONDS, self._publisher.tick)
        workers.every("search for hot spots", publisher.TICK_SECONDS, self.hot_spots.look)

    def peer(self, host: FleetHost, requester: Requester, silence_seconds: float) -> Peer:
        return Peer(host, self._identity, requester, silence_seconds)

    def presence(self, name: str) -> str:
        """One of "active", "stopped" and "absent". For a parked VM it asks nobody."""
        try:
            return "stopped" if self._registry.get(name).state == "stopped" else "active"
        except UnknownVm:
            return "absent"
        except SeamlessError:  # libvirtd is away, and a namesake elsewhere must not be taken for this host's VM.
            return "active"

    def drain(self, undo: bool, progress: Callable[[Progress], None]) -> Drained:
        self._membership.set_draining(not undo)
        if undo:
            return Drained(self.name, draining=False)
        if not wait_until(self.reception.is_idle, MIGRATION_SECONDS, 0.2):
            raise Refused(f"a VM is still migrating to {self.name}, which now takes no more; drain it again later")
        moves = drain.move_all(self._registry, self._mover, self._membership, progress)
        return Drained(self.name, self._membership.draining, tuple(moves))

    def _record(self) -> HostRecord:
        host = FleetHost(
            self.name,
            self.settings.address,
            procfs.meminfo_bytes("MemTotal"),
            self._admission.room_bytes(),
            takes_vms=self.settings.migration_uri is not None,
            draining=self._membership.draining,
        )
        return HostRecord(host, self._membership.instance)
