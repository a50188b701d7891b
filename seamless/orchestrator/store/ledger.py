"""What each VM has done over the last weeks, as sums. It has a file of its own, whose loss costs only the report."""

import contextlib
import logging
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from seamless.protocol.errors import SeamlessError

log = logging.getLogger(__name__)
SLOT, HOUR, DAY = 600, 3600, 86400  # Slots are merged into hours after a day. Tallies are kept by the day.
KEPT_SECONDS = 35 * DAY
OTHERS = "other causes"
WAKE_TIMES = "wake time"  # the one kind of tally whose labels are few in any case
_MOST_LABELS, _MOST_CHARACTERS = 8, 100  # for one VM, day and kind
_SUMS = ("parked", "squeezed", "awake", "saved", "would_park", "would_save", "wakes")
_SCHEMA = f"""
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 1048576;
CREATE TABLE IF NOT EXISTS vms (id INTEGER PRIMARY KEY, uuid TEXT UNIQUE, first_at);
CREATE TABLE IF NOT EXISTS slots (
    vm INTEGER, start INTEGER, {", ".join(_SUMS)}, PRIMARY KEY (vm, start)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS tallies (
    vm INTEGER, day INTEGER, kind TEXT, label TEXT, amount, PRIMARY KEY (vm, day, kind, label)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS peaks (start INTEGER PRIMARY KEY, awake, bytes, vms);
"""
_TOTALS = ", ".join(f"sum({each})" for each in _SUMS)
_ADDING = "ON CONFLICT DO UPDATE SET " + ", ".join(f"{each} = {each} + excluded.{each}" for each in _SUMS)


@dataclass(frozen=True)
class Rates:
    """What one second of a VM adds to the sums."""

    parked: bool = False
    squeezed: bool = False
    awake: bool = False
    saved_bytes: int = 0
    would_park: bool = False
    would_save_bytes: int = 0


@dataclass(frozen=True)
class Peak:
    awake: int = 0
    needed_bytes: int = 0
    vms: int = 0  # that were started, parked or not


class Ledger:
    """What is added waits in memory until `flush`, which whoever reads must call."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.RLock()
        self._slots: dict[tuple[str, int], list[float]] = defaultdict(lambda: [0.0] * len(_SUMS))
        self._tallies: dict[tuple[str, int, str, str], float] = defaultdict(float)
        self._peaks: dict[int, Peak] = {}
        self._first_at: dict[str, float] = {}
        self._database: sqlite3.Connection | None = None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Any]:
        with self._lock:
            try:
                if not self._database:
                    database = sqlite3.connect(self._path, check_same_thread=False)
                    database.executescript(_SCHEMA)
                    self._database = database
                with self._database:
                    yield self._database.execute
            except sqlite3.Error as error:
                self._database = None
                cure = "check the room on its disk, or delete it to begin a new history"
                raise SeamlessError(f"the history {self._path} failed: {error}; {cure}") from error

    def add_time(self, uuid: str, start: float, end: float, rates: Rates) -> None:
        with self._lock:
            self._first_at.setdefault(uuid, start)
            while start < end:
                slot = int(start // SLOT * SLOT)
                seconds, sums = min(end, slot + SLOT) - start, self._slots[uuid, slot]
                for index, rate in enumerate(vars(rates).values()):
                    sums[index] += rate * seconds
                start = slot + SLOT

    def add_wake(self, uuid: str, at: float) -> None:
        with self._lock:
            self._first_at.setdefault(uuid, at)
            self._slots[uuid, int(at // SLOT * SLOT)][-1] += 1

    def tally(self, uuid: str, at: float, kind: str, label: str, amount: float) -> None:
        with self._lock:
            self._first_at.setdefault(uuid, at)
            self._tallies[uuid, int(at // DAY), kind, label[:_MOST_CHARACTERS]] += amount

    def note_peak(self, at: float, peak: Peak) -> None:
        with self._lock:
            before = self._peaks.get(hour := int(at // HOUR * HOUR), Peak())
            self._peaks[hour] = Peak(*map(max, astuple(before), astuple(peak)))

    def flush(self) -> None:
        """If this fails, what was waiting is lost."""
        with self._lock:
            slots, tallies = dict(self._slots), dict(self._tallies)
            peaks, first_at = dict(self._peaks), dict(self._first_at)
            for table in (self._slots, self._tallies, self._peaks, self._first_at):
                table.clear()
            with self._transaction() as execute:
                for uuid, at in first_at.items():
                    execute("INSERT OR IGNORE INTO vms (uuid, first_at) VALUES (?, ?)", (uuid, at))
                ids = dict(execute("SELECT uuid, id FROM vms"))
                for (uuid, slot), sums in slots.items():
                    execute(f"INSERT INTO slots VALUES (?, ?{', ?' * len(_SUMS)}) {_ADDING}", (ids[uuid], slot, *sums))
                adding = "UPDATE tallies SET amount = amount + ? WHERE (vm, day, kind, label) = (?, ?, ?, ?)"
                new = [
                    (amount, (ids[uuid], day, kind), label)
                    for (uuid, day, kind, label), amount in tallies.items()
                    if not execute(adding, (amount, ids[uuid], day, kind, label)).rowcount
                ]
                for amount, key, label in sorted(new):
                    _add_tally(execute, key, label, amount)
                for hour, peak in peaks.items():
                    higher = ", ".join(f"{each} = max({each}, excluded.{each})" for each in ("awake", "bytes", "vms"))
                    execute(
                        f"INSERT INTO peaks VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET {higher}",
                        (hour, *astuple(peak)),
                    )

    def trim(self, now: float) -> None:
        with self._transaction() as execute:
            old = f"start < {int(now - DAY) // HOUR * HOUR} AND start % {HOUR}"
            merged = f"SELECT vm, start / {HOUR} * {HOUR} AS hour, {_TOTALS} FROM slots WHERE {old} GROUP BY vm, hour"
            execute(f"INSERT INTO slots {merged} {_ADDING}")
            execute(f"DELETE FROM slots WHERE ({old}) OR start < ?", (oldest := now - KEPT_SECONDS,))
            execute("DELETE FROM tallies WHERE day < ?", (oldest // DAY,))
            execute("DELETE FROM peaks WHERE start < ?", (oldest,))
            execute(
                "DELETE FROM vms WHERE first_at < ? AND NOT EXISTS (SELECT 1 FROM slots WHERE vm = id)", (oldest - DAY,)
            )

    def uuids(self) -> set[str]:
        with self._transaction() as execute:
            return {uuid for (uuid,) in execute("SELECT uuid FROM vms")}

    def first_at(self, uuid: str) -> float | None:
        with self._transaction() as execute:
            row = execute("SELECT first_at FROM vms WHERE uuid = ?", (uuid,)).fetchone()
            return float(row[0]) if row else None

    def sums(self, uuid: str, since: float, width: int) -> list[tuple[float, ...]]:
        """For each stretch of that width: its start, the sums of `Rates`' fields, and the wakes."""
        with self._transaction() as execute:
            query = f"""SELECT start / ?1 * ?1 AS at, {_TOTALS} FROM slots JOIN vms ON vm = id
                WHERE uuid = ?2 AND start >= ?3 GROUP BY at ORDER BY at"""
            return list(execute(query, (width, uuid, since)))

    def tallies(self, uuid: str, since: float) -> dict[str, dict[str, float]]:
        """By kind and label, the largest first, from the beginning of that day."""
        found: dict[str, dict[str, float]] = defaultdict(dict)
        with self._transaction() as execute:
            query = """SELECT kind, label, sum(amount) AS total FROM tallies JOIN vms ON vm = id
                WHERE uuid = ? AND day >= ? GROUP BY kind, label ORDER BY total DESC"""
            for kind, label, amount in execute(query, (uuid, since // DAY)):
                found[kind][label] = amount
        return found

    def peak(self, since: float) -> Peak:
        with self._transaction() as execute:
            row = execute(
                "SELECT max(awake), max(bytes), max(vms) FROM peaks WHERE start > ?", (since - HOUR,)
            ).fetchone()
            return Peak(*(each or 0 for each in row))


def _add_tally(execute: Any, key: tuple[int, int, str], label: str, amount: float) -> None:
    """A scanner could make any number of labels. The smallest makes room, so one that keeps coming stays."""
    own, adding = "(vm, day, kind) = (?, ?, ?)", "ON CONFLICT DO UPDATE SET amount = amount + excluded.amount"
    known = dict(execute(f"SELECT label, amount FROM tallies WHERE {own} AND label != ?", (*key, OTHERS)))
    amounts = {label: amount}
    if label not in known and len(known) >= _MOST_LABELS and key[2] != WAKE_TIMES:
        smallest = min(known, key=known.__getitem__)
        execute(f"DELETE FROM tallies WHERE {own} AND label = ?", (*key, smallest))
        amounts[OTHERS] = known[smallest]
    for row in amounts.items():
        execute(f"INSERT INTO tallies VALUES (?, ?, ?, ?, ?) {adding}", (*key, *row))
