"""What the fleet keeps in etcd. This is a stored format: a new field needs a default, and none may change its meaning.

PREFIX/hosts/HOST      a `HostRecord`
PREFIX/vms/VM/HOST     a `FleetVm`

A host writes only its own keys, all under its lease. So hosts never contend for a VM's name, and a dead one leaves
nothing behind.
"""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote

from seamless.orchestrator.fleet.store import DirectoryDown, Entry, Store
from seamless.protocol.api import FleetHost, FleetVm
from seamless.protocol.codec import from_plain, to_plain
from seamless.protocol.errors import BadMessage, Refused

log = logging.getLogger(__name__)
T = TypeVar("T")
DIRECTORY_VERSION = 1


@dataclass(frozen=True)
class HostRecord:
    host: FleetHost
    instance: str  # tells a restarted daemon from another host with the same name


class Directory:
    """Methods raise `DirectoryDown`."""

    def __init__(self, store: Store, prefix: str) -> None:
        self.store = store
        self._hosts, self._vms = f"{prefix}/hosts", f"{prefix}/vms"

    def host(self, name: str) -> FleetHost | None:
        entry = self.store.get(self._host_key(name))
        return next((record.host for record in _decoded(HostRecord, [entry] if entry else [])), None)

    def hosts(self) -> list[FleetHost]:
        return [record.host for record in _decoded(HostRecord, self.store.under(self._hosts))]

    def find(self, vm: str) -> list[FleetVm]:
        """One for each host that has a VM of this name."""
        return list(_decoded(FleetVm, self.store.under(f"{self._vms}/{quote(vm, safe='')}")))

    def vms(self) -> Iterator[FleetVm]:
        return _decoded(FleetVm, self.store.under(self._vms))

    def join(self, record: HostRecord, vms: Mapping[str, FleetVm], lease_seconds: int) -> int:
        """Replace all that the host has published, with no moment at which it is missing. Returns the new lease."""
        name, key = record.host.name, self._host_key(record.host.name)
        earlier = self.store.get(key)
        taken = Refused(f"another host is in the fleet as {name!r}; give this one its own name under [fleet]")
        if earlier and any(each.instance != record.instance for each in _decoded(HostRecord, [earlier])):
            raise taken
        lease = self.store.grant(lease_seconds)
        if not earlier and not self.store.create(key, _encoded(record), lease):
            raise taken
        self.publish(name, record if earlier else None, vms, lease)
        if earlier and earlier.lease:
            with contextlib.suppress(DirectoryDown):  # It has expired, or soon will.
                self.store.revoke(earlier.lease)
        return lease

    def publish(self, host: str, record: HostRecord | None, vms: Mapping[str, FleetVm | None], lease: int) -> None:
        """Write the host's record, if given, and these VMs. None removes a VM."""
        changes: dict[str, bytes | None] = {self._host_key(host): _encoded(record)} if record else {}
        for name, vm in vms.items():
            changes[f"{self._vms}/{quote(name, safe='')}/{host}"] = _encoded(vm) if vm else None
        self.store.write(changes, lease)

    def _host_key(self, name: str) -> str:
        return f"{self._hosts}/{quote(name, safe='')}"


def _encoded(record: object) -> bytes:
    return json.dumps({"version": DIRECTORY_VERSION, **to_plain(record)}, separators=(",", ":")).encode()


def _decoded(kind: type[T], entries: Iterable[Entry]) -> Iterator[T]:
    """One host of a later release, or one damaged value, must not hide the rest of the fleet."""
    skipped = []
    for entry in entries:
        try:
            plain = json.loads(entry.value)
            if not isinstance(plain, dict) or plain.get("version") != DIRECTORY_VERSION:
                raise BadMessage(f"it is not of version {DIRECTORY_VERSION}")
            yield from_plain(kind, plain)
        except (ValueError, RecursionError, BadMessage) as error:
            skipped.append(f"{entry.key!r}: {error}")
    if skipped:
        log.warning("skipped %d of the directory's values, such as %s", len(skipped), skipped[0])
