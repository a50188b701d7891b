"""Traffic at every moment of a park and a wake."""

import collections
import contextlib
import random
import socket
import threading
import time

import pytest

from seamless.client import RolledBack
from seamless.lab import layout
from seamless.linux.programs import run
from seamless.network.hold import MOST_FRAMES
from tests.driving import ask, eventually
from tests.process.points import park_points, wake_points
from tests.process.traffic import NumberedTraffic


@pytest.mark.network
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("cycles", [30, pytest.param(200, marks=pytest.mark.long)])
def test_numbered_traffic_arrives_once_and_in_order(host, vm, cycles):
    vm.start_gateway("store.py", "epoll", "udp")
    vm.start_gateway("store.py", "threads", "udp", "port=7001", port=7001)
    vm.start_gateway("store.py", "epoll", "udp", "io_uring", "port=7002", port=7002)
    vm.park()  # On a Linux bridge, a tap's very first diversion can drop a frame; see docs/reference/guarantees.md.
    vm.wake()
    to_copies = NumberedTraffic(vm, seed=1, mean_gap_seconds=0.04, ports=(7000, 7001))
    to_a_guard = NumberedTraffic(vm, seed=2, mean_gap_seconds=5, ports=(7002,))
    chance, outcomes, points = random.Random(3), collections.Counter(), [*park_points("ram"), *wake_points("ram")]
    for cycle in range(cycles):
        # Each point in turn is drawn out, so that traffic falls into the middle of every step.
        host.arm(points[cycle % len(points)], 0.15)
        try:
            vm.api.park(vm.name)
            outcomes["parked"] += 1
        except RolledBack:
            outcomes["turned round"] += 1
        time.sleep(chance.uniform(0, 0.3))
        vm.wake()
    print(dict(outcomes), to_copies.check() + to_a_guard.check(), "messages")
    assert min(outcomes["parked"], outcomes["turned round"]) > 0
    assert not vm.events("hold_full") + vm.events("connections_lost") + vm.events("wake_failed")


@contextlib.contextmanager
def lagging_flow_cache():
    """As on a busy host, the switch's revalidators seldom get to run."""
    control, stop = layout.OVS_RUN / f"ovs-vswitchd.{layout.service_pid('ovs-vswitchd')}.ctl", threading.Event()

    def lag():
        while not stop.wait(0.01):
            run("ovs-appctl", "-t", str(control), "revalidator/pause")
            time.sleep(0.4)
            run("ovs-appctl", "-t", str(control), "revalidator/resume")

    thread = threading.Thread(target=lag)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_no_datagram_is_lost_while_the_switch_s_cached_flows_lag(vm):
    vm.start_gateway("store.py", "epoll", "udp")
    traffic = NumberedTraffic(vm, seed=5, mean_gap_seconds=0.02)
    with lagging_flow_cache():
        for _ in range(3):
            with contextlib.suppress(RolledBack):
                vm.api.park(vm.name)
            vm.wake()
    traffic.check()


def test_a_flood_fills_only_its_own_vms_hold(host, make_vm):
    flooded, other = make_vm(), make_vm()
    for vm in (flooded, other):
        vm.start_gateway("store.py", "epoll", "udp")
        vm.policy(copies="off")
        vm.park()
    host.arm("wake.resume", 3)
    flood = flooded.connect(7000, kind=socket.SOCK_DGRAM)
    for number in range(4 * MOST_FRAMES):
        flood.send(b"echo %d" % number)
        time.sleep(0.0005)
    assert ask(other.connect(7000), "ping") == "pong"
    assert flood.recv(100) == b"echo 0"
    eventually(lambda: flooded.events("hold_full"))
    assert not other.events("hold_full")
