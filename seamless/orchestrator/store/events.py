"""What happened to the VMs: logged, journalled, and passed to whoever follows."""

import logging
import threading
import time
from collections.abc import Generator

from seamless.orchestrator.store.journal import Journal
from seamless.orchestrator.store.records import StoredEvent
from seamless.protocol.errors import SeamlessError

log = logging.getLogger(__name__)
_AT_ONCE = 25  # Hundreds may be reading, and Python keeps much of the memory that it once needed.


class Events:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._added = threading.Condition()

    def add(self, vm: str, kind: str, message: str, uuid: str = "") -> None:
        """Never raises: a full disk must not stop a wake."""
        log.info("%s: %s", kind, message, extra={"vm": vm})
        with self._added:
            try:
                self._journal.add_event(StoredEvent(time.time(), vm, kind, message, uuid))
            except SeamlessError as error:
                log.error("%s", error)
            self._added.notify_all()

    def read(self, follow: bool) -> Generator[StoredEvent | None, None, None]:
        last_id = 0
        while True:
            with self._added:
                found = self._journal.events_after(last_id, _AT_ONCE)
                quiet = follow and not found and not self._added.wait(1)
            for last_id, event in found:  # noqa: B007
                yield event
            if quiet:
                yield None
            if not (follow or found):
                return
