"""One park's record and its events."""

import dataclasses
import logging
import threading
from typing import Any

from seamless.orchestrator.store.events import Events
from seamless.orchestrator.store.journal import Journal
from seamless.orchestrator.store.records import CopyGroup, ParkRecord
from seamless.protocol.errors import SeamlessError

log = logging.getLogger(__name__)


class ParkLog:
    def __init__(self, journal: Journal, events: Events, vm_name: str, record: ParkRecord) -> None:
        self._journal, self._events = journal, events
        self.vm_name, self.record = vm_name, record
        self.losses: list[str] = []
        self._lock = threading.RLock()

    def update(self, **changes: Any) -> None:
        """Journal a change before acting on it."""
        with self._lock:
            self.record = dataclasses.replace(self.record, **changes)
            self._journal.store_park(self.vm_name, self.record)

    def note(self, **changes: Any) -> None:
        """Like `update`, for the way back, which a full disk must not block."""
        try:
            self.update(**changes)
        except SeamlessError as error:
            log.error("%s", error, extra={"vm": self.vm_name})

    def sync(self) -> None:
        self._journal.sync()

    def note_guarded(self, group: CopyGroup, reason: str) -> None:
        with self._lock:
            self.note(
                gateways=tuple(
                    dataclasses.replace(each, mode="guard", reason=reason) if each.pids == group.pids else each
                    for each in self.record.gateways
                )
            )
        self.event("guarded", f"{group.name} has no running stand-in copy: {reason}")

    def note_loss(self, message: str) -> None:
        self.losses.append(message)
        self.event("connections_lost", message)

    def event(self, kind: str, message: str) -> None:
        self._events.add(self.vm_name, kind, message, self.record.hardware.uuid)

    def close(self) -> None:
        self._journal.store_park(self.vm_name, None)
