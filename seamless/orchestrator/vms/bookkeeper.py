"""Write down what each VM does. A VM counts as it was last seen, until it is seen again."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.idle.gist import gist
from seamless.orchestrator.store.ledger import HOUR, SLOT, Ledger, Peak, Rates
from seamless.orchestrator.vms.registry import Entry, Registry
from seamless.protocol.api import WakeReport
from seamless.protocol.errors import SeamlessError

LOOK_SECONDS = 30
WOKEN_BY, KEPT_AWAKE_BY, WAKE_TIMES = "woken by", "awake for", "wake time"
TIME_STEP = 1.2  # Wakes are counted by the power of this that is nearest to their milliseconds.


@dataclass(frozen=True)
class _Seen:
    at: float  # on the monotonic clock, which nobody steps
    rates: Rates
    hindrance: str = ""
    needed_bytes: int = 0


class Bookkeeper:
    def __init__(self, ledger: Ledger, registry: Registry, outlook: Callable[[str], tuple[str, int | None]]) -> None:
        """`outlook` gives why a VM is awake and, if only `observe_only` keeps it so, what its park would free."""
        self._ledger, self._registry, self._outlook = ledger, registry, outlook
        self._lock = threading.Lock()
        self._seen: dict[str, _Seen] = {}
        self._flushed_at = self._trimmed_at = -math.inf

    def note(self, entry: Entry) -> None:
        uuid = entry.vm.uuid
        with self._lock:
            before, self._seen[uuid] = self._seen.get(uuid), (seen := self._look(entry))
        if before and before.rates != Rates():
            now, seconds = time.time(), seen.at - before.at
            self._ledger.add_time(uuid, now - seconds, now, before.rates)
            if before.hindrance:
                self._ledger.tally(uuid, now, KEPT_AWAKE_BY, before.hindrance, seconds)

    def _look(self, entry: Entry) -> _Seen:
        cycle, now = entry.lifecycle.away, time.monotonic()
        if cycle and cycle.log.record.state == State.PARKED and not cycle.triggers.first:
            rates = Rates(cycle.strategy.pauses, not cycle.strategy.pauses, saved_bytes=cycle.freed_bytes())
            return _Seen(now, rates, needed_bytes=sum(cycle.resident_bytes()))
        # Just after a wake the hypervisor's list is behind.
        if entry.state == State.FAILED or not (entry.lifecycle.cycle or entry.state == "running"):
            return _Seen(now, Rates())
        holds, (reason, freeable_bytes) = entry.lifecycle.holds(), self._outlook(entry.vm.name)
        if holds or freeable_bytes is None:
            hindrance = holds[0] if holds else "" if cycle else gist(reason)
            return _Seen(now, Rates(awake=True), hindrance, entry.awake_bytes())
        rates = Rates(awake=True, would_park=True, would_save_bytes=freeable_bytes)
        return _Seen(now, rates, needed_bytes=max(0, entry.awake_bytes() - freeable_bytes))

    def note_wake(self, entry: Entry, report: WakeReport) -> None:
        uuid, step = entry.vm.uuid, round(math.log(max(1, report.seconds * 1000), TIME_STEP))
        self.note(entry)
        self._ledger.add_wake(uuid, report.at)
        self._ledger.tally(uuid, report.at, WOKEN_BY, gist(report.cause), 1)
        self._ledger.tally(uuid, report.at, WAKE_TIMES, str(step), 1)

    def look_at_all(self) -> None:
        entries = self._registry.last_known()
        with contextlib.suppress(SeamlessError):  # libvirtd is away, and the VMs go on without it.
            entries = [*{*entries, *self._registry.all()}]
        for entry in entries:
            self.note(entry)
        with self._lock:
            self._seen = {each.vm.uuid: self._seen[each.vm.uuid] for each in entries if each.vm.uuid in self._seen}
            started = [each for each in self._seen.values() if each.rates != Rates()]
        awake = sum(each.rates.awake and not each.rates.would_park for each in started)
        self._ledger.note_peak(time.time(), Peak(awake, sum(each.needed_bytes for each in started), len(started)))

    def keep_up(self, flush: bool = False) -> None:
        """Every `LOOK_SECONDS`. Raises `SeamlessError` if the ledger fails."""
        self.look_at_all()
        now = time.monotonic()
        if flush or now - self._flushed_at > SLOT / 2:
            self._flushed_at = now
            self._ledger.flush()
        if now - self._trimmed_at > HOUR:
            self._trimmed_at = now
            self._ledger.trim(time.time())
