"""Keep the directory up to date with this host, from a thread that nothing else waits for."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from seamless.config.settings import MIB
from seamless.orchestrator.fleet.directory import Directory, HostRecord
from seamless.protocol.api import FleetVm
from seamless.protocol.errors import SeamlessError

LEASE_SECONDS = 15
TICK_SECONDS = 1.0


class Publisher:
    def __init__(
        self,
        directory: Directory,
        host: Callable[[], HostRecord],
        vms: Callable[[], Mapping[str, FleetVm]],
        event: Callable[[str, str], None],
        lease_seconds: int = LEASE_SECONDS,
    ) -> None:
        self._directory = directory
        self._host = host
        self._vms = vms
        self._event = event
        self._lease_seconds = lease_seconds
        self._lease: int | None = None
        self._renew_at = 0.0
        self._written_host: HostRecord | None = None
        self._written_vms: dict[str, FleetVm] = {}
        self._failure: type[SeamlessError] | None = None

    def tick(self) -> None:
        """The lease is left to expire, so that a restart of the daemon does not take its VMs off the directory."""
        host, vms = self._host(), self._vms()
        try:
            self._publish(host, vms)
        except SeamlessError as error:
            # A write that got no answer may have happened, or may yet. A new lease settles both.
            self._lease = None
            if self._failure is not type(error):
                self._event("directory_lost", f"{error}. This host still parks and wakes its own VMs")
            self._failure = type(error)
        else:
            if self._failure:
                self._event("directory_back", "the fleet's directory has caught up with this host")
            self._failure = None

    def _publish(self, host: HostRecord, vms: Mapping[str, FleetVm]) -> None:
        renewing = time.monotonic() >= self._renew_at
        if renewing:
            self._renew_at = time.monotonic() + self._lease_seconds / 3
        if self._lease is None or (renewing and not self._directory.store.renew(self._lease)):
            self._lease = self._directory.join(host, vms, self._lease_seconds)
            self._written_host, self._written_vms = host, dict(vms)
            return
        changed = {name: vm for name, vm in vms.items() if _vm_differs(vm, self._written_vms.get(name))}
        gone = dict.fromkeys(self._written_vms.keys() - vms.keys())
        news = host if _host_differs(host, self._written_host, renewing or bool(changed or gone)) else None
        self._directory.publish(host.host.name, news, {**changed, **gone}, self._lease)
        self._written_host = news or self._written_host
        self._written_vms = {name: changed.get(name) or self._written_vms[name] for name in vms}


def _vm_differs(now: FleetVm, written: FleetVm | None) -> bool:
    """Sizes drift all the time, and a fleet that wrote each drift would keep etcd busy with nothing."""
    if written is None or written != replace(
        now, resident_bytes=written.resident_bytes, saved_bytes=written.saved_bytes, freed_bytes=written.freed_bytes
    ):
        return True
    return abs(now.resident_bytes - written.resident_bytes) > max(16 * MIB, now.memory_bytes // 10)


def _host_differs(now: HostRecord, written: HostRecord | None, room_counts: bool) -> bool:
    if written is None or written.host != replace(now.host, room_bytes=written.host.room_bytes):
        return True
    drift_bytes = abs(now.host.room_bytes - written.host.room_bytes)
    return room_counts and drift_bytes > max(64 * MIB, now.host.memory_bytes // 100)
