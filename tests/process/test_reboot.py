"""A reboot, as the daemon meets it: its taps and sinks are gone, and its records are from another boot."""

import contextlib
import sqlite3

import pytest

from seamless.lab import layout, network
from seamless.linux.programs import ProgramFailed, run
from tests.driving import ask, eventually, on_client

pytestmark = pytest.mark.network


def reboot(host, vm):
    host.stop()
    for name in run(*layout.on_host(), "ls", "/sys/class/net").split():
        if name.startswith(("slo-", "sli-")):
            run(*layout.on_host(), "ip", "link", "delete", name)
    with contextlib.closing(sqlite3.connect(host.journal)) as journal, journal:
        journal.execute("UPDATE parks SET value = json_set(value, '$.boot_id', 'another')")
    host.start()
    eventually(lambda: vm.events("kept"), 30, lambda: list(vm.api.events(vm.name)))
    on_client("ip", "neighbour", "flush", "all")


def look_for_absent(address):
    """As the machines of any network do all the time."""
    with pytest.raises(ProgramFailed):
        run(*network.inside(layout.CLIENT_NETNS), "ping", "-c1", "-W1", address)


@pytest.mark.parametrize("has_agent", [True, False])
def test_a_parked_vm_comes_back_parked_and_a_quiet_connection_goes_on(host, vm, has_agent):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    assert ask(link, "ping") == "pong"
    if not has_agent:
        vm.lose_channel()
    vm.park()
    ping = ("ping", "-c2", "-i0.3", "-W3", vm.station.ipv4)
    on_client("ip", "neighbour", "flush", "all")
    on_client(*ping)  # A guest without the agent is asked, and its answers are kept.
    look_for_absent("198.18.0.222")
    assert [(each.name, each.state) for each in host.api.prepare_reboot()] == [(vm.name, "parked")]
    assert (vm.status().strategy, vm.status().sink_bytes) == ("disk", 0)
    reboot(host, vm)
    assert " 0% packet loss" in on_client(*ping)
    look_for_absent("198.18.0.223")
    look_for_absent("2001:2::223")
    vm.stays_parked()
    assert ask(link, "ping") == "pong"
    assert "port 7000" in vm.woke()


def test_its_alarm_still_rings(host, vm):
    vm.policy(max_park="12s")
    vm.park()
    host.api.prepare_reboot()
    reboot(host, vm)
    assert "max_park" in vm.woke()
