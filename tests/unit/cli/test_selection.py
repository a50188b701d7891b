"""Patterns and `--all`, against the daemons of a fleet of two hosts."""

import json

import pytest

from seamless.cli.main import main
from tests.unit.fake_fleet import fleet_world
from tests.unit.fake_service import TENANT, TENANT_NAME, call_as


@pytest.fixture
def world(monkeypatch):
    with fleet_world(monkeypatch) as world:
        yield world


@pytest.fixture
def host(world, monkeypatch):
    host = world.host("a")
    for name, state in (("web1", "running"), ("web2", "running"), ("web3", "stopped"), ("db", "running")):
        host.define(name, state)
    monkeypatch.setenv("SEAMLESS_SOCKET", str(host.socket))
    monkeypatch.setenv("SEAMLESS_CONFIG", str(host.config))
    return host


@pytest.fixture
def run(host, capsys):
    def run(command):
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        return ended.value.code, capsys.readouterr().out

    return run


def names(outcome):
    assert outcome[0] == 0
    return sorted(json.loads(line)["name"] for line in outcome[1].splitlines())


def parked(host):
    return sorted(vm.name for vm in host.client.statuses() if vm.state == "parked")


def test_a_pattern_takes_each_vm_once_and_leaves_out_the_stopped(host, run):
    assert names(run("park web* web? web1 --json")) == parked(host) == ["web1", "web2"]
    assert names(run("wake *1 d* --json")) == ["web1"]
    assert run("wake d*") == (0, "No VM that matches is parked.\n")
    assert names(run("park --all --json")) == parked(host) == ["db", "web1", "web2"]


@pytest.mark.parametrize("command", ["park", "wake", "policy"])
def test_a_pattern_that_matches_nothing_fails_and_the_rest_goes_on(run, command):
    status, out = run(f"{command} mail* db --json")
    failed, done = map(json.loads, out.splitlines())
    assert (status, failed["error"]["kind"], done["name"]) == (1, "unknown_vm", "db")
    assert "matches 'mail*'" in failed["error"]["message"]


def test_a_name_is_no_pattern_and_reaches_another_host(world, host, run):
    other = world.host("b")
    host.define("web[1]")
    other.define("web[2]")
    other.define("mail")
    world.settle()
    assert run("park web[1] web[2] mail")[0] == 0
    assert (parked(host), parked(other)) == (["web[1]"], ["mail", "web[2]"])


def test_patterns_work_while_the_directory_is_down(world, host, run):
    world.store.down = True
    assert names(run("park web* --json")) == ["web1", "web2"]


def test_a_tenants_pattern_sees_only_their_vms(host, run, monkeypatch):
    host.client.policy("web2", {"owners": TENANT_NAME})
    call_as(monkeypatch, TENANT)
    assert names(run("park * --json")) == names(run("policy --all --json")) == ["web2"]
    assert run("park d*")[0] == 1


def test_policy_of_several(host, run):
    status, out = run("policy web* --idle-after 1h")
    assert (status, sorted(out.splitlines())) == (0, [f"web{n}: idle_after is now 1h." for n in (1, 2, 3)])
    rows = {line.split()[0]: line.split()[1:] for line in run("policy --all")[1].splitlines()}
    assert (rows["web3"][0], rows["web3"][-1], rows["db"][0], rows["db"][-1]) == ("1h", "idle_after=1h", "off", "-")


def test_policy_warns_that_an_observed_vm_will_not_park(run):
    run("policy db --observe-only")
    assert "db is only observed" in run("policy db --idle-after 1h")[1]
    assert "observed" not in run("policy db --idle-after 1h --no-observe-only")[1]
