"""The history, the report that is made of it, and its advice."""

import csv
import io
import json
import shlex
import time

import pytest

from seamless.cli.main import main
from seamless.client import BadMessage, SeamlessError, Tally, VmReport, VmStatus
from seamless.config.settings import VmSettings
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.idle.gist import OFF, WAITING, gist
from seamless.orchestrator.idle.visits import Monitor
from seamless.orchestrator.store.ledger import DAY, HOUR, KEPT_SECONDS, OTHERS, Ledger, Rates
from seamless.orchestrator.vms.advice import advise
from seamless.protocol.api import WakeReport
from seamless.protocol.codec import from_plain
from tests.unit.fake_fleet import GIB
from tests.unit.fake_service import TENANT, TENANT_NAME, call_as


@pytest.fixture
def run(host, monkeypatch, capsys):
    def run(command):
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(command))
        return ended.value.code, "".join(capsys.readouterr())

    monkeypatch.setenv("SEAMLESS_SOCKET", str(host.socket))
    return run


def ledger_of(host):
    return host.daemon.operations.savings.ledger


def test_a_parked_vms_memory_is_read_once_for_each_look_and_not_at_anothers_wake(host, monkeypatch):
    host.define("web", "parked")
    host.define("mail", "parked")
    books, read = host.daemon._bookkeeper, []
    monkeypatch.setattr(Cycle, "resident_bytes", lambda cycle: read.append(cycle.vm.name) or (5, 2))
    books.keep_up()
    books.notice(host.daemon.registry.get("mail"), WakeReport("a client", 0.1, "traffic", time.time()))
    books._catch_up()
    assert (read.count("web"), max(each.needed_bytes for each in ledger_of(host)._peaks.values())) == (1, 14)


def test_old_slots_are_merged_without_loss_and_then_dropped(tmp_path):
    ledger, now = Ledger(tmp_path / "history.db"), 1000 * DAY + 1234
    ledger.add_time("a", now - 3 * DAY, now, Rates(parked=True, saved_bytes=5))
    ledger.flush()
    before = ledger.sums("a", 0, HOUR)
    ledger.trim(now)
    assert ledger.sums("a", 0, HOUR) == before
    assert (sum(row[1] for row in before), sum(row[4] for row in before)) == (3 * DAY, 15 * DAY)
    assert len(ledger.sums("a", 0, 1)) < 3 * 144 * 0.6
    ledger.trim(now + KEPT_SECONDS + 2 * DAY)
    assert (ledger.sums("a", 0, HOUR), ledger.first_at("a")) == ([], None)


def test_a_scanner_cannot_fill_the_history(tmp_path):
    ledger = Ledger(tmp_path / "history.db")
    for number in range(100):
        ledger.tally("a", 0, "woken by", f"peer {number} {'x' * 500}", 1)
        if number >= 50:
            ledger.tally("a", 0, "woken by", "a timer", 2)
        ledger.flush()
    labels = ledger.tallies("a", 0)["woken by"]
    assert (len(labels), labels[OTHERS], labels["a timer"], max(map(len, labels))) == (9, 93, 100, 100)


def test_one_vms_history_is_found_without_reading_the_others(tmp_path):
    ledger, steps = Ledger(tmp_path / "history.db"), []
    for number in range(200):
        ledger.add_time(str(number), 0, 10 * HOUR, Rates(awake=True))
        for day in range(20):
            ledger.tally(str(number), day * DAY, "woken by", "a timer", 1)
    ledger.flush()
    ledger._database.set_progress_handler(lambda: steps.append(1), 100)
    assert (len(ledger.sums("7", 0, HOUR)), ledger.tallies("7", 0)["woken by"]) == (10, {"a timer": 20})
    assert len(steps) < 60


def test_a_damaged_history_costs_only_the_report(host):
    host.stop()
    for file in host.daemon.config.daemon.state_dir.glob("history.db*"):
        file.write_text("x" * 5000)
    host.start()
    host.define("web", "parked")
    with pytest.raises(SeamlessError, match="delete it to begin a new history"):
        host.client.report()
    assert host.client.wake("web").state == "running"


def test_it_sums_what_was_recorded_ranks_the_vms_and_outlasts_the_daemon(host):
    now = time.time()
    for name, rates in (
        ("small", Rates(parked=True, saved_bytes=GIB)),
        ("big", Rates(awake=True, would_park=True, would_save_bytes=4 * GIB)),
    ):
        host.define(name, "stopped")
        ledger_of(host).add_time(name, now - 10 * DAY, now, rates)
    host.stop()
    host.start()
    report = host.client.report(seconds=2 * DAY)
    seconds = report.until - report.since
    assert [each.name for each in report.vms] == ["big", "small"]
    assert 2 * DAY <= seconds < 2 * DAY + HOUR
    assert (report.saved_bytes, report.would_save_bytes) == pytest.approx((GIB, 4 * GIB), rel=1e-3)
    assert sum(each.seconds for each in report.periods) == pytest.approx(seconds)
    assert host.client.report(seconds=30 * DAY).since == pytest.approx(now - 10 * DAY)
    with pytest.raises(BadMessage, match="between 0 and 35 days"):
        host.client.report(seconds=36 * DAY)


def test_it_says_how_many_more_would_fit_from_the_most_that_were_awake(host):
    for name in ("a", "b"):
        host.define(name)
    assert host.client.report().more_vms == 0  # A moment says nothing.
    ledger_of(host).add_time("gone", time.time() - DAY, time.time(), Rates(parked=True, saved_bytes=GIB))
    host.client.park("a", strategy="disk")
    report = host.client.report()
    assert (report.most_awake, report.most_awake_bytes, report.more_vms) == (2, 2 * GIB, 6)
    assert (report.vms[0].state, report.saved_bytes) == ("gone", pytest.approx(GIB, rel=0.01))


def test_no_time_is_lost_between_a_wake_and_the_next_park(host):
    host.define("web", "parked")
    with host.daemon.operations.keep_awake("web", "a test"):  # A client's hold ends a moment after its block.
        time.sleep(0.2)
    host.client.park("web")
    report = host.client.report()
    assert report.vms[0].awake_seconds >= 0.2
    assert report.vms[0].awake_seconds + report.vms[0].parked_seconds <= report.until - report.since + 0.01


def test_a_history_that_hangs_holds_up_no_park_or_wake(host):
    host.define("web")
    with ledger_of(host)._lock:
        for _ in range(2):
            assert (host.client.park("web").state, host.client.wake("web").state) == ("parked", "running")


def test_the_first_releases_saving_is_shown_too():
    assert from_plain(VmStatus, {"name": "web", "state": "parked", "saved_bytes": 5}).freed_bytes == 5


def test_a_tenant_sees_only_their_own_and_nothing_of_the_host(host, monkeypatch):
    host.define("mine", owners=TENANT_NAME)
    host.define("other")
    call_as(monkeypatch, TENANT)
    report = host.client.report()
    assert ([each.name for each in report.vms], report.most_awake, report.most_awake_bytes) == (["mine"], 0, 0)
    with pytest.raises(SeamlessError, match="no VM named"):
        host.client.report("other")


def test_a_guests_text_stays_text(host, run):
    host.define("=web")
    ledger_of(host).add_wake("=web", time.time())
    ledger_of(host).tally("=web", time.time(), "woken by", '@cmd|"x",\x1b[2J', 1)
    (row,) = csv.DictReader(io.StringIO(run("report --csv")[1]))
    assert (row["name"], row["woken_by"][:10], "\x1b" in row["woken_by"]) == ("'=web", '\'@cmd|"x",', False)
    assert "\x1b" not in run("report")[1]
    assert json.loads(run("report --json")[1])["vms"][0]["advice"] == "seamless policy =web --observe-only"


@pytest.mark.parametrize(
    ("options", "cause"), [("--since 7", "unit"), ("--csv --json", "only one"), ("--html /nowhere/x", "cannot write")]
)
def test_bad_options_are_named(run, options, cause):
    status, text = run(f"report {options}")
    assert (bool(status), cause in text) == (True, True), text


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("TCP connection from 10.0.0.9 port 40000 to port 80", "TCP connection from 10.0.0.9 to port 80"),
        ("last used 2m5s ago, by CPU load of 34%; it parks after 15m without use", "CPU load"),
        ("last used just now, by disk traffic of 3 MiB/s; it parks after 15m without use", "disk traffic"),
        (
            "idle for 20m, but it must keep running for UDP traffic from port 514 to 10.0.0.9 port 9",
            "UDP traffic to 10.0.0.9 port 9",
        ),
        ("TCP data from port 80 to 10.0.0.9 port 40000", "TCP data from port 80 to 10.0.0.9"),
        ("TCP data from 10.0.0.9 port 443 to port 40000", "TCP data from 10.0.0.9 port 443"),
        ("input from 10.0.0.9 port 40000 on TCP port 22", "input from 10.0.0.9 on TCP port 22"),
        ("no use seen in 5s of watching; it parks after 15m without use", WAITING),
        ("the timer backup.timer is due in 8s", "the timer backup.timer is due soon"),
    ],
)
def test_like_causes_are_counted_together(text, wanted):
    assert gist(text) == wanted


MONITOR = Monitor("10.0.0.9", 80, 60, True)


@pytest.mark.parametrize(
    ("policy", "facts", "monitors", "changed"),
    [
        ({}, {}, (), {"observe_only": "true"}),
        ({"observe_only": "true"}, {"would_park_seconds": 50}, (), {"observe_only": "false", "idle_after": "15m"}),
        ({"idle_after": "1h"}, {"kept_awake_by": (Tally(WAITING, DAY),)}, (), {"idle_after": "5m"}),
        ({"idle_after": "1m", "strategy": "ram"}, {}, (), {"strategy": "swap"}),
        ({"idle_after": "1m"}, {"parked_seconds": 5 * DAY}, (), {"disk_after": "6h"}),
        (
            {"idle_after": "1m"},
            {"woken_by": (Tally("the timer it's$(x).timer is due", 99),)},
            (),
            {"skip_timers": "@housekeeping, it's$(x).timer"},
        ),
        (
            {"idle_after": "1m", "ignore_sources": "10.1.0.0/16", "probe_replies": "[{ port = 22 }]"},
            {},
            (MONITOR,),
            {"ignore_sources": "10.1.0.0/16, 10.0.0.9"},
        ),
    ],
)
def test_advice_can_be_pasted(host, run, policy, facts, monitors, changed):
    host.define("my web", **policy)
    settings = lambda: host.daemon.operations.policies.settings(host.daemon.registry.get("my web").vm)  # noqa: E731
    command, _ = advise(VmReport("my web", "host", "running", awake_seconds=DAY, **facts), settings(), "", monitors)
    assert run(command.removeprefix("seamless "))[0] == 0, command
    assert changed.items() <= host.client.policy("my web").effective.items()
    assert [each.port for each in settings().probe_replies] == [22, 80] * len(monitors)


def test_a_vm_that_cannot_park_is_sent_to_the_doctor():
    command, reason = advise(VmReport("web", "host", "running"), VmSettings(), "its memory is locked", ())
    assert (command, reason) == ("seamless doctor web", "it cannot be parked: its memory is locked")


def test_a_vm_that_has_only_just_begun_to_be_observed_is_told_to_wait():
    report = VmReport("web", "host", "running", awake_seconds=300, kept_awake_by=(Tally(OFF, 299), Tally(WAITING, 1)))
    settings = VmSettings(observe_only=True, idle_after_seconds=900)
    assert advise(report, settings, "", ()) == ("", "it has not yet been idle for 15m; look again later")
