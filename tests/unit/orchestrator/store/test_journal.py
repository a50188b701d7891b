"""The journal: what it keeps, what it does with damage, and its first format."""

import json
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from seamless.config.file import Config
from seamless.hypervisor.machine import Hardware
from seamless.linux import procfs
from seamless.network.plan import Plan
from seamless.orchestrator.store import journal as journal_module
from seamless.orchestrator.store.journal import JOURNAL_FORMAT, Journal
from seamless.orchestrator.store.records import CopyGroup, History, ParkRecord, StoredEvent
from seamless.protocol.api import GatewayStatus, WakeReport
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.inventory import Firewall, Interface, Route
from seamless.protocol.nic import Nic
from seamless.sink.container import Sink
from seamless.swap_suspend.cap import Cap
from tests.unit.samples import VM, bound, connection, listener

FORMAT_1 = Path(__file__).parents[3] / "fixtures/v1/journal.sql"
NIC = Nic("52:54:00:00:00:01", "vnet0", "br0", True, True)
SOCKETS = (connection(22), listener(80, (11,)), bound(53, (12,)))
GATEWAYS = (
    GatewayStatus("sshd", "copy", "it has an open connection", (10,), ("tcp/22",)),
    GatewayStatus("nginx", "guard", "it only listens", (11,), ("tcp/80",)),
)
RECORD = ParkRecord(
    token="0123456789abcdef",
    strategy="swap",
    hardware=Hardware("6f1c0c1e-5d0b-4c57-9a55-0d3c1f6b7a01", 4321, 1 << 30, (NIC,), "/run/agent.sock", True),
    plan=Plan((VM,), (VM, "172.17.0.1"), SOCKETS, Firewall(True, True, ("tcp/8080",))),
    state="parked",
    steps=("guest", "sink", "divert", "balloon", "cap", "copy", "guard", "rehearse", "pause", "trim"),
    interfaces=(Interface("eth0", 2, NIC.mac, 1500, (f"{VM}/24",), (Route("0.0.0.0/0", "192.0.2.1", 100),), True),),
    gateways=GATEWAYS,
    groups=(CopyGroup("fedcba9876543210", "sshd", (10,), SOCKETS[:1], live=True),),
    cap=Cap("/sys/fs/cgroup/machine.slice/web.scope", {"memory.high": "max"}),
    sink=Sink("seamless-0123456789abcdef", 5432, 987654),
    balloon_bytes=1 << 30,
    awake_bytes=700 << 20,
    parked_at=1700000100.5,
    alarm_at=1700003600.0,
    alarm_cause="the timer backup.timer is due",
)
POLICY = {"idle_after": "20s", "copies": "on"}
HISTORY = History(3, WakeReport("a request", 0.25, "request", 1700000000.0, {"resume": 0.125}), GATEWAYS, {"sink": 0.5})
UUID = RECORD.hardware.uuid
EVENTS = [
    StoredEvent(1700000000.0, "web", "woke", "a request", UUID),
    StoredEvent(1700000101.0, "web", "parked", "it was idle", UUID),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


def fill(path):
    with closing(Journal(path)) as journal:
        journal.store_park("web", RECORD)
        journal.store_policy(UUID, "web", POLICY)
        journal.store_history(UUID, "web", HISTORY)
        for event in EVENTS:
            journal.add_event(event)


def opened(path, **names):
    journal = Journal(path)
    journal.note_names({UUID: "web", **names})
    return closing(journal)


def as_the_first_release_reads(path, table):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        return {vm: json.loads(value) for vm, value in database.execute(f"SELECT vm, value FROM {table}")}


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.mark.parametrize("write", [fill, lambda path: execute(path, FORMAT_1.read_text())], ids=["today's", "format 1"])
def test_a_journal_opens_whole(path, write):
    write(path)
    for name in ("web", "renamed"):
        with opened(path, **{UUID: name}) as journal:
            assert (journal.damage, journal.parks_at_start) == ("", {"web": RECORD})
            assert (journal.policy(UUID), journal.history(UUID)) == (POLICY, HISTORY)
            assert journal.events_after(0) == list(enumerate(EVENTS, 1))
            assert Config().for_vm("web", journal.policy(UUID)).idle_after_seconds == 20


def test_an_ended_park_and_an_empty_policy_are_forgotten(path):
    fill(path)
    with opened(path) as journal:
        journal.store_park("web", None)
        journal.store_policy(UUID, "web", {})
    with opened(path) as journal:
        assert journal.parks_at_start == journal.policy(UUID) == {}


def test_a_rollback_finds_only_what_it_can_read_and_its_changes_are_kept(path):
    with opened(path) as journal:
        journal.store_policy(UUID, "web", {**POLICY, "deepen_after": "1d", "strategy": "squeeze"})
    assert as_the_first_release_reads(path, "policies") == {"web": POLICY}
    execute(path, """REPLACE INTO policies VALUES ('web', '{"strategy": "ram"}'), ('db', '{"copies": "off"}')""")
    with opened(path, other="db") as journal:
        assert journal.policy(UUID) == {"deepen_after": "1d", "strategy": "ram"}
        assert journal.policy("other") == {"copies": "off"}


def test_rows_of_a_vm_that_was_gone_at_the_upgrade_go_to_no_later_one(path, caplog):
    execute(path, FORMAT_1.read_text())
    with closing(Journal(path)) as journal:
        journal.note_names({}, are_all=True)
    assert str(POLICY) in caplog.text
    with opened(path) as journal:
        assert (journal.policy(UUID), journal.history(UUID)) == ({}, History())
        assert UUID not in [event.uuid or UUID for _, event in journal.events_after(0)]
    assert list(as_the_first_release_reads(path, "policies").items()) == [("gone:web", POLICY)]


def test_two_vms_can_trade_names(path):
    fill(path)
    with opened(path) as journal:
        journal.store_policy("other", "db", {"copies": "off"})
        journal.note_names({UUID: "db", "other": "web"})
    assert as_the_first_release_reads(path, "policies") == {"db": POLICY, "web": {"copies": "off"}}


def test_a_policy_that_cannot_be_written_changes_nothing_and_a_rename_is_written_later(path):
    fill(path)
    with opened(path) as journal:
        journal._database.execute("PRAGMA query_only = 1")
        journal.note_names({UUID: "shop"})
        with pytest.raises(SeamlessError, match="check the room"):
            journal.store_policy(UUID, "shop", {})
        assert journal.policy(UUID) == POLICY
        journal._database.execute("PRAGMA query_only = 0")
        journal.store_policy("new", "web", {"copies": "off"})
    assert as_the_first_release_reads(path, "policies") == {"shop": POLICY, "web": {"copies": "off"}}


@pytest.mark.parametrize("table", ["parks", "policies", "histories", "vms", "events"])
@pytest.mark.parametrize("value", ["'{'", "'[1]'", "CAST(x'ff00' AS TEXT)", "x'ff'"])
def test_a_bad_row_costs_only_itself(path, table, value):
    fill(path)
    execute(path, f"INSERT INTO {table} VALUES ({99 if table == 'events' else repr('db')}, {value})")
    with opened(path) as journal:
        assert (journal.damage, journal.parks_at_start) == ("", {"web": RECORD})
        assert (journal.policy(UUID), journal.history(UUID)) == (POLICY, HISTORY)
        assert journal.events_after(0) == list(enumerate(EVENTS, 1))
        assert [journal.may_have_lost_park(name) for name in ("web", "db")] == [False, table == "parks"]
    assert list(as_the_first_release_reads(path, "parks")) == ["web"]
    with closing(sqlite3.connect(path)) as database:
        assert table == "events" or database.execute("SELECT source, vm FROM damaged").fetchall() == [(table, "db")]


def test_no_process_or_cgroup_of_an_earlier_boot_is_remembered(path):
    with opened(path) as journal:
        journal.store_park("old", replace(RECORD, boot_id="earlier"))
        journal.store_park("new", current := replace(RECORD, boot_id=procfs.boot_id()))
    with opened(path) as journal:
        old = journal.parks_at_start["old"]
        assert (old.hardware.pid, old.cap, old.sink, old.steps) == (0, None, None, RECORD.steps)
        assert journal.parks_at_start["new"] == current


def test_only_the_latest_events_are_kept(path, monkeypatch):
    monkeypatch.setattr(journal_module, "_KEPT_EVENTS", 1)
    fill(path)
    with closing(Journal(path)) as journal:
        assert journal.events_after(0) == [(2, EVENTS[1])]


def tell(journal, vm, count, at=0):
    for number in range(count):
        journal.add_event(StoredEvent(at, vm, "woke", str(number), f"uuid of {vm}"))


def shares(journal):
    return Counter(event.vm for _, event in journal.events_after(0))


def test_a_noisy_vm_among_500_loses_its_own_events_even_across_a_restart(path):
    quiet = {f"vm{number}": 3 for number in range(499)}
    with closing(Journal(path)) as journal:
        for vm, count in quiet.items():
            tell(journal, vm, count)
        tell(journal, "noisy", 1000)
    with closing(Journal(path)) as journal:
        tell(journal, "noisy", 2500)
        tell(journal, "new", 5)
        assert shares(journal) == {**quiet, "new": 5, "noisy": 498}
        noise = [int(event.message) for _, event in journal.events_after(0) if event.vm == "noisy"]
        assert noise == list(range(2002, 2500))


def test_stale_and_damaged_events_go_before_a_noisy_vms_and_a_failed_write_costs_none(path, monkeypatch):
    monkeypatch.setattr(journal_module, "_KEPT_EVENTS", 6)
    day = 86400
    with closing(Journal(path)) as journal:
        tell(journal, "gone", 1)
    execute(path, "INSERT INTO events (value) VALUES ('{')")
    with closing(Journal(path)) as journal:
        tell(journal, "quiet", 1, at=2 * day)
        tell(journal, "noisy", 3, at=36 * day)
        journal._database.execute("PRAGMA query_only = 1")
        with pytest.raises(SeamlessError):
            tell(journal, "noisy", 1, at=36 * day)
        journal._database.execute("PRAGMA query_only = 0")
        tell(journal, "noisy", 9, at=36 * day)
        assert shares(journal) == {"quiet": 1, "noisy": 5}
        assert journal._database.execute("SELECT count(*) FROM events").fetchone() == (6,)


DAMAGE = {
    "overwritten": lambda path: path.write_bytes(b"not a database" * 999),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "a table lost": lambda path: execute(path, "DROP TABLE policies"),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_journal_is_set_aside_and_a_new_one_works(path, how):
    fill(path)
    DAMAGE[how](path)
    damaged = path.read_bytes()
    with closing(Journal(path)) as journal:
        (kept,) = path.parent.glob("*.damaged-*[0-9]")
        assert kept.name in journal.damage
        assert (kept.read_bytes(), journal.parks_at_start) == (damaged, {})
        journal.store_park("web", RECORD)
    with closing(Journal(path)) as journal:
        assert (journal.damage, journal.parks_at_start) == ("", {"web": RECORD})


def test_a_later_format_is_refused_and_left_alone(path):
    fill(path)
    execute(path, f"PRAGMA user_version = {JOURNAL_FORMAT + 1}")
    before = path.read_bytes()
    with pytest.raises(Refused, match="later release"):
        Journal(path)
    assert path.read_bytes() == before
