"""Commands from any host, and hosts that do without etcd."""

import contextlib
import json
import os
import signal

import pytest

from seamless.client import SeamlessError
from seamless.lab import fleet, layout
from tests.driving import eventually
from tests.fleet_vm.hosts import HOST1, HOST2, HOST3, api
from tests.nftables import dropping
from tests.users import OWNER, STRANGER, run_as
from tests.vm.real_vm import seamless


def listed():
    with contextlib.suppress(SeamlessError):
        found = api(HOST3).fleet()
        return [host.name for host in found.hosts], [(vm.name, vm.host, vm.state) for vm in found.vms]


def await_listing(state):
    eventually(lambda: listed() == (["host1", "host2", "host3"], [("vm1", "host1", state)]), 60, listed)


def test_any_host_lists_and_parks_a_vm_under_the_same_ownership(vm):
    vm.policy(owners="nobody")
    await_listing("running")
    eventually(lambda: api(HOST3).fleet().vms[0].owners == ("nobody",))
    shown = json.loads(seamless("status", "--fleet", "--json", host=HOST2).stdout)
    assert [(each["name"], each["host"]) for each in shown["vms"]] == [("vm1", "host1")]

    status, refusal = run_as(HOST2.socket, STRANGER, "park", "vm1")
    assert (status, refusal) == (1, run_as(HOST2.socket, STRANGER, "park", "vm9")[1].replace("vm9", "vm1"))
    assert "vm1" not in run_as(HOST2.socket, STRANGER, "status", "--fleet")[1]
    assert not vm.is_paused()
    assert run_as(HOST2.socket, OWNER, "park", "vm1")[0] == 0
    assert vm.is_paused()
    await_listing("parked")
    assert run_as(HOST3.socket, OWNER, "policy", "vm1", "--set", "copies=on")[0] == 1
    assert seamless("wake", "vm1", host=HOST3).returncode == 0
    assert not vm.is_paused()


@contextlib.contextmanager
def etcd_stopped():
    os.kill(layout.service_pid("etcd"), signal.SIGKILL)
    try:
        yield
    finally:
        fleet.start_etcd()


@pytest.mark.parametrize(
    "outage", [etcd_stopped, lambda: dropping(layout.FABRIC_NETNS, "tcp dport 2379")], ids=["stopped", "partitioned"]
)
def test_without_etcd_a_host_parks_and_wakes_and_the_directory_catches_up(vm, outage):
    await_listing("running")
    with outage():
        vm.park()
        assert vm.get().startswith("HTTP/1.1 200 OK")
        vm.woke()
        vm.park()
        refusal = seamless("status", "--fleet", host=HOST1)
        assert (refusal.returncode, "etcd" in refusal.stderr) == (1, True)
    await_listing("parked")
