"""The directory's upkeep, and commands for VMs on other hosts."""

import json
import threading
import time

import pytest

from seamless.cli.main import main
from seamless.client import Refused, SeamlessError, UnknownVm, Unreachable
from seamless.orchestrator.api import server as api
from seamless.orchestrator.api.access import Credentials
from seamless.orchestrator.fleet.directory import Directory, HostRecord
from seamless.orchestrator.fleet.membership import Membership
from seamless.orchestrator.fleet.publisher import Publisher
from seamless.protocol.api import FleetHost, FleetVm
from seamless.protocol.codec import to_plain
from seamless.protocol.peers import OPERATOR, Arrival
from tests.unit.fake_fleet import GIB, MemoryStore, eventually, fleet_world
from tests.unit.fake_service import MIB, TENANT, TENANT_GROUP, TENANT_NAME, call_as


@pytest.fixture
def world(monkeypatch):
    with fleet_world(monkeypatch) as world:
        yield world


@pytest.fixture
def hosts(world):
    return world.host("a"), world.host("b")


def tenant_on(monkeypatch, host):
    """Whoever calls this host is a tenant. Its own calls to the others are root's."""
    root = Credentials(0, frozenset())
    monkeypatch.setattr(api, "peer_credentials", lambda end: TENANT if end.getsockname() == str(host.socket) else root)


def test_every_command_reaches_a_vm_on_another_host(world, hosts):
    a, b = hosts
    b.define("web")
    world.settle()
    steps = []
    assert a.client.park("web", progress=steps.append).state == b.client.status("web").state == "parked"
    assert [step.step for step in steps] == ["check", "pause"]
    assert a.client.why("web").reason == "it was asked to park"
    assert a.client.policy("web", {"idle_after": "1h"}).overrides == b.stored_policy("web") != {}
    assert a.client.wake("web").state == a.client.status("web").state == "running"
    assert a.client.statuses() == []


@pytest.mark.parametrize("owner", [TENANT_NAME, TENANT_GROUP])
def test_a_tenant_has_the_same_rights_from_any_host(world, hosts, monkeypatch, owner):
    a, b = hosts
    b.define("mine", owners=owner)
    b.define("theirs", owners="somebody")
    a.define("mine", owners="somebody")
    world.settle()
    tenant_on(monkeypatch, a)
    assert (a.client.park("mine").state, a.domains["mine"].state) == ("parked", "running")
    fleet = a.client.fleet()
    assert (fleet.hosts, [(vm.name, vm.host) for vm in fleet.vms]) == ((), [("mine", "b")])
    with pytest.raises(Refused, match="may not change 'sink_servers'"):
        a.client.policy("mine", {"sink_servers": "b"})
    with pytest.raises(UnknownVm) as refusal:
        a.client.status("theirs")
    assert str(refusal.value) == str(UnknownVm.named("theirs"))
    with pytest.raises(Refused, match="only the host's operator may drain"):
        a.client.drain("b")


def test_the_far_host_decides_who_owns_a_vm(world, hosts, monkeypatch):
    a, b = hosts
    b.define("web", owners=TENANT_NAME)
    world.settle()
    monkeypatch.setattr(world.store, "write", lambda *_: None)  # behind the directory's back
    b.client.policy("web", {"owners": None})
    tenant_on(monkeypatch, a)
    assert [vm.name for vm in a.client.fleet().vms] == ["web"]
    with pytest.raises(UnknownVm):
        a.client.park("web")


def test_only_an_operator_may_name_another_caller(hosts, monkeypatch):
    a, b = hosts
    b.define("web")
    call_as(monkeypatch, TENANT)
    with pytest.raises(Refused, match="on behalf of"):
        a.daemon.fleet.peer(FleetHost("b", "b"), OPERATOR, 5).park("web")
    with pytest.raises(Refused, match="may send a VM here"):
        b.client._call("receive", vm="new", arrival=to_plain(Arrival("a", "u", 1, {}, {})))


def test_a_name_means_the_local_vm_then_the_one_that_runs(world, hosts):
    (a, b), c = hosts, world.host("c")
    a.define("web", "stopped", memory_bytes=GIB)
    b.define("web", "parked", memory_bytes=2 * GIB)
    world.settle()
    assert [host.client.status("web").memory_bytes for host in (a, b, c)] == [2 * GIB] * 3
    a.define("web", memory_bytes=GIB)
    world.settle()
    assert [host.client.status("web").memory_bytes for host in (a, b)] == [GIB, 2 * GIB]
    with pytest.raises(Refused, match=r"2 hosts have a VM named 'web' \(a, b\)"):
        c.client.wake("web")


def test_a_peer_that_is_away_does_not_look_like_our_own_daemon(world, hosts):
    a, b = hosts
    b.define("web")
    world.settle()
    b.stop()
    with pytest.raises(SeamlessError, match="host b does not answer") as failure:
        a.client.status("web")
    assert not isinstance(failure.value, Unreachable)


def test_a_host_with_a_hundred_quiet_vms_asks_and_writes_nothing(world):
    a = world.host("a", total_bytes=200 * GIB)
    for number in range(100):
        a.define(f"vm{number}")
    world.settle()
    time.sleep(0.05)
    a.libvirt_calls, world.store.written = 0, []
    time.sleep(0.1)
    assert (a.libvirt_calls, world.store.written) == (0, [])
    a.client.park("vm7")
    del a.domains["vm8"]
    a.on_change("vm8")
    world.settle()
    assert set(world.store.written) == {"/seamless/vms/vm7/a", "/seamless/vms/vm8/a", "/seamless/hosts/a"}


def test_a_drift_in_size_is_written_once_it_adds_up():
    store, vms = MemoryStore(), {}
    directory = Directory(store, "/p")
    publisher = Publisher(directory, lambda: HostRecord(FleetHost("a", "a"), "1"), lambda: vms, print)
    shown = []
    for resident_mib in (500, 560, 620):
        vms["web"] = FleetVm("web", "a", "running", GIB, resident_mib * MIB)
        publisher.tick()
        shown.append(directory.find("web")[0].resident_bytes // MIB)
    assert shown == [500, 500, 620]


def test_a_restart_replaces_what_the_host_published(world):
    a = world.host("a")
    a.define("kept")
    a.define("gone")
    world.settle()
    a.stop()
    del a.domains["gone"]
    a.start()
    world.settle()
    assert (len(world.store.leases), a.events("directory_lost")) == (1, [])


def test_a_second_host_of_one_name_is_kept_out(world):
    a = world.host("a")
    world.settle()
    events, twin = [], HostRecord(FleetHost("a", "elsewhere"), "another")
    publisher = Publisher(a.daemon.fleet.directory, lambda: twin, dict, lambda _kind, text: events.append(text))
    publisher.tick()
    publisher.tick()
    assert ["another host is in the fleet as 'a'" in text for text in events] == [True]
    assert [host.address for host in a.client.fleet().hosts] == ["a"]


@pytest.mark.parametrize("value", [b"", b"[]", b'{"version":1}', b'{"version":2,"name":"x","host":"z","state":"?"}'])
def test_a_value_that_cannot_be_read_hides_no_other(world, value):
    a = world.host("a")
    a.define("web")
    world.settle()
    world.store.write({"/seamless/vms/web/z": value}, 0)
    assert [vm.host for vm in a.client.fleet().vms] == ["a"]


def test_a_hung_directory_is_not_on_the_path_of_a_park_or_wake(world, monkeypatch):
    a, hung, over = world.host("a"), threading.Event(), threading.Event()
    a.define("web")
    world.settle()
    monkeypatch.setattr(world.store, "_answer", lambda: hung.set() or over.wait())
    try:
        assert a.client.park("web").state == "parked"
        eventually(hung.is_set)
        assert a.client.wake("web").state == "running"
    finally:
        over.set()


@pytest.mark.parametrize(("line", "warned"), [("hot_spots = false", False), ('prefix = "/other"', True)])
def test_a_reload_says_what_needs_a_restart(world, monkeypatch, caplog, line, warned):
    monkeypatch.setattr("seamless.orchestrator.daemon.configure_logging", lambda *_: None)
    a = world.host("a")
    a.config.write_text(a.config.read_text() + line)
    a.client.reload()
    assert ("under [fleet] take effect" in caplog.text) == warned


def test_a_damaged_membership_takes_no_vm(tmp_path):
    (path := tmp_path / "fleet.json").write_text("{")
    assert Membership(path).draining


def test_the_fleet_as_a_table_and_as_json(world, hosts, monkeypatch, capsys):
    def status(*options):
        with pytest.raises(SystemExit) as ended:
            main(["status", "--fleet", *options])
        return ended.value.code, capsys.readouterr().out

    hosts[1].define("web", "parked")
    world.settle()
    monkeypatch.setenv("SEAMLESS_SOCKET", str(hosts[0].socket))
    rows = [" ".join(line.split()) for line in status()[1].splitlines()]
    assert {"b open 8192 MiB 8192 MiB 1", "web b parked 1024 MiB 0 MiB 1024 MiB"} < set(rows)
    assert [(vm["name"], vm["host"]) for vm in json.loads(status("--json")[1])["vms"]] == [("web", "b")]
    assert status("web")[0] == 2


def test_a_host_in_no_fleet_says_so(world):
    alone = world.host("alone", fleet=None)
    for call in (alone.client.fleet, lambda: alone.client.drain("alone")):
        with pytest.raises(Refused, match=r"add a \[fleet\] table"):
            call()
