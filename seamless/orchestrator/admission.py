"""Share the host between parks and wakes: room is made before a wake, and parks never slow one."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from seamless.orchestrator.settings import DaemonSettings
from seamless.protocol.errors import SeamlessError

log = logging.getLogger(__name__)
# After this a wake goes ahead and the kernel swaps, which is better than a client that times out.
_MOST_WAIT_FOR_ROOM_SECONDS = 20
_MOST_YIELD_SECONDS = 2


class Admission:
    def __init__(
        self,
        settings: Callable[[], DaemonSettings],
        available_bytes: Callable[[], int],
        idlest: Callable[[], list[str]],
        park: Callable[[str, str], None],
    ) -> None:
        self._settings = settings
        self._available_bytes = available_bytes
        self._idlest = idlest
        self._park = park
        self._changed = threading.Condition()
        self._parks = self._wakes = self._promised_bytes = 0

    @contextlib.contextmanager
    def parking(self, proceed: Callable[[], None]) -> Iterator[None]:
        """`proceed` raises if the park is no longer wanted."""
        with self._changed:
            while self._parks >= self._settings().max_concurrent_parks:
                proceed()
                self._changed.wait(0.1)
            self._parks += 1
        try:
            yield
        finally:
            with self._changed:
                self._parks -= 1
                self._changed.notify_all()

    def yield_to_wakes(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._wakes, _MOST_YIELD_SECONDS)

    def shortfall_bytes(self, needed_bytes: int) -> int:
        room = self._available_bytes() - self._settings().memory_reserve_bytes - self._promised_bytes
        return max(0, needed_bytes - room)

    @contextlib.contextmanager
    def waking(self, vm: str, needed_bytes: int) -> Iterator[None]:
        if needed_bytes and self.shortfall_bytes(needed_bytes):
            maker = threading.Thread(target=self._make_room, args=(vm, needed_bytes), daemon=True)
            maker.start()
            maker.join(_MOST_WAIT_FOR_ROOM_SECONDS)
        with self._changed:
            self._wakes += 1
            self._promised_bytes += needed_bytes
        try:
            yield
        finally:
            with self._changed:
                self._wakes -= 1
                self._promised_bytes -= needed_bytes
                self._changed.notify_all()

    def _make_room(self, vm: str, needed_bytes: int) -> None:
        deadline = time.monotonic() + _MOST_WAIT_FOR_ROOM_SECONDS
        for idle in self._idlest():
            if not self.shortfall_bytes(needed_bytes) or time.monotonic() > deadline:
                break
            with contextlib.suppress(SeamlessError):  # Its own event says why.
                self._park(idle, "it was idle, and another VM needed the memory to wake")
        if shortfall := self.shortfall_bytes(needed_bytes):
            log.warning("waking with %d MiB too little memory available", shortfall >> 20, extra={"vm": vm})
