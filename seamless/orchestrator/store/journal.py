"""The journal: parks under way, policies, history and events, in SQLite."""

import json
import logging
import sqlite3
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from seamless.orchestrator.store.records import History, ParkRecord
from seamless.protocol import codec
from seamless.protocol.api import Event
from seamless.protocol.errors import BadMessage, Refused, SeamlessError

log = logging.getLogger(__name__)
T = TypeVar("T")
JOURNAL_FORMAT = 1
_KEPT_EVENTS = 2000
_SCHEMA = f"""
BEGIN;
CREATE TABLE parks (vm TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE policies (vm TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE histories (vm TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, value TEXT NOT NULL);
PRAGMA user_version = {JOURNAL_FORMAT};
COMMIT;
"""


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self.damage = ""
        try:
            self._open()
        except (sqlite3.DatabaseError, BadMessage, ValueError) as error:
            if isinstance(error, sqlite3.OperationalError) and "no such" not in str(error):
                raise Refused(f"cannot open the journal {path}: {error}") from error
            self._database.close()
            kept = f"{path}.damaged-{time.time():.0f}"
            for suffix in ("", "-wal", "-shm"):
                if Path(f"{path}{suffix}").exists():
                    Path(f"{path}{suffix}").rename(kept + suffix)
            self.damage = f"the journal was damaged ({error}) and is kept as {kept}; set the VMs' policies again"
            log.error("%s", self.damage)
            self._open()

    def _open(self) -> None:
        self._database = database = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        # A write then outlasts the daemon without a disk sync. Nothing that is parked outlasts the host anyway.
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > JOURNAL_FORMAT:
            raise Refused(f"{self._path} has format {version}, from a later release; upgrade SEaMLESS again")
        if version == 0:
            database.executescript(_SCHEMA)
        if (verdict := database.execute("PRAGMA quick_check").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        self.parks_at_start = self._load("parks", ParkRecord)
        self.policies = self._load("policies", dict[str, str])
        self.histories = self._load("histories", History)

    def _load(self, table: str, kind: type[T]) -> dict[str, T]:
        rows = self._database.execute(f"SELECT vm, value FROM {table}")
        return {vm: codec.from_plain(kind, json.loads(value)) for vm, value in rows}

    def _execute(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise SeamlessError(f"the journal {self._path} failed: {error}; check the room on its disk") from error

    def _store(self, table: str, vm: str, value: object | None) -> None:
        if value is None:
            self._execute(f"DELETE FROM {table} WHERE vm = ?", vm)
        else:
            self._execute(f"REPLACE INTO {table} VALUES (?, ?)", vm, json.dumps(codec.to_plain(value)))

    def store_park(self, vm: str, record: ParkRecord | None) -> None:
        self._store("parks", vm, record)

    def store_policy(self, vm: str, overrides: Mapping[str, str]) -> None:
        self._store("policies", vm, dict(overrides) or None)
        self.policies[vm] = dict(overrides)

    def store_history(self, vm: str, history: History) -> None:
        self.histories[vm] = history
        self._store("histories", vm, history)

    def add_event(self, event: Event) -> None:
        self._execute("INSERT INTO events (value) VALUES (?)", json.dumps(codec.to_plain(event)))
        self._execute("DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", _KEPT_EVENTS)

    def events_after(self, last_id: int) -> list[tuple[int, Event]]:
        rows = self._execute("SELECT id, value FROM events WHERE id > ? ORDER BY id", last_id)
        return [(number, codec.from_plain(Event, json.loads(value))) for number, value in rows]

    def close(self) -> None:
        with self._lock:
            self._database.close()
