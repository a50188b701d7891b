"""Move a VM away if its wake left the host short of memory. It has long been serving by then."""

import contextlib
import logging
import queue
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seamless.config.settings import MIB
from seamless.orchestrator.capacity import admission
from seamless.orchestrator.fleet.mover import Mover
from seamless.orchestrator.vms import reports
from seamless.protocol.errors import SeamlessError

if TYPE_CHECKING:
    from seamless.orchestrator.daemon import Daemon

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Wake:
    name: str
    awake_bytes: int  # what the VM took before its park, and so is likely to take again
    judge_at: float


class HotSpots:
    def __init__(self, daemon: "Daemon", mover: Mover) -> None:
        self._daemon = daemon
        self._mover = mover
        self._wakes: queue.SimpleQueue[_Wake] = queue.SimpleQueue()

    def note_wake(self, name: str, awake_bytes: int) -> None:
        """Never waits. The host is judged once the wake's own claim has lapsed, which would count the VM twice."""
        self._wakes.put(_Wake(name, awake_bytes, time.monotonic() + admission.FAULTING_IN_SECONDS))

    def run(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            try:
                wake = self._wakes.get(timeout=1)
            except queue.Empty:
                continue
            if stopping.wait(max(0, wake.judge_at - time.monotonic())):
                return
            try:
                with self._mover.turn, contextlib.suppress(SeamlessError):  # It is gone, or its event says why.
                    self._relieve(wake)
            except Exception:
                log.exception("cannot relieve the host", extra={"vm": wake.name})

    def _relieve(self, wake: _Wake) -> None:
        fleet, lifecycle = self._daemon.config.fleet, self._daemon.lifecycle(wake.name)
        cycle, machine = lifecycle.cycle, lifecycle.vm.machine
        if not (fleet and fleet.hot_spots) or (cycle and cycle.state != "running") or machine.state() != "running":
            return
        still_to_come_bytes = max(0, wake.awake_bytes - reports.awake_bytes(machine))
        if (short_bytes := still_to_come_bytes - self._daemon.room_bytes()) > 0:
            self._mover.move(wake.name, f"its wake left the host {-(-short_bytes // MIB)} MiB short of memory")
