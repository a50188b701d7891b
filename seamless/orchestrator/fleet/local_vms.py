"""This host's VMs as the directory should show them. libvirt is asked only about those that may have changed."""

import queue
import time
from typing import TYPE_CHECKING

from seamless.protocol.api import FleetVm
from seamless.protocol.errors import SeamlessError, UnknownVm

if TYPE_CHECKING:
    from seamless.orchestrator.daemon import Daemon

_RECOUNT_SECONDS = 60  # for the sizes, and for events that a restart of libvirtd swallowed
_RETRY_SECONDS = 5


class Census:
    def __init__(self, daemon: "Daemon", host: str) -> None:
        self._daemon = daemon
        self._host = host
        self._changed: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._vms: dict[str, FleetVm] = {}
        self._cycles: dict[str, str] = {}
        self._config = daemon.config
        self._recount_at = 0.0

    def note_change(self, name: str) -> None:
        """Any thread may call this. It never waits."""
        self._changed.put(name)

    def take(self) -> dict[str, FleetVm]:
        cycles = self._daemon.cycle_states()
        stale = {name for name, _state in cycles.items() ^ self._cycles.items()}
        self._cycles = cycles
        while not self._changed.empty():
            stale.add(self._changed.get())
        if time.monotonic() >= self._recount_at or self._config is not self._daemon.config:
            self._recount_at, self._config = time.monotonic() + _RECOUNT_SECONDS, self._daemon.config
            try:
                stale.update(self._vms, self._daemon.names())
            except SeamlessError:
                self._retry_soon()
        for name in stale:
            self._look_at(name)
        return dict(self._vms)

    def _look_at(self, name: str) -> None:
        try:
            now = self._daemon.status(name)
        except UnknownVm:
            self._vms.pop(name, None)
        except SeamlessError:
            self._retry_soon()
        else:
            sizes = (now.memory_bytes, now.resident_bytes, now.saved_bytes)
            self._vms[name] = FleetVm(name, self._host, now.state, *sizes, self._daemon.owners(name))

    def _retry_soon(self) -> None:
        """libvirtd is away, and the VMs have not changed for that."""
        self._recount_at = min(self._recount_at, time.monotonic() + _RETRY_SECONDS)
