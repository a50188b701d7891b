"""Write down what each VM does. A VM counts as it was last seen, until it is seen again."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.idle.gist import gist
from seamless.orchestrator.store.ledger import HOUR, SLOT, WAKE_TIMES, Ledger, Peak, Rates
from seamless.orchestrator.vms.registry import Entry, Registry
from seamless.protocol.api import WakeReport
from seamless.protocol.errors import SeamlessError

LOOK_SECONDS = 30
WOKEN_BY, KEPT_AWAKE_BY = "woken by", "awake for"
TIME_STEP = 1.2  # Wakes are counted by the power of this that is nearest to their milliseconds.


@dataclass(frozen=True)
class _Seen:
    entry: Entry
    at: float  # on the monotonic clock, which nobody steps
    rates: Rates
    hindrance: str = ""
    kept_bytes: int | None = None  # by a parked VM. Reading it for all of them at each wake would slow the next one.

    def needed_bytes(self) -> int:
        """It may ask the hypervisor."""
        if cycle := self.entry.lifecycle.away:
            return sum(cycle.resident_bytes()) if self.kept_bytes is None else self.kept_bytes
        return max(0, self.entry.awake_bytes() - self.rates.would_save_bytes)


class Bookkeeper:
    def __init__(self, ledger: Ledger, registry: Registry, outlook: Callable[[str], tuple[str, int | None]]) -> None:
        """`outlook` gives why a VM is awake and, if only `observe_only` keeps it so, what its park would free."""
        self._ledger, self._registry, self._outlook = ledger, registry, outlook
        self._lock, self._has_news = threading.RLock(), threading.Event()
        self._news: deque[tuple[_Seen, WakeReport | None]] = deque()
        self._seen: dict[str, _Seen] = {}
        self._flushed_at = self._trimmed_at = -math.inf

    def notice(self, entry: Entry, wake: WakeReport | None = None) -> None:
        """Of a park or a wake. It never waits, as the VM's own thread calls it."""
        self._news.append((self._look(entry), wake))
        self._has_news.set()

    def follow(self, stopping: threading.Event, give_way: Callable[[], None]) -> None:
        """The news of a wake comes before its client has the answer, for which `give_way` waits."""
        while not stopping.is_set():
            self._has_news.wait(LOOK_SECONDS)
            give_way()
            self._has_news.clear()
            self._catch_up()

    def _catch_up(self) -> None:
        with self._lock:
            has_woken = False
            while self._news:
                seen, wake = self._news.popleft()
                self._note(seen)
                if wake:
                    self._note_wake(seen.entry.vm.uuid, wake)
                    has_woken = True
            if has_woken:
                self._note_peak()

    def _note(self, seen: _Seen) -> None:
        before = self._seen.get(uuid := seen.entry.vm.uuid)
        if before and before.at > seen.at:
            return
        self._seen[uuid] = seen
        if before and before.rates != Rates():
            end, seconds = time.time() - (time.monotonic() - seen.at), seen.at - before.at
            self._ledger.add_time(uuid, end - seconds, end, before.rates)
            if before.hindrance:
                self._ledger.tally(uuid, end, KEPT_AWAKE_BY, before.hindrance, seconds)

    def _look(self, entry: Entry) -> _Seen:
        """Asks nobody."""
        cycle, now = entry.lifecycle.away, time.monotonic()
        if cycle and cycle.log.record.state == State.PARKED and not cycle.triggers.first:
            pauses, kept_bytes = cycle.strategy.pauses, sum(cycle.resident_bytes())
            rates = Rates(pauses, not pauses, saved_bytes=cycle.freed_bytes(kept_bytes))
            return _Seen(entry, now, rates, kept_bytes=kept_bytes)
        # Just after a wake the hypervisor's list is behind.
        if entry.state == State.FAILED or not (entry.lifecycle.cycle or entry.state == "running"):
            return _Seen(entry, now, Rates())
        holds, (reason, freeable_bytes) = entry.lifecycle.holds(), self._outlook(entry.vm.name)
        if holds or freeable_bytes is None:
            hindrance = holds[0].partition(", until ")[0] if holds else "" if cycle else gist(reason)
            return _Seen(entry, now, Rates(awake=True), hindrance)
        return _Seen(entry, now, Rates(awake=True, would_park=True, would_save_bytes=freeable_bytes))

    def _note_wake(self, uuid: str, report: WakeReport) -> None:
        step = round(math.log(max(1, report.seconds * 1000), TIME_STEP))
        self._ledger.add_wake(uuid, report.at)
        self._ledger.tally(uuid, report.at, WOKEN_BY, gist(report.cause), 1)
        self._ledger.tally(uuid, report.at, WAKE_TIMES, str(step), 1)

    def _look_at_all(self) -> None:
        entries = self._registry.last_known()
        with contextlib.suppress(SeamlessError):  # libvirtd is away, and the VMs go on without it.
            entries = [*{*entries, *self._registry.all()}]
        with self._lock:
            self._catch_up()
            for entry in entries:
                self._note(self._look(entry))
            self._seen = {each.vm.uuid: self._seen[each.vm.uuid] for each in entries}
            self._note_peak()

    def _note_peak(self) -> None:
        started = [each for each in self._seen.values() if each.rates != Rates()]
        awake = sum(each.rates.awake and not each.rates.would_park for each in started)
        self._ledger.note_peak(time.time(), Peak(awake, sum(each.needed_bytes() for each in started), len(started)))

    def keep_up(self, flush: bool = False) -> None:
        """Every `LOOK_SECONDS`. Raises `SeamlessError` if the ledger fails."""
        self._look_at_all()
        now = time.monotonic()
        if flush or now - self._flushed_at > SLOT / 2:
            self._flushed_at = now
            self._ledger.flush()
        if now - self._trimmed_at > HOUR:
            self._trimmed_at = now
            self._ledger.trim(time.time())
