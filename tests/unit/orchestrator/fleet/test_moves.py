"""Hot spots and drains."""

import time

import pytest

from seamless.cli.main import main
from seamless.client import Move, Refused, SeamlessError
from seamless.orchestrator.fleet import reception
from seamless.orchestrator.vms.policies import Author
from seamless.protocol.api import FleetHost
from seamless.protocol.peers import OPERATOR, Arrival
from tests.unit.fake_fleet import GIB, eventually, fleet_world


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(reception, "_LOOK_SECONDS", 0.01)
    with fleet_world(monkeypatch) as world:
        yield world


def crowded(world, **options):
    a = world.host("a", total_bytes=GIB * 3 // 2, **options)
    a.define("web", "parked", idle_after="1h")
    a.define("other")
    return a


def offer(source, destination, name, **overrides):
    peer = source.daemon.fleet.peer(FleetHost(destination.name, destination.name), OPERATOR, 5)
    return peer.receive(name, Arrival(source.name, name, GIB, overrides, {}))


def test_a_wake_on_a_full_host_ends_on_the_roomiest_with_the_policy(world):
    a = crowded(world, rest='[[vm]]\nmatch = "web"\nowners = "alice"\nsink_servers = "near-a"')
    _b, c = world.host("b", 2 * GIB), world.host("c", 4 * GIB)
    world.host("closed", takes_vms=False)
    world.settle()
    a.daemon.operations.policy("web", {"max_park": "1d"}, Author("alice", is_tenant=True))
    assert a.client.wake("web").state == "running"
    eventually(lambda: a.events("migrated") and c.events("arrived"))
    assert list(c.daemon.host.journal.history("web").terms.changes) == ["max_park"]
    assert "512 MiB short of memory; it moved to c" in a.events("migrated")[0]
    world.settle()
    assert a.client.policy("web").overrides == {"idle_after": "1h", "owners": "alice", "max_park": "1d"}
    assert (list(a.domains), a.stored_policy("web")) == (["other"], {})


@pytest.mark.parametrize("calm", ["room", "switched off"])
def test_a_vm_stays_if_there_is_room_or_hot_spots_are_off(world, calm):
    a = crowded(world, fleet="hot_spots = false" if calm == "switched off" else "")
    a.total_bytes += GIB * (calm == "room")
    world.host("b")
    world.settle()
    a.client.wake("web")
    time.sleep(0.2)
    assert ("web" in a.domains, a.events("migration_failed")) == (True, [])


def test_a_failed_migration_leaves_the_vm_running_and_the_destination_as_it_was(world):
    def fail(_name, _destination):
        raise SeamlessError("Unsafe migration")

    a, b = crowded(world), world.host("b")
    a.during_migration = fail
    world.settle()
    a.client.wake("web")
    eventually(lambda: a.events("migration_failed") and b.daemon.fleet.reception.is_idle())
    assert "stays here: b: Unsafe migration" in a.events("migration_failed")[0]
    assert (b.daemon.operations.room_bytes(), b.stored_policy("web")) == (8 * GIB, {})
    assert a.client.policy("web").overrides == {"idle_after": "1h"}
    assert a.client.park("web").state == "parked"


def test_two_sources_cannot_both_have_the_last_room(world):
    a, b, c = world.host("a"), world.host("b"), world.host("c", GIB * 3 // 2)
    with offer(a, c, "one"), pytest.raises(Refused, match="512 MiB of room"), offer(b, c, "two"):
        pytest.fail("the room was promised twice")
    eventually(c.daemon.fleet.reception.is_idle)
    with offer(b, c, "two") as landing:
        assert landing.uri == "test://c"


def test_the_policy_waits_for_a_vm_whose_source_hung_up(world):
    a, b = world.host("a"), world.host("b")
    with offer(a, b, "web", owners="alice"):
        b.define("web", "paused")
    time.sleep(0.1)
    assert not b.daemon.fleet.reception.is_idle()
    b.domains["web"].state = "running"
    eventually(b.daemon.fleet.reception.is_idle)
    assert (b.daemon.operations.owners("web"), b.events("arrived")) == (("alice",), ["it came from a"])


@pytest.mark.parametrize(
    ("state", "uuid", "destination"), [("stopped", "web", "b"), ("stopped", "other", "c"), ("running", "web", "c")]
)
def test_only_the_vms_own_stopped_definition_is_replaced(world, state, uuid, destination):
    a, b, _c = world.host("a"), world.host("b"), world.host("c", 2 * GIB)
    a.define("web")
    b.define("web", state, uuid=uuid)
    world.settle()
    assert a.client.drain("a").moves == (Move("web", destination),)
    assert len(b.events("arrival_refused")) == (destination == "c")


def test_no_park_starts_during_a_migration_and_a_new_policy_follows(world):
    def meddle(name, _destination):
        with pytest.raises(Refused, match="its migration to b"):
            a.client.park(name)
        a.client.policy(name, {"max_park": "8h", "idle_after": None})

    a, b = world.host("a"), world.host("b")
    a.define("web", idle_after="1h")
    a.during_migration = meddle
    world.settle()
    assert a.client.drain("a").moves == (Move("web", "b"),)
    assert b.client.policy("web").overrides == {"max_park": "8h"}


def test_a_drain_from_another_host_wakes_one_vm_at_a_time(world):
    a, b = world.host("a", GIB), world.host("b")
    for name, state in (("p1", "parked"), ("p2", "parked"), ("up", "running"), ("off", "stopped")):
        a.define(name, state)
    world.settle()
    drained = b.client.drain("a")
    assert drained.moves == (Move("up", "b"), Move("p1", "b"), Move("p2", "b"))
    assert (list(a.domains), a.most_used_bytes) == (["off"], GIB)


def test_a_drained_host_takes_no_vm_until_undone_even_after_a_restart(world):
    a, b = world.host("a"), world.host("b")
    assert a.client.drain("a").draining
    a.stop()
    a.start()
    with pytest.raises(Refused, match="being drained"), offer(b, a, "web"):
        pytest.fail("it took a VM")
    eventually(lambda: [host.draining for host in b.client.fleet().hosts] == [True, False])
    assert not b.client.drain("a", undo=True).draining
    with offer(b, a, "web") as landing:
        assert landing.uri == "test://a"


def test_what_cannot_move_stays_as_it_is_and_fails_the_command(world, monkeypatch, capsys):
    a, _b = world.host("a"), world.host("b", 2 * GIB)
    a.define("big", "parked", memory_bytes=4 * GIB)
    a.define("held")
    a.define("small")
    world.settle()
    monkeypatch.setenv("SEAMLESS_SOCKET", str(a.socket))
    with a.client.keep_awake("held", "a backup"), pytest.raises(SystemExit, match="1"):
        main(["drain", "a"])
    out, err = capsys.readouterr()
    assert "small moved to b" in out and "still runs 2" in out
    assert "held stays on a: it is kept awake for a backup" in err and "has 4096 MiB of room" in err
    assert a.client.status("big").state == "parked"
    with pytest.raises(Refused, match="no live host of the fleet is named 'z'"):
        a.client.drain("z")


def test_a_vm_with_the_uuid_of_one_that_is_here_is_refused(world):
    a, b = world.host("a"), world.host("b")
    b.define("bobs", "parked", uuid="alices", owners="bob")
    with pytest.raises(Refused, match="declines"), offer(a, b, "alices", owners="alice"):
        pytest.fail("it took the VM")
    assert (b.client.status("bobs").state, b.stored_policy("alices")) == ("parked", {"owners": "bob"})


def test_a_vm_whose_settings_cannot_be_read_here_is_refused(world):
    a, b = world.host("a"), world.host("b")
    with pytest.raises(Refused, match="copies: "), offer(a, b, "web", copies="sometimes"):
        pytest.fail("it took the VM")
