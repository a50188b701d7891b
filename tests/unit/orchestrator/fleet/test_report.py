"""`seamless report --fleet`."""

import csv
import io
import json
import threading
import time

import pytest

from seamless.cli.main import main
from seamless.client import Refused
from seamless.client.links import LocalLink, Unreachable
from seamless.orchestrator.api import server as api
from seamless.orchestrator.api.access import Credentials
from seamless.orchestrator.fleet import peer
from seamless.orchestrator.store.ledger import DAY, HOUR, Rates
from tests.unit.fake_fleet import GIB, fleet_world
from tests.unit.fake_service import PATIENCE_SECONDS, TENANT, TENANT_NAME


@pytest.fixture
def world(monkeypatch):
    """Host a has saved 1 GiB for four days, b 2 GiB for one, and c has no VM."""
    with fleet_world(monkeypatch) as world:
        a, b, _ = map(world.host, "abc")
        for host, name, days, saved_bytes in ((a, "web", 4, GIB), (b, "db", 1, 2 * GIB)):
            host.define(name, owners=TENANT_NAME * (name == "db"))
            now, ledger = time.time(), host.daemon.operations.savings.ledger
            ledger.add_time(name, now - days * DAY, now, Rates(parked=True, saved_bytes=saved_bytes))
        world.settle()
        yield world


@pytest.fixture
def run(world, monkeypatch, capsys):
    def run(*options):
        with pytest.raises(SystemExit) as ended:
            main(["report", "--fleet", *map(str, options)])
        printed = capsys.readouterr()
        assert not ended.value.code, printed
        return printed

    monkeypatch.setenv("SEAMLESS_SOCKET", str(world.hosts["a"].socket))
    return run


def names(report):
    return [f"{vm.host}/{vm.name}" for vm in report.vms]


@pytest.mark.parametrize("asked", "abc")
def test_any_host_adds_up_histories_of_different_lengths(world, asked):
    report = world.hosts[asked].client.report(fleet=True)
    assert (names(report), report.problems) == (["a/web", "b/db"], ())
    assert (report.most_awake, report.most_awake_bytes) == (2, 2 * GIB)
    assert report.more_vms == sum(host.client.report().more_vms for host in world.hosts.values()) > 0
    assert report.saved_bytes == pytest.approx(1.5 * GIB, rel=0.01)
    assert sum(each.seconds for each in report.periods) == pytest.approx(report.until - report.since)
    means = [each.saved_byte_seconds / each.seconds for each in report.periods]
    assert (means[1], means[-2]) == pytest.approx((GIB, 3 * GIB), rel=0.01)


def test_the_span_reaches_every_host(world):
    report = world.hosts["a"].client.report(seconds=HOUR, fleet=True)
    assert report.until - report.since < 2 * HOUR
    assert report.saved_bytes == pytest.approx(3 * GIB, rel=0.01)


def test_every_format_names_each_vms_host(run):
    text = run().out
    assert all(each in text for each in ("a/web", "b/db", "db on b: ")), text
    assert [vm["host"] for vm in json.loads(run("--json").out)["vms"]] == ["a", "b"]
    assert [row["host"] for row in csv.DictReader(io.StringIO(run("--csv").out))] == ["a", "b"]


def test_a_host_that_does_not_answer_is_left_out_with_a_warning_in_every_format(world, run, tmp_path):
    world.hosts["b"].socket.unlink()
    for options in ((), ("--json",), ("--csv",), ("--html", tmp_path / "page.html")):
        assert "warning: b is left out: the fleet's host b does not answer" in run(*options).err
    report = json.loads(run("--json").out)
    assert ([vm["name"] for vm in report["vms"]], len(report["problems"])) == (["web"], 1)
    assert "Incomplete: b is left out" in (tmp_path / "page.html").read_text()


def test_silent_hosts_are_waited_for_together(world, monkeypatch):
    both_asked = threading.Barrier(2, timeout=PATIENCE_SECONDS)

    class Silent(LocalLink):
        def open(self):
            both_asked.wait()
            raise Unreachable("timed out")

    monkeypatch.setattr(peer, "SshLink", lambda *_: Silent())
    report = world.hosts["a"].client.report(fleet=True)
    assert (names(report), [each[:13] for each in report.problems]) == (["a/web"], ["b is left out", "c is left out"])


def test_without_the_directory_the_asked_host_still_reports(world):
    world.store.down = True
    report = world.hosts["a"].client.report(fleet=True)
    assert names(report) == ["a/web"]
    assert report.problems == ("the other hosts are left out: the fleet's directory does not answer",)


def test_a_tenant_gets_their_own_vms_and_nothing_of_the_hosts(world, monkeypatch):
    a, root = world.hosts["a"], Credentials(0, frozenset())
    monkeypatch.setattr(api, "peer_credentials", lambda end: TENANT if end.getsockname() == str(a.socket) else root)
    world.hosts["c"].socket.unlink()
    report = a.client.report(fleet=True)
    assert (names(report), report.problems) == (["b/db"], ("a host is left out",))
    assert (report.most_awake, report.most_awake_bytes, report.more_vms) == (0, 0, 0)
    assert report.saved_bytes == pytest.approx(2 * GIB, rel=0.01)


def test_a_host_in_no_fleet_says_so(world):
    with pytest.raises(Refused, match="in no fleet"):
        world.host("alone", fleet=None).client.report(fleet=True)
