"""The directory on a real etcd."""

import contextlib
import signal
import time
from dataclasses import replace

import paramiko
import pytest

from seamless.client import SeamlessError
from seamless.lab.etcd import Etcd, free_loopback_address
from seamless.orchestrator.fleet import member
from seamless.orchestrator.fleet.directory import Directory, HostRecord
from seamless.orchestrator.fleet.publisher import Publisher
from seamless.orchestrator.fleet.store import DirectoryDown, Store
from seamless.protocol.api import FleetHost, FleetVm, Move
from tests.unit.client.test_ssh import Server, trust
from tests.unit.fake_fleet import eventually, fleet_world

RECORD = HostRecord(FleetHost("a", "a"), "instance")


def vms_named(*names):
    return {name: FleetVm(name, "a", "running") for name in names}


@contextlib.contextmanager
def stopped(etcd):
    etcd.stop()
    yield
    etcd.start()


@contextlib.contextmanager
def silent(etcd):
    """As behind a partition, requests get no answer."""
    etcd.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        etcd.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("outage", [stopped, silent])
def test_without_etcd_a_host_works_on_and_the_directory_catches_up(etcd, prefix, monkeypatch, outage):
    monkeypatch.setattr(member, "Store", lambda settings: Store(settings, timeout_seconds=0.5))
    with fleet_world(monkeypatch, f'{etcd.toml()}prefix = "{prefix}-{outage.__name__}"') as world:
        a, b = world.host("a"), world.host("b")
        for name, state in (("web", "running"), ("db", "parked"), ("gone", "running"), ("off", "stopped")):
            a.define(name, state)
        world.settle()
        with outage(etcd):
            assert (a.client.park("web").state, a.client.wake("db").state) == ("parked", "running")
            assert a.client.status("off").state == "stopped"
            del a.domains["gone"]
            a.on_change("gone")
            with pytest.raises(SeamlessError, match=r"no VM named 'web' on this host, and .* does not answer"):
                b.client.status("web")
            eventually(lambda: a.events("directory_lost"))
        world.settle()
        eventually(lambda: a.events("directory_back"))
        assert {vm.name: vm.state for vm in b.client.fleet().vms} == {
            "web": "parked",
            "db": "running",
            "off": "stopped",
        }


def test_a_dead_host_leaves_with_its_vms_and_can_come_back(etcd, prefix):
    directory = Directory(Store(etcd.settings("a")), prefix)
    publisher = Publisher(directory, lambda: RECORD, lambda: vms_named("web"), print, lease_seconds=1)
    for _ in range(6):
        publisher.tick()
        time.sleep(0.25)
    assert (directory.hosts(), len(directory.find("web"))) == ([RECORD.host], 1)
    eventually(lambda: not directory.hosts())
    assert directory.find("web") == []
    publisher.tick()
    assert (directory.host("a"), len(directory.find("web"))) == (RECORD.host, 1)


def test_names_do_not_run_into_each_other_across_pages(etcd, prefix):
    directory, odd = Directory(Store(etcd.settings("a")), prefix), ("web", "web/a", "web-1", "web0", "wéb ☃", "%2F")
    vms = vms_named(*odd, *(f"vm{number}" for number in range(2100)))
    directory.join(RECORD, vms, 60)
    assert sorted(vm.name for vm in directory.vms()) == sorted(vms)
    assert [directory.find(name) for name in odd] == [[vms[name]] for name in odd]
    assert list(Directory(directory.store, prefix[:-1]).vms()) == []


def test_a_member_that_is_down_is_passed_over(etcd, prefix):
    settings = replace(etcd.settings("a"), etcd=(f"https://{free_loopback_address()}", etcd.url))
    directory = Directory(Store(settings), prefix)
    directory.join(RECORD, {}, 60)
    assert directory.hosts() == [RECORD.host]


def test_both_sides_refuse_a_strangers_certificate(etcd, tmp_path, monkeypatch):
    stranger, settings = Etcd(tmp_path, "127.0.0.1:1"), etcd.settings("a")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(etcd.ca))
    assert Store(settings).get("/absent") is None
    for changes, cause in (
        ({"ca": stranger.ca}, "certificate verify failed"),
        ({"certificate": stranger.certificate, "key": stranger.key}, "does not answer"),
        ({"certificate": None, "key": None}, "does not answer"),
        ({"key": tmp_path / "absent.key"}, "absent.key"),
    ):
        with pytest.raises(DirectoryDown, match=cause):
            Store(replace(settings, **changes)).get("/absent")


def test_peers_meet_over_ssh_with_verified_host_keys(etcd, prefix, monkeypatch):
    with fleet_world(monkeypatch, f'{etcd.toml()}prefix = "{prefix}"', ssh=True) as world:
        server = Server(key := paramiko.ECDSAKey.generate(), world.folder / "b/api.sock")
        with server.listener:
            key.write_private_key_file(str(world.folder / "id"))
            a, b = world.host("a"), world.host("b", fleet=f'address = "fleet@127.0.0.1:{server.port}"')
            a.define("web", idle_after="1h")
            b.define("db")
            world.settle()
            with pytest.raises(SeamlessError, match="not in known_hosts"):
                a.client.park("db")
            trust(world.folder, (server.name, server.host_keys[0]))
            assert a.client.park("db").state == "parked"
            assert a.client.drain("a").moves == (Move("web", "b"),)
            eventually(lambda: b.events("arrived"))
            assert (b.client.policy("web").overrides, server.logins) == ({"idle_after": "1h"}, ["fleet"] * 2)
