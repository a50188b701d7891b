"""The journal: what it keeps, what it does with damage, and its first format."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from seamless.config.file import Config
from seamless.hypervisor.machine import Hardware
from seamless.network.plan import Plan
from seamless.orchestrator.store import journal as journal_module
from seamless.orchestrator.store.journal import JOURNAL_FORMAT, Journal
from seamless.orchestrator.store.records import CopyGroup, History, ParkRecord
from seamless.protocol.api import Event, GatewayStatus, WakeReport
from seamless.protocol.errors import Refused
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
EVENTS = [Event(1700000000.0, "web", "woke", "a request"), Event(1700000101.0, "web", "parked", "it was idle")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


def fill(path):
    with closing(Journal(path)) as journal:
        journal.store_park("web", RECORD)
        journal.store_policy("web", POLICY)
        journal.store_history("web", HISTORY)
        for event in EVENTS:
            journal.add_event(event)


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.mark.parametrize("write", [fill, lambda path: execute(path, FORMAT_1.read_text())], ids=["today's", "format 1"])
def test_a_journal_opens_whole(path, write):
    write(path)
    with closing(Journal(path)) as journal:
        assert journal.damage == ""
        assert journal.parks_at_start == {"web": RECORD}
        assert (journal.policies, journal.histories) == ({"web": POLICY}, {"web": HISTORY})
        assert journal.events_after(0) == list(enumerate(EVENTS, 1))
        assert Config().for_vm("web", journal.policies["web"]).idle_after_seconds == 20


def test_an_ended_park_and_an_empty_policy_are_forgotten(path):
    fill(path)
    with closing(Journal(path)) as journal:
        journal.store_park("web", None)
        journal.store_policy("web", {})
    with closing(Journal(path)) as journal:
        assert journal.parks_at_start == journal.policies == {}


def test_only_the_latest_events_are_kept(path, monkeypatch):
    monkeypatch.setattr(journal_module, "_KEPT_EVENTS", 1)
    fill(path)
    with closing(Journal(path)) as journal:
        assert journal.events_after(0) == [(2, EVENTS[1])]


DAMAGE = {
    "overwritten": lambda path: path.write_bytes(b"not a database" * 999),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "not JSON": lambda path: execute(path, "UPDATE parks SET value = '{'"),
    "not a record": lambda path: execute(path, "UPDATE parks SET value = '{}'"),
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
