"""Real daemons and API sockets, over a hypervisor, parks and an etcd that exist only in memory."""

import contextlib
import itertools
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from seamless.client import Client
from seamless.client.links import LocalLink
from seamless.linux.waiting import wait_until
from seamless.orchestrator.api.server import ApiServer
from seamless.orchestrator.capacity import admission
from seamless.orchestrator.cycle.lifecycle import Lifecycle
from seamless.orchestrator.daemon import Daemon
from seamless.orchestrator.fleet import member, peer, publisher
from seamless.orchestrator.fleet.store import DirectoryDown, Entry
from seamless.orchestrator.vms import reports
from seamless.protocol.api import Progress, WakeReport
from seamless.protocol.errors import Refused, SeamlessError, UnknownVm
from tests.unit.fake_service import MIB, PATIENCE_SECONDS

GIB = 1024 * MIB


def eventually(condition):
    assert wait_until(condition, PATIENCE_SECONDS)


class MemoryStore:
    def __init__(self):
        self.entries, self.leases, self.written = {}, set(), []
        self.down = False
        self._numbers = itertools.count(1)

    def _answer(self):
        if self.down:
            raise DirectoryDown("the fleet's directory does not answer")

    def get(self, key):
        self._answer()
        return self.entries.get(key)

    def under(self, folder):
        self._answer()
        return [entry for key, entry in sorted(self.entries.copy().items()) if key.startswith(f"{folder}/")]

    def create(self, key, value, lease):
        if absent := self.get(key) is None:
            self.write({key: value}, lease)
        return absent

    def write(self, changes, lease):
        for key, value in changes.items():
            self._answer()
            self.written.append(key)
            if value is None:
                self.entries.pop(key, None)
            else:
                self.entries[key] = Entry(key, value, lease)

    def grant(self, _seconds):
        self._answer()
        self.leases.add(lease := next(self._numbers))
        return lease

    def renew(self, lease):
        self._answer()
        return lease in self.leases

    def revoke(self, lease):
        self.leases.discard(lease)
        for entry in list(self.entries.values()):
            if entry.lease == lease:
                del self.entries[entry.key]

    def close(self):
        """It has no connection."""


@dataclass
class Domain:
    uuid: str
    state: str
    memory_bytes: int
    resident_bytes: int


class Machine:
    def __init__(self, host, name):
        self._host, self._name = host, name

    @property
    def domain(self):
        self._host.libvirt_calls += 1
        if self._name not in self._host.domains:
            raise UnknownVm.named(self._name)
        return self._host.domains[self._name]

    def state(self):
        return self.domain.state

    def uuid(self):
        return self.domain.uuid

    def memory_bytes(self):
        return self.domain.memory_bytes

    def busy_with(self):
        return ""

    def _check_at_rest(self):
        lifecycle = self._host.daemon.lifecycle(self._name)
        assert (lifecycle.cycle, self.state(), bool(lifecycle.kept_awake)) == (None, "running", True)

    def save(self):
        self._check_at_rest()
        if self._host.disk_is_full:
            raise SeamlessError("no space left on device")
        self.domain.state, self.domain.resident_bytes = "saved", 0

    def migrate(self, uri, _address, _timeout_seconds):
        self._check_at_rest()
        destination = self._host.world.hosts[uri.removeprefix("test://")]
        self._host.during_migration(self._name, destination)
        destination.domains[self._name] = self._host.domains.pop(self._name)
        for host in (self._host, destination):
            host.on_change(self._name)


class Host:
    """It is its daemon's hypervisor too."""

    def __init__(self, world, name, total_bytes, fleet, rest):
        self.world, self.name, self.total_bytes = world, name, total_bytes
        self.domains, self.libvirt_calls, self.most_used_bytes, self.disk_is_full = {}, 0, 0, False
        self.during_migration = lambda _name, _destination: None
        self.folder = world.folder / name
        self.folder.mkdir()
        self.socket, self.config = self.folder / "api.sock", self.folder / "seamless.toml"
        self.config.write_text(
            f'[daemon]\nstate_dir = "{self.folder}"\nrun_dir = "{self.folder}"\nmemory_reserve = "0 B"\n'
            f'docker_host = "unix://{self.folder}/docker.sock"\n'
            f'ssh_key = "{world.folder}/id"\nknown_hosts = "{world.folder}/known_hosts"\n{rest}\n'
            + ("" if fleet is None else f'[fleet]\nname = "{name}"\n{world.etcd_toml}\n{fleet}\n')
        )
        self.client = Client(socket=self.socket)
        self.start()

    def start(self):
        self.daemon, self._stopping = Daemon(self.config, self), threading.Event()
        self.daemon.host.admission._available_bytes = lambda: self.total_bytes - self.used_bytes()
        self._api = ApiServer(self.daemon, self.socket, fleet=self.daemon.fleet)
        self._api.start()
        if self.daemon.fleet:
            self.daemon.fleet.start(self._stopping)

    def stop(self):
        self._stopping.set()
        self._api.close()

    def used_bytes(self):
        return sum(domain.resident_bytes for domain in list(self.domains.values()))

    def define(self, name, state="running", memory_bytes=GIB, uuid=None, **policy):
        resident_bytes = 0 if state == "stopped" else memory_bytes
        self.domains[name] = Domain(uuid or name, state.replace("parked", "running"), memory_bytes, resident_bytes)
        self.daemon.policy(name, policy)
        if state == "parked":
            self.daemon.park(name, None, False, lambda _: None)
        self.on_change(name)

    def events(self, kind):
        return [event.message for event in self.daemon.events(False) if event.kind == kind]

    def names(self):
        self.libvirt_calls += 1
        return sorted(self.domains)

    def machine(self, name):
        return Machine(self, name)

    def watch(self, on_change):
        self.on_change = lambda name: on_change(name, "state")


def _park(lifecycle, _settings, reason, progress):
    """Like a real cycle, this one ends a little after the VM serves."""
    name, domain, host = lifecycle.vm.name, lifecycle.vm.machine.domain, lifecycle.vm.machine._host
    if lifecycle.kept_awake:
        raise Refused(f"it is kept awake for {lifecycle.kept_awake[0]}")

    def end():
        lifecycle.cycle = None
        cycle.ended.set()

    def wake_for(_kind, cause):
        if cycle.state == "parked":
            cycle.state, domain.state, domain.resident_bytes = "running", "running", domain.memory_bytes
            host.most_used_bytes = max(host.most_used_bytes, host.used_bytes())
            cycle.serving.set()
            host.daemon.host.on_woke(name, WakeReport(cause, 0.1), 1.0)
            threading.Timer(0.02, end).start()

    sizes = {"awake_bytes": domain.memory_bytes, "swapped_bytes": 0, "hardware": domain}
    record = SimpleNamespace(gateways=(), strategy="swap", parked_at=1.0, alarm_at=None, sink_server="", **sizes)
    parking = SimpleNamespace(
        vm=lifecycle.vm, record=record, wake_for=wake_for, attention=threading.Event(), resident_bytes=lambda: (0, 0)
    )
    events = {"serving": threading.Event(), "ended": threading.Event()}
    progress(Progress(name, "pause", "Pausing it"))
    domain.state, domain.resident_bytes = "paused", 0
    lifecycle.cycle = cycle = SimpleNamespace(state="parked", reason=reason, parking=parking, **events)


def _awake_bytes(machine):
    with contextlib.suppress(UnknownVm):
        return machine.domain.resident_bytes
    return 0


class World:
    def __init__(self, folder, etcd_toml):
        self.folder, self.etcd_toml = folder, etcd_toml
        self.hosts, self.store = {}, MemoryStore()

    def host(self, name, total_bytes=8 * GIB, fleet="", rest="", takes_vms=True):
        if fleet is not None and takes_vms:
            fleet += f'\nmigration_uri = "test://{name}"'
        self.hosts[name] = Host(self, name, total_bytes, fleet, rest)
        return self.hosts[name]

    def settle(self):
        """Wait until the directory shows every host and VM as it is."""

        def published():
            hosts = self.hosts.values()
            directory = next(iter(hosts)).daemon.fleet.directory
            real = {
                (name, host.name, host.daemon.status(name).state, host.daemon.owners(name))
                for host in hosts
                for name in list(host.domains)
            }
            with contextlib.suppress(DirectoryDown):
                rooms = {host.name: host.room_bytes for host in directory.hosts()}
                shown = {(vm.name, vm.host, vm.state, vm.owners) for vm in directory.vms()}
                return real == shown and rooms == {host.name: host.daemon.room_bytes() for host in hosts}
            return False

        eventually(published)


@contextlib.contextmanager
def fleet_world(monkeypatch, etcd_toml=None, ssh=False):
    """Without `etcd_toml` the directory is in memory, and without `ssh` peers meet on their sockets."""
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder), etcd_toml or 'etcd = "http://127.0.0.1:1"')
        monkeypatch.setattr(Lifecycle, "park", _park)
        monkeypatch.setattr(reports, "awake_bytes", _awake_bytes)
        monkeypatch.setattr(publisher, "TICK_SECONDS", 0.01)
        monkeypatch.setattr(admission, "FAULTING_IN_SECONDS", 0.01)
        monkeypatch.setattr(member.procfs, "meminfo_bytes", lambda _name: 8 * GIB)
        if not etcd_toml:
            monkeypatch.setattr(member, "Store", lambda _settings: world.store)
        if not ssh:
            monkeypatch.setattr(peer, "SshLink", lambda address, *_: LocalLink(world.folder / address / "api.sock"))
        try:
            yield world
        finally:
            for host in world.hosts.values():
                host.stop()
