"""Move a VM away if its wake left the host short of memory. It has long been serving by then."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from seamless.config.settings import MIB
from seamless.orchestrator.capacity import admission
from seamless.orchestrator.fleet.mover import Mover
from seamless.orchestrator.vms.registry import Registry
from seamless.protocol.errors import SeamlessError


@dataclass(frozen=True)
class _Wake:
    name: str
    awake_bytes: int  # what the VM took before its park, and so is likely to take again
    judge_at: float


class HotSpots:
    def __init__(
        self, registry: Registry, mover: Mover, room_bytes: Callable[[], int], is_on: Callable[[], bool]
    ) -> None:
        self._registry, self._mover, self._room_bytes, self._is_on = registry, mover, room_bytes, is_on
        self._wakes: deque[_Wake] = deque()

    def note_wake(self, name: str, awake_bytes: int) -> None:
        """Never waits. The host is judged once the wake's own claim has lapsed, which would count the VM twice."""
        self._wakes.append(_Wake(name, awake_bytes, time.monotonic() + admission.FAULTING_IN_SECONDS))

    def look(self) -> None:
        """At the wakes whose time has come."""
        while self._wakes and self._wakes[0].judge_at <= time.monotonic():
            with self._mover.turn, contextlib.suppress(SeamlessError):  # It is gone, or its event says why.
                self._relieve(self._wakes.popleft())

    def _relieve(self, wake: _Wake) -> None:
        entry = self._registry.current(wake.name)
        if not self._is_on() or entry.state != "running":
            return
        still_to_come_bytes = max(0, wake.awake_bytes - entry.awake_bytes())
        if (short_bytes := still_to_come_bytes - self._room_bytes()) > 0:
            self._mover.move(wake.name, f"its wake left the host {-(-short_bytes // MIB)} MiB short of memory")
