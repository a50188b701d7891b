"""VMs under libvirt."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree.ElementTree import fromstring

import libvirt
import libvirt_qemu

from seamless.hypervisor import places
from seamless.hypervisor.domain_xml import METADATA_URI, has_lock_manager, is_marked, read_hardware
from seamless.hypervisor.machine import Hardware, KnownLease, Listed
from seamless.hypervisor.qemu_agent import LibvirtQemuAgent
from seamless.hypervisor.shelf import LibvirtShelf
from seamless.hypervisor.swap_qemu import LibvirtQemuSwap
from seamless.hypervisor.viewers import count_viewers
from seamless.linux import procfs
from seamless.protocol.errors import SeamlessError, UnknownVm

log = logging.getLogger(__name__)
_ACTIVE = {
    libvirt.VIR_DOMAIN_RUNNING: "running",
    libvirt.VIR_DOMAIN_BLOCKED: "running",
    libvirt.VIR_DOMAIN_PAUSED: "paused",
    libvirt.VIR_DOMAIN_PMSUSPENDED: "paused",
}
_VIEWER_EVENTS = {"CONNECTED": "viewer came", "INITIALIZED": "viewer", "DISCONNECTED": "viewer left"}
_QEMU_EVENTS = {"POWERDOWN": "power button", "RESET": "reset", "MIGRATION": "migration"} | {
    f"{server}_{event}": happening for server in ("VNC", "SPICE") for event, happening in _VIEWER_EVENTS.items()
}
_EVENTS = (
    libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE,
    libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_ADDED,
    libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED,
)
_MIGRATION = (
    libvirt.VIR_MIGRATE_LIVE
    | libvirt.VIR_MIGRATE_PEER2PEER
    | libvirt.VIR_MIGRATE_PERSIST_DEST
    | libvirt.VIR_MIGRATE_UNDEFINE_SOURCE
    | libvirt.VIR_MIGRATE_AUTO_CONVERGE
    | libvirt.VIR_MIGRATE_ABORT_ON_ERROR
)


class Libvirt:
    """Connects when first used, and again after libvirtd restarts."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._lock = threading.Lock()
        self._connection: libvirt.virConnect | None = None
        self._on_change: Callable[[str, str], None] = lambda *_: None
        libvirt.registerErrorHandler(lambda *_: None, None)  # It would also print each error that it raises.
        libvirt.virEventRegisterDefaultImpl()
        threading.Thread(target=self._deliver_events, name="libvirt", daemon=True).start()

    @staticmethod
    def _deliver_events() -> None:
        while True:
            if libvirt.virEventRunDefaultImpl() < 0:
                time.sleep(1)

    @contextlib.contextmanager
    def connection(self, doing: str) -> Iterator[libvirt.virConnect]:
        try:
            with self._lock:
                if self._connection is None or not self._connection.isAlive():
                    self._connection = libvirt.open(self.uri)
                    self._connection.registerCloseCallback(lambda *_: self._on_change("", "state"), None)
                    for kind in _EVENTS:
                        self._connection.domainEventRegisterAny(None, kind, self._on_event, None)
                    # Listening does not taint a domain, as a monitor command would.
                    for event in _QEMU_EVENTS if self._connection.getType() == "QEMU" else ():
                        libvirt_qemu.qemuMonitorEventRegister(self._connection, None, event, self._on_qemu_event, None)
                    self._on_change("", "state")
                connection = self._connection
            yield connection
        except libvirt.libvirtError as error:
            raise SeamlessError(f"libvirt ({self.uri}) could not {doing}: {error}") from error

    def _on_event(self, _connection: object, domain: libvirt.virDomain, event: int | str, *_: object) -> None:
        """`event` is a change of state, or the alias of a device."""
        self._on_change(domain.UUIDString(), "start" if event == libvirt.VIR_DOMAIN_EVENT_STARTED else "state")

    def _on_qemu_event(self, _connection: object, domain: libvirt.virDomain, event: str, *_: object) -> None:
        self._on_change(domain.UUIDString(), _QEMU_EVENTS[event])

    def watch(self, on_change: Callable[[str, str], None]) -> None:
        self._on_change = on_change

    def list(self) -> list[Listed]:
        with self.connection("list the VMs") as connection:
            # No other group of statistics can be had without rousing each VM's QEMU.
            states = connection.getAllDomainStats(libvirt.VIR_DOMAIN_STATS_STATE)
            saved = connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_MANAGEDSAVE)
        inactive = {domain.UUIDString(): "saved" for domain in saved}
        return [
            Listed(
                uuid := each.UUIDString(), each.name(), _ACTIVE.get(stats["state.state"], inactive.get(uuid, "stopped"))
            )
            for each, stats in states
        ]

    def machine(self, uuid: str, name: str) -> "Domain":
        return Domain(self, uuid, name)


class Domain:
    def __init__(self, hypervisor: Libvirt, uuid: str, name: str) -> None:
        self._hypervisor = hypervisor
        self._uuid, self._name = uuid, name
        self._agents_turn = threading.Lock()
        self._handle: tuple[libvirt.virConnect, libvirt.virDomain] | None = None

    @contextlib.contextmanager
    def _domain(self, doing: str) -> Iterator[libvirt.virDomain]:
        with self._hypervisor.connection(f"{doing} {self._name}") as connection:
            try:
                if not self._handle or self._handle[0] is not connection:
                    self._handle = (connection, connection.lookupByUUIDString(self._uuid))
                yield self._handle[1]
            except libvirt.libvirtError as error:
                if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                    raise
                self._handle = None
                raise UnknownVm.named(self._name) from None

    def state(self) -> str:
        with self._domain("get the state of") as domain:
            return _ACTIVE.get(domain.state()[0]) or ("saved" if domain.hasManagedSaveImage() else "stopped")

    def memory_bytes(self) -> int:
        with self._domain("get the size of") as domain:
            return int(domain.maxMemory()) * 1024

    def hardware(self) -> Hardware:
        with self._domain("describe") as domain:
            holds_leases = has_lock_manager(places.qemu_conf())
            return read_hardware(domain.XMLDesc(), self._pid(), bool(domain.isPersistent()), holds_leases)

    def _pid(self) -> int:
        with contextlib.suppress(OSError, ValueError):
            pid = int((places.RUNNING / f"{self._name}.pid").read_text())
            if self._uuid in procfs.text(f"/proc/{pid}/cmdline"):
                return pid
        raise SeamlessError(f"{places.RUNNING} does not name the QEMU of {self._name}; run the daemon on the VM's host")

    def revision(self) -> int:
        """libvirt has no event for a change to a device, such as that of a link's state."""
        try:
            return os.stat(f"{places.RUNNING}/{self._name}.xml").st_mtime_ns
        except OSError:
            return 0

    def busy_with(self) -> str:
        with self._domain("get the jobs of") as domain:
            if domain.jobInfo()[0] != libvirt.VIR_DOMAIN_JOB_NONE:
                return "a libvirt job, such as a migration, snapshot or backup"
            return "a block job" if "<mirror " in domain.XMLDesc() else ""

    def disk_bytes(self) -> int:
        with self._domain("get the disks' statistics of") as domain:
            _, read_bytes, _, written_bytes, _ = domain.blockStats("")
            return int(read_bytes + written_bytes)

    def leases(self) -> list[KnownLease]:
        with contextlib.suppress(SeamlessError, ValueError), self._domain("get the leases of") as domain:
            macs = {each.get("address") for each in fromstring(domain.XMLDesc()).iterfind("devices/interface/mac")}
            networks = domain.connect().listAllNetworks(libvirt.VIR_CONNECT_LIST_NETWORKS_ACTIVE)
            return [
                KnownLease(
                    each["mac"],
                    each["ipaddr"],
                    bytes.fromhex((each["clientid"] or "").replace(":", "")),
                    each["hostname"] or "",
                    int(each["iaid"] or 0),
                )
                for network in networks
                for each in network.DHCPLeases()
                if each["mac"] in macs
            ]
        return []

    def viewers(self) -> int:
        with contextlib.suppress(OSError), self._domain("describe") as domain:  # The VM has ended.
            return count_viewers(domain.XMLDesc(), self._pid())
        return 0

    def qemu_agent(self) -> LibvirtQemuAgent:
        return LibvirtQemuAgent(self._hypervisor.uri, self._uuid, self._agents_turn)

    def pause(self) -> None:
        with self._domain("pause") as domain:
            domain.suspend()

    def resume(self) -> None:
        with self._domain("resume") as domain:
            try:
                domain.resume()
            except libvirt.libvirtError:
                if _ACTIVE.get(domain.state()[0]) != "running":
                    raise

    def shut_down(self) -> None:
        with self._domain("shut down") as domain:
            domain.shutdown()

    def save(self) -> None:
        with self._domain("save") as domain:
            domain.managedSave(libvirt.VIR_DOMAIN_SAVE_RUNNING)

    def restore_paused(self) -> None:
        with self._domain("restore") as domain:
            domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)

    def shelf(self, folder: Path) -> LibvirtShelf:
        return LibvirtShelf(self._domain, self._name, folder / self._uuid)

    def qemu_swap(self, folder: Path) -> LibvirtQemuSwap:
        return LibvirtQemuSwap(self._domain, self._name, folder / f"{self._uuid}.upgrade")

    def autostarts(self) -> bool:
        with self._domain("describe") as domain:
            return bool(domain.autostart())

    def set_autostart(self, wanted: bool) -> None:
        with self._domain("change the autostart of") as domain:
            domain.setAutostart(wanted)

    def migrate(self, uri: str, address: str | None, timeout_seconds: float) -> None:
        parameters = {libvirt.VIR_MIGRATE_PARAM_URI: f"tcp://{address}"} if address else {}
        late = threading.Event()

        def call_off() -> None:
            late.set()
            with contextlib.suppress(SeamlessError), self._domain("stop the migration of") as domain:
                domain.abortJob()

        timer = threading.Timer(timeout_seconds, call_off)
        timer.daemon = True
        timer.start()
        try:
            with self._domain("migrate") as domain:
                domain.migrateToURI3(uri, parameters, _MIGRATION | (0 if address else libvirt.VIR_MIGRATE_TUNNELLED))
        except SeamlessError as error:
            if late.is_set():
                raise SeamlessError(f"the migration of {self._name} did not end in {timeout_seconds:g} s") from error
            raise
        finally:
            timer.cancel()

    def call_off_migration(self) -> bool:
        with self._domain("stop the migration of") as domain:
            if leaving := domain.jobStats().get("operation") == libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT:
                domain.abortJob()
            return bool(leaving)

    def is_marked(self) -> bool:
        with self._domain("describe") as domain:
            saved = not domain.isActive() and domain.hasManagedSaveImage()
            return is_marked(domain.managedSaveGetXMLDesc() if saved else domain.XMLDesc())

    def balloon_bytes(self) -> int:
        with self._domain("read the balloon of") as domain:
            return int(domain.memoryStats().get("actual", 0)) * 1024

    def set_balloon(self, left_bytes: int) -> None:
        with self._domain("balloon") as domain:
            domain.setMemoryFlags(left_bytes // 1024, libvirt.VIR_DOMAIN_AFFECT_LIVE)

    def mark(self, parked: bool) -> None:
        with self._domain("mark") as domain:
            marker = ("<parked/>", "seamless") if parked else (None, None)
            live = libvirt.VIR_DOMAIN_AFFECT_LIVE
            domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, *marker, METADATA_URI, live)
