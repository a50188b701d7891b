"""Keep-alives off SSH's port for a guest with no agent: over TCP as RDP's, and over UDP as a VPN's."""

import socket
import time

import pytest

from tests.driving import eventually

pytestmark = pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["tcp", "udp"])


@pytest.fixture
def link(vm, kind):
    vm.lose_channel()
    vm.policy(keepalive_min_interval="1s")
    vm.start_gateway("store.py", "epoll", "udp")
    return vm.connect(7000, kind=kind)


def say(link, line):
    link.send(line.encode() + b"\n" * (link.type == socket.SOCK_STREAM))
    return link.recv(100).decode().strip()


def beat(link, times):
    for _ in range(times):
        time.sleep(1.5)
        assert say(link, "ping") == "pong"


def only_data_wakes(vm, link):
    beat(link, 4)
    eventually(vm.is_paused, 10, vm.status)
    vm.stays_parked(1.5)
    assert say(link, "set colour red") == "stored"
    assert " data from 198.18.0.2" in vm.woke()


def test_a_rhythm_that_the_watch_saw_is_no_wake_and_data_is(vm, link):
    vm.policy(idle_after="1h")
    eventually(lambda: "watching" in vm.api.why(vm.name).reason)
    beat(link, 3)
    vm.park()
    only_data_wakes(vm, link)


def test_a_rhythm_that_nobody_saw_costs_one_wake(vm, link):
    vm.park()
    beat(link, 1)
    vm.woke()
    vm.park()
    only_data_wakes(vm, link)


def test_data_of_a_keepalives_size_wakes_it_by_being_out_of_step(vm, link):
    vm.park()
    beat(link, 1)
    vm.woke()
    vm.policy(keepalive_min_interval="3s")
    vm.park()
    time.sleep(3)
    assert say(link, "ping") == "pong"
    eventually(vm.is_paused, 10, vm.status)
    vm.stays_parked()
    assert say(link, "ping") == "pong"
    assert " data from 198.18.0.2" in vm.woke()
