"""Real daemons and API sockets, over a hypervisor and an etcd that exist only in memory. A park only pauses."""

import contextlib
import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from seamless.client import Client
from seamless.client.links import LocalLink
from seamless.hypervisor.machine import Hardware, Listed
from seamless.linux.waiting import wait_until
from seamless.network import orphans
from seamless.network.plan import Plan
from seamless.orchestrator.api.server import ApiServer
from seamless.orchestrator.capacity import admission
from seamless.orchestrator.cycle import lifecycle, resume
from seamless.orchestrator.cycle.cycle import Vm
from seamless.orchestrator.cycle.steps.pause import Pause
from seamless.orchestrator.cycle.steps.save import Save
from seamless.orchestrator.cycle.strategies import STRATEGIES, Strategy
from seamless.orchestrator.daemon import Daemon
from seamless.orchestrator.fleet import member, peer, publisher
from seamless.orchestrator.fleet.store import DirectoryDown, Entry
from seamless.orchestrator.sinks.vm_sink import VmSink
from seamless.orchestrator.store.records import ParkRecord
from seamless.orchestrator.vms import registry
from seamless.protocol.errors import SeamlessError, UnknownVm
from seamless.protocol.inventory import Firewall
from seamless.sink.tracer_link import TracerLink
from tests.shelf import Shelved
from tests.unit.fake_service import MIB, PATIENCE_SECONDS
from tests.unit.world import PlainGuest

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


class Machine(Shelved):
    def __init__(self, host, uuid, name):
        self._host, self._uuid, self._name = host, uuid, name

    @property
    def domain(self):
        self._host.libvirt_calls += 1
        if not (domain := self._host.domains.get(self._name)) or domain.uuid != self._uuid:
            raise UnknownVm.named(self._name)
        return domain

    def state(self):
        return self.domain.state

    def memory_bytes(self):
        return self.domain.memory_bytes

    def hardware(self):
        return Hardware(self._uuid, 0, self.memory_bytes(), (), "", False)

    def viewers(self):
        return 0

    def revision(self):
        return 0

    def busy_with(self):
        return ""

    def mark(self, parked):
        self._host.marked[self._name] = parked

    def is_marked(self):
        return self._host.marked.get(self._name)

    def _become(self, state):
        self.domain.state, self.domain.resident_bytes = state, self.memory_bytes() * (state == "running")
        self._host.most_used_bytes = max(self._host.most_used_bytes, self._host.used_bytes() * (state == "running"))
        self._host.on_change(self._uuid)

    def pause(self):
        self._become("paused")

    def resume(self):
        self._become("running")

    def shut_down(self):
        self._check_at_rest()
        self._become("stopped")

    def restore_paused(self):
        if self._host.disk_is_gone:
            raise SeamlessError("its disk is gone")
        self._become("paused")

    def _check_at_rest(self):
        own = self._host.daemon.registry.known(self._uuid).lifecycle
        assert (own.cycle, self.state(), bool(own.kept_awake)) == (None, "running", True)

    def save(self):
        if not self._host.marked.get(self._name):
            self._check_at_rest()
        if self._host.disk_is_full:
            raise SeamlessError("no space left on device")
        self._become("saved")

    def migrate(self, uri, _address, _timeout_seconds):
        self._check_at_rest()
        destination = self._host.world.hosts[uri.removeprefix("test://")]
        self._host.during_migration(self._name, destination)
        destination.domains[self._name] = self._host.domains.pop(self._name)
        for host in (self._host, destination):
            host.on_change(self._uuid)


class Host:
    """It is its daemon's hypervisor too."""

    def __init__(self, world, name, total_bytes, fleet, rest):
        self.world, self.name, self.total_bytes = world, name, total_bytes
        self.domains, self.libvirt_calls, self.most_used_bytes, self.disk_is_full = {}, 0, 0, False
        self.marked, self.disk_is_gone = {}, False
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
        self.daemon = daemon = Daemon(self.config, self)
        daemon.admission._available_bytes = lambda: self.total_bytes - self.used_bytes()
        daemon.recovery.take_over()
        self._api = ApiServer(daemon.operations, self.socket, daemon.workers, fleet=daemon.fleet)
        self._api.start()
        if daemon.fleet:
            daemon.fleet.start(daemon.workers)

    def stop(self):
        self._api.close()
        self.daemon.stop()

    def used_bytes(self):
        return sum(domain.resident_bytes for domain in list(self.domains.values()))

    def define(self, name, state="running", memory_bytes=GIB, uuid=None, **policy):
        resident_bytes = 0 if state == "stopped" else memory_bytes
        self.domains[name] = Domain(uuid or name, state.replace("parked", "running"), memory_bytes, resident_bytes)
        self.on_change(uuid or name)
        self.daemon.operations.policy(name, policy)
        if state == "parked":
            self.daemon.operations.park(name, None, False, lambda _: None)

    def events(self, kind):
        return [event.message for event in self.daemon.operations.events(False, True) if event.kind == kind]

    def stored_policy(self, uuid):
        return self.daemon.host.journal.policy(uuid)

    def list(self):
        self.libvirt_calls += 1
        return [Listed(domain.uuid, name, domain.state) for name, domain in list(self.domains.items())]

    def machine(self, uuid, name):
        return Machine(self, uuid, name)

    def watch(self, on_change):
        self.on_change = lambda uuid: on_change(uuid, "state")


def _check(host, vm, settings):
    host.admission.check_open()
    hardware, plan = vm.machine.hardware(), Plan((), (), (), Firewall())
    return ParkRecord("token", settings.strategy, hardware, plan, awake_bytes=hardware.memory_bytes)


def _awake_bytes(entry):
    domain = entry.vm.machine._host.domains.get(entry.vm.name)
    return domain.resident_bytes if domain else 0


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
                (name, host.name, host.daemon.operations.status(name).state, host.daemon.operations.owners(name))
                for host in hosts
                for name in list(host.domains)
            }
            with contextlib.suppress(DirectoryDown):
                rooms = {host.name: host.room_bytes for host in directory.hosts()}
                shown = {(vm.name, vm.host, vm.state, vm.owners) for vm in directory.vms()}
                return real == shown and rooms == {host.name: host.daemon.admission.room_bytes() for host in hosts}
            return False

        eventually(published)


@contextlib.contextmanager
def fleet_world(monkeypatch, etcd_toml=None, ssh=False):
    """Without `etcd_toml` the directory is in memory, and without `ssh` peers meet on their sockets."""
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder), etcd_toml or 'etcd = "http://127.0.0.1:1"')
        monkeypatch.setattr(lifecycle, "check", _check)
        monkeypatch.setitem(STRATEGIES, "swap", Strategy((Pause,)))
        monkeypatch.setitem(STRATEGIES, "disk", Strategy((Pause, Save), ends_qemu=True))
        monkeypatch.setattr(Vm, "guest", lambda _, hardware, *__: PlainGuest(hardware))
        monkeypatch.setattr(Hardware, "is_alive", lambda _: True)
        monkeypatch.setattr(VmSink, "trouble", lambda _: "")
        monkeypatch.setattr(registry.Entry, "awake_bytes", _awake_bytes)
        monkeypatch.setattr(orphans, "remove_all_but", lambda *_: None)
        monkeypatch.setattr(TracerLink, "start", lambda _: None)
        monkeypatch.setattr(resume, "_PAUSE_SECONDS", 0)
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
