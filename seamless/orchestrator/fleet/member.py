"""This host as a member of a fleet: the parts, put together."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from seamless.config.settings import FleetSettings
from seamless.linux import procfs
from seamless.linux.waiting import wait_until
from seamless.orchestrator.fleet import drain
from seamless.orchestrator.fleet.directory import Directory, HostRecord
from seamless.orchestrator.fleet.hot_spots import HotSpots
from seamless.orchestrator.fleet.local_vms import Census
from seamless.orchestrator.fleet.membership import Standing
from seamless.orchestrator.fleet.mover import Mover
from seamless.orchestrator.fleet.peer import Peer
from seamless.orchestrator.fleet.publisher import Publisher
from seamless.orchestrator.fleet.reception import Reception
from seamless.orchestrator.fleet.store import Store
from seamless.protocol.api import Drained, FleetHost, Progress
from seamless.protocol.errors import Refused, SeamlessError, UnknownVm
from seamless.protocol.peers import MIGRATION_SECONDS, OPERATOR, Requester
from seamless.ssh import Identity

if TYPE_CHECKING:
    from seamless.orchestrator.daemon import Daemon

_ANSWER_SECONDS = 30  # for a destination to say whether it has room


class Member:
    def __init__(self, daemon: "Daemon", settings: FleetSettings) -> None:
        self.name = settings.name
        self._daemon = daemon
        self.settings = settings
        self._standing = Standing(daemon.config.daemon.state_dir / "fleet.json")
        self.directory = Directory(Store(settings), settings.prefix)
        self.census = Census(daemon, self.name)
        self.reception = Reception(daemon, settings, self._standing)
        self._mover = Mover(daemon, self.name, self.directory, lambda host: self.peer(host, OPERATOR, _ANSWER_SECONDS))
        self.hot_spots = HotSpots(daemon, self._mover)
        self._publisher = Publisher(
            self.directory, self._record, self.census.take, lambda kind, text: daemon.host.events.add("", kind, text)
        )

    def start(self, stopping: threading.Event) -> None:
        for name, work in (("directory", self._publisher.run), ("hot spots", self.hot_spots.run)):
            threading.Thread(target=work, args=(stopping,), name=name, daemon=True).start()

    def peer(self, host: FleetHost, requester: Requester, silence_seconds: float) -> Peer:
        settings = self._daemon.config.daemon
        return Peer(host, Identity(settings.ssh_key, settings.known_hosts), requester, silence_seconds)

    def presence(self, name: str) -> str:
        """One of "active", "stopped" and "absent". For a parked VM it asks nobody."""
        if name in self._daemon.cycle_states():
            return "active"
        try:
            return "stopped" if self._daemon.hypervisor.machine(name).state() in ("stopped", "saved") else "active"
        except UnknownVm:
            return "absent"
        except SeamlessError:  # libvirtd is away, and a namesake elsewhere must not be taken for this host's VM.
            return "active"

    def drain(self, undo: bool, progress: Callable[[Progress], None]) -> Drained:
        self._standing.set_draining(not undo)
        if undo:
            return Drained(self.name, draining=False)
        if not wait_until(self.reception.is_idle, MIGRATION_SECONDS, 0.2):
            raise Refused(f"a VM is still migrating to {self.name}, which now takes no more; drain it again later")
        moves = drain.move_all(self._daemon, self._mover, self._standing, progress)
        return Drained(self.name, self._standing.draining, tuple(moves))

    def _record(self) -> HostRecord:
        host = FleetHost(
            self.name,
            self.settings.address,
            procfs.meminfo_bytes("MemTotal"),
            self._daemon.room_bytes(),
            takes_vms=self.settings.migration_uri is not None,
            draining=self._standing.draining,
        )
        return HostRecord(host, self._standing.instance)
