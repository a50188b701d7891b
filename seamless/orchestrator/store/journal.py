"""The journal: parks under way, policies, history and events, in SQLite.

A rollback gives this file to the first release, which finds VMs by name and stops at a setting that it does not know.
So its tables stay as it reads them. The table `vms` ties their rows to UUIDs, and holds the later settings.
"""

import contextlib
import json
import logging
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from seamless.orchestrator.store.event_shares import EventShares
from seamless.orchestrator.store.records import History, Identity, ParkRecord, StoredEvent, first_release_reads
from seamless.protocol import codec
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
# These are made when they are first written, so that the first release's journal also opens on a full disk.
_VMS = "CREATE TABLE IF NOT EXISTS vms (vm TEXT PRIMARY KEY, value TEXT NOT NULL)"
_DAMAGED = "CREATE TABLE IF NOT EXISTS damaged (source TEXT, vm TEXT, value TEXT)"
_CLAIM_EVENTS = """UPDATE events SET value = json_set(value, '$.uuid', ?) WHERE
    CASE WHEN json_valid(value) THEN json_extract(value, '$.vm') = ? AND json_extract(value, '$.uuid') IS NULL END"""


@dataclass(frozen=True)
class _Vm:
    name: str  # or its UUID, once another VM has taken the name
    policy: Mapping[str, str] = field(default_factory=dict)
    history: History = field(default_factory=History)


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._lost_parks: set[str] = set()
        self.damage = ""
        try:
            self._open()
        except sqlite3.DatabaseError as error:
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
        database.text_factory = lambda text: text.decode(errors="replace")
        # A write then outlasts the daemon without a disk sync.
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > JOURNAL_FORMAT:
            raise Refused(f"{self._path} has format {version}, from a later release; upgrade SEaMLESS again")
        if version == 0:
            database.executescript(_SCHEMA)
        if (verdict := database.execute("PRAGMA quick_check").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        self.parks_at_start = {name: record.as_of_now() for name, record in self._load("parks", ParkRecord).items()}
        policies, histories = self._load("policies", dict[str, str]), self._load("histories", History)
        named = {
            name: _Vm(name, policies.get(name, {}), histories.get(name, History())) for name in policies | histories
        }
        has_vms = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'vms'").fetchone()
        self._vms: dict[str, _Vm] = {}
        for uuid, identity in (self._load("vms", Identity) if has_vms else {}).items():
            vm = named.pop(identity.name, _Vm(identity.name))
            self._vms[uuid] = replace(vm, policy={**identity.later_settings, **vm.policy})
        self._nameless = named  # The first release wrote these, and no VM has claimed them yet.
        self._written = dict(self._vms)
        self._shares = EventShares()
        for number, value in database.execute("SELECT id, value FROM events ORDER BY id").fetchall():
            try:
                self._shares.add(number, _decode(StoredEvent, value))
            except BadMessage:  # It counts as stale.
                self._shares.add(number, StoredEvent(0, "", "", ""))

    def _load(self, table: str, kind: type[T]) -> dict[str, T]:
        found = {}
        for row, vm, value in self._database.execute(f"SELECT rowid, vm, value FROM {table}").fetchall():
            try:
                found[vm] = _decode(kind, value)
            except BadMessage as error:
                log.error("a row of the journal's %s is damaged, and is set aside: %s", table, error, extra={"vm": vm})
                self._lost_parks.update([vm] if table == "parks" else [])
                with contextlib.suppress(SeamlessError), self._transaction() as execute:
                    execute(_DAMAGED)
                    execute(f"INSERT INTO damaged SELECT ?, vm, value FROM {table} WHERE rowid = ?", (table, row))
                    execute(f"DELETE FROM {table} WHERE rowid = ?", (row,))
        return found

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Any]:
        try:
            with self._lock, self._database:
                self._database.execute("BEGIN")
                yield self._database.execute
        except sqlite3.Error as error:
            raise SeamlessError(f"the journal {self._path} failed: {error}; check the room on its disk") from error

    def may_have_lost_park(self, name: str) -> bool:
        return bool(self.damage) or name in self._lost_parks

    def store_park(self, name: str, record: ParkRecord | None) -> None:
        with self._transaction() as execute:
            _put(execute, "parks", name, record)

    def sync(self) -> None:
        """What has been written then outlasts a power cut too."""
        with self._lock, contextlib.suppress(sqlite3.Error):  # The writes themselves report a full disk.
            self._database.execute("PRAGMA wal_checkpoint(FULL)")

    def policy(self, uuid: str) -> Mapping[str, str]:
        return vm.policy if (vm := self._vms.get(uuid)) else {}

    def history(self, uuid: str) -> History:
        return vm.history if (vm := self._vms.get(uuid)) else History()

    def note_names(self, names: Mapping[str, str], are_all: bool = False) -> None:
        """Follow renames, and give the first release's rows to the VMs that have their names. `names` is by UUID."""
        with self._lock, contextlib.suppress(SeamlessError):  # The next write catches up.
            holders = {vm.name: uuid for uuid, vm in self._vms.items()} | dict.fromkeys(self._nameless, "")
            for uuid, name in names.items():
                if holders.get(name) != uuid and (name in holders or uuid in self._vms):
                    self._keep(self._with(uuid, name))
            for name, vm in self._nameless.items() if are_all else ():
                log.warning("no VM has this name, and no later one gets its policy %s", vm.policy, extra={"vm": name})
                self._keep(self._with(f"gone:{name}", name))
            self._write(self._vms)

    def store_policy(self, uuid: str, name: str, policy: Mapping[str, str]) -> None:
        """If that fails, nothing changes."""
        with self._lock:
            self._write(self._with(uuid, name, policy=dict(policy)))

    def store_history(self, uuid: str, name: str, history: History) -> None:
        """If that fails, it is kept in memory all the same."""
        with self._lock, contextlib.suppress(SeamlessError):
            self._keep(self._with(uuid, name, history=history))
            self._write(self._vms)

    def change_history(self, uuid: str, name: str, **changes: Any) -> None:
        with self._lock:
            self.store_history(uuid, name, replace(self.history(uuid), **changes))

    def _with(self, uuid: str, name: str, **changes: Any) -> dict[str, _Vm]:
        own = self._vms.get(uuid, _Vm(name))
        # Rows under its new name that nobody has claimed were written for it, by the first release after a rollback.
        if nameless := self._nameless.get(name):
            history = nameless.history if own.history == History() else own.history
            own = _Vm(name, {**own.policy, **nameless.policy}, history)
        others = {key: replace(vm, name=key) if vm.name == name else vm for key, vm in self._vms.items()}
        return {**others, uuid: replace(own, name=name, **changes)}

    def _write(self, vms: dict[str, _Vm]) -> None:
        changed = {uuid: vm for uuid, vm in vms.items() if vm != self._written.get(uuid)}
        if changed:
            with self._transaction() as execute:
                execute(_VMS)
                for uuid in changed.keys() & self._written.keys():
                    for table in ("policies", "histories"):
                        _put(execute, table, self._written[uuid].name, None)
                for uuid, vm in changed.items():
                    later = {key: value for key, value in vm.policy.items() if not first_release_reads(key, value)}
                    _put(execute, "vms", uuid, Identity(vm.name, later))
                    _put(execute, "policies", vm.name, {k: v for k, v in vm.policy.items() if k not in later} or None)
                    _put(execute, "histories", vm.name, vm.history)
                    if uuid not in self._written:
                        execute(_CLAIM_EVENTS, (uuid, vm.name))
        self._written = vms
        self._keep(vms)

    def _keep(self, vms: dict[str, _Vm]) -> None:
        self._vms, claimed = vms, {vm.name for vm in vms.values()}
        self._nameless = {name: vm for name, vm in self._nameless.items() if name not in claimed}

    def add_event(self, event: StoredEvent) -> None:
        with self._lock:
            loser, lost = self._shares.loser_to(event) if len(self._shares) >= _KEPT_EVENTS else ("", None)
            with self._transaction() as execute:
                added = execute("INSERT INTO events (value) VALUES (?)", (json.dumps(codec.to_plain(event)),))
                execute("DELETE FROM events WHERE id = ?", (lost,))
            self._shares.add(added.lastrowid, event)
            if lost is not None:
                self._shares.drop_oldest(loser)

    def events_after(self, last_id: int, most: int = _KEPT_EVENTS) -> list[tuple[int, StoredEvent]]:
        """The next few. There are no more if it returns none."""
        events: list[tuple[int, StoredEvent]] = []
        while not events:
            with self._transaction() as execute:
                query = "SELECT id, value FROM events WHERE id > ? ORDER BY id LIMIT ?"
                if not (rows := execute(query, (last_id, most)).fetchall()):
                    break
            for number, value in rows:
                with contextlib.suppress(BadMessage):
                    events.append((number, _decode(StoredEvent, value)))
            last_id = rows[-1][0]
        return events

    def close(self) -> None:
        with self._lock:
            self._database.close()


def _decode(kind: type[T], value: Any) -> T:
    try:
        return codec.from_plain(kind, json.loads(value))
    except (ValueError, RecursionError) as error:
        raise BadMessage(str(error)) from None


def _put(execute: Any, table: str, vm: str, value: object | None) -> None:
    if value is None:
        execute(f"DELETE FROM {table} WHERE vm = ?", (vm,))
    else:
        execute(f"REPLACE INTO {table} VALUES (?, ?)", (vm, json.dumps(codec.to_plain(value))))
