"""Share the host between parks and wakes: room is made before a wake, and no other work slows one."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from seamless.config.settings import MIB, DaemonSettings
from seamless.linux import systemd
from seamless.linux.waiting import wait_until
from seamless.orchestrator.capacity.turns import Turns
from seamless.protocol.errors import Refused, SeamlessError
from seamless.service.workers import Workers

log = logging.getLogger(__name__)
# After this a wake goes ahead and the kernel swaps, which is better than a client that times out.
_MOST_WAIT_FOR_ROOM_SECONDS = 20
_MOST_YIELD_SECONDS = 2
_HANDSHAKE_SECONDS = 0.05  # Between a brief run's resume and its wake, a client waits too.
FAULTING_IN_SECONDS = 3  # A woken VM's pages come back as it touches them, so its claim outlasts the wake.


@dataclass
class Promise:
    size_bytes: int
    until: float = math.inf


class Admission:
    def __init__(
        self,
        settings: Callable[[], DaemonSettings],
        available_bytes: Callable[[], int],
        idlest: Callable[[], list[str]],
        park: Callable[[str, str], None],
        workers: Workers,
    ) -> None:
        self._settings = settings
        self._available_bytes = available_bytes
        self._idlest = idlest
        self._park = park
        self._workers = workers
        self._closed = self._prepares_reboot = False
        self.is_going_down = False  # A VM that is on disk stays there, whoever calls.
        self._changed = threading.Condition()
        self._parks = self._wakes = 0
        self._calm_at = 0.0
        self._promises: list[Promise] = []
        self.turns = Turns(os.cpu_count() or 1)

    def close(self) -> None:
        self._closed = True

    @property
    def is_closing(self) -> bool:
        return self._closed or self.is_going_down

    @contextlib.contextmanager
    def preparing_reboot(self) -> Iterator[None]:
        """Parks may begin meanwhile, although the host is shutting down."""
        self._prepares_reboot, self.is_going_down = True, systemd.is_shutting_down()
        try:
            yield
        finally:
            self._prepares_reboot = False

    def check_open(self) -> None:
        """Nothing would wake a VM that was parked from now on before the host goes down."""
        if self._closed or (not self._prepares_reboot and systemd.is_shutting_down()):
            raise Refused(f"the {'daemon is stopping' if self._closed else 'host is shutting down'}")

    @contextlib.contextmanager
    def parking(self, proceed: Callable[[], None]) -> Iterator[None]:
        """`proceed` raises if the park is no longer wanted."""
        while True:
            with self._changed:
                if self._parks < self._settings().max_concurrent_parks:
                    self._parks += 1
                    break
                self._changed.wait(0.1)
            proceed()  # It may wait for wakes, which need the lock to begin and to end.
        try:
            self.check_open()
            yield
        finally:
            with self._changed:
                self._parks -= 1
                self._changed.notify_all()

    @property
    def wakes(self) -> int:
        return self._wakes

    def is_waking(self) -> bool:
        return bool(self._wakes)

    def yield_to_wakes(self, interrupted: Callable[[], bool] = bool) -> None:
        def is_calm() -> bool:
            return not self._wakes and time.monotonic() >= self._calm_at

        wait_until(lambda: is_calm() or interrupted(), _MOST_YIELD_SECONDS, 0.01)

    def room_bytes(self) -> int:
        """What is left after the reserve, arriving VMs, and the wakes under way or only just ended. May be negative."""
        with self._changed:
            promised_bytes = sum(each.size_bytes for each in self._standing())
        return self._available_bytes() - promised_bytes - self._settings().memory_reserve_bytes

    def _standing(self) -> list[Promise]:
        return [each for each in self._promises if each.until > time.monotonic()]

    def shortfall_bytes(self) -> int:
        return max(0, -self.room_bytes())

    @contextlib.contextmanager
    def reserving(self, needed_bytes: int) -> Iterator[Promise]:
        """Keep room for a VM from another host, or raise `Refused`. The caller shrinks the promise as the VM comes."""
        promise = Promise(needed_bytes)
        with self._changed:
            if (room_bytes := self.room_bytes()) < needed_bytes:
                raise Refused(
                    f"it has {max(0, room_bytes) // MIB} MiB of room, and the VM needs {needed_bytes // MIB} MiB"
                )
            self._promises = [*self._standing(), promise]
        try:
            yield promise
        finally:
            promise.until = 0

    @contextlib.contextmanager
    def waking(self, vm: str, needed_bytes: int) -> Iterator[None]:
        promise = Promise(needed_bytes)
        with self._changed:
            self._promises = [*self._standing(), promise]
        try:
            if needed_bytes and self.shortfall_bytes():
                self._workers.start("room", self._make_room, vm).join(_MOST_WAIT_FOR_ROOM_SECONDS)
        except (OSError, SeamlessError) as error:  # Nothing may stand in the way of the wake itself.
            log.error("cannot make room: %s", error, extra={"vm": vm})
        try:
            with self.hurrying():
                yield
        except BaseException:
            promise.until = 0  # The next try makes a promise of its own.
            raise
        promise.until = time.monotonic() + FAULTING_IN_SECONDS

    @contextlib.contextmanager
    def hurrying(self) -> Iterator[None]:
        """A client is waiting, so parks and tidying give way."""
        with self._changed:
            self._wakes += 1
        try:
            yield
        finally:
            with self._changed:
                self._wakes -= 1
                self._calm_at = time.monotonic() + _HANDSHAKE_SECONDS

    def _make_room(self, vm: str) -> None:
        deadline = time.monotonic() + _MOST_WAIT_FOR_ROOM_SECONDS
        for idle in self._idlest():
            if not self.shortfall_bytes() or time.monotonic() > deadline:
                break
            with contextlib.suppress(SeamlessError):  # Its own event says why.
                self._park(idle, "it was idle, and another VM needed the memory to wake")
        if shortfall := self.shortfall_bytes():
            log.warning("waking with %d MiB too little memory available", shortfall >> 20, extra={"vm": vm})
