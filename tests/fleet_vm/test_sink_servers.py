"""The client, the VM and the sink, each on a host of its own."""

import contextlib
import os
import signal
import socket
import time

import pytest

from seamless.lab import layout
from seamless.lab.clients import client_bytes_received
from seamless.linux.programs import run
from tests import victims
from tests.driving import ask, eventually, on_client
from tests.fleet_vm.hosts import HOST1, HOST2, cut_off
from tests.nftables import dropping
from tests.vm.real_vm import PATIENT, RealVm


def sinks(host):
    return victims.sinks(host.docker_host)


@contextlib.contextmanager
def narrow(*hosts):
    """Leave no room for VXLAN's header between two hosts."""
    for here, there in (hosts, hosts[::-1]):
        run("ip", "-n", here.netns, "route", "add", there.address, "dev", "mgmt", "mtu", "1400")
    try:
        yield
    finally:
        for here, there in (hosts, hosts[::-1]):
            run("ip", "-n", here.netns, "route", "delete", there.address)


@pytest.fixture(scope="module")
def store(fleet_lab):
    vm = RealVm(layout.VMS[0])
    with vm.opened:
        vm.start_unit("store", "epoll", "udp", port=7000)
        yield


@pytest.fixture(autouse=True)
def on_host2(vm):
    vm.policy(sink_servers="host2")
    yield
    vm.wake()
    eventually(lambda: not sinks(HOST2), 60)


def park_on_host2(vm):
    def parked_there():
        vm.wake()
        vm.park()
        return sinks(HOST2)

    eventually(parked_there, 60, lambda: vm.events("local_sink"))  # The last test's link may not be back yet.
    assert (sinks(HOST1), vm.status().sink_server) == ([], "host2")


def test_a_login_survives_with_its_copy_on_a_sink_server(vm):
    vm.policy(strategy="swap", owners="daemon")  # On its own host, a tenant's VM would get no copies.
    login = vm.login(*PATIENT)
    shell = login.run("KEPT=yes; echo $$ $KEPT $(tty)")
    with narrow(HOST1, HOST2):
        park_on_host2(vm)
        assert vm.gateway("sshd-session").mode == "copy", vm.status().gateways
        (received,) = client_bytes_received(22)
        assert " 0% packet loss" in on_client("ping", "-c2", "-i0.2", "-s1472", "-Mdo", vm.name)
        vm.stays_parked(5)
        assert client_bytes_received(22)[0] > received
        assert login.run("echo $$ $KEPT $(tty)") == shell
    vm.woke()


def test_a_cut_link_wakes_the_vm_and_the_old_sink_never_answers_again(store, vm):
    moved, still, datagrams = vm.connect(7000), vm.connect(7000), vm.connect(7000, kind=socket.SOCK_DGRAM)
    assert ask(still, "set colour white") == "stored"
    park_on_host2(vm)
    assert ask(moved, "set colour black") == "stored"
    sink = ("nsenter", f"--target={victims.sink_pid(HOST2.docker_host)}", "--net")
    with cut_off(HOST2):
        assert vm.woke() == "the link to its sink server host2 was lost"
        with pytest.raises(ConnectionResetError):
            moved.recv(1)
        assert ask(still, "get colour") == "white"
        assert len(vm.events("connections_lost")) == 1
        assert layout.VMS[0].ipv4 in run(*sink, "ip", "address")
    # The old sink is still there as the link comes back, with the VM's address and its own idea of the colour.
    deadline, number = time.monotonic() + 60, 0
    while sinks(HOST2):
        assert time.monotonic() < deadline
        datagrams.send(message := b"echo %d" % (number := number + 1))
        assert (datagrams.recv(100), ask(still, "get colour")) == (message, "white")
    datagrams.settimeout(0.5)
    with pytest.raises(TimeoutError):
        datagrams.recv(100)


@pytest.mark.long
def test_when_only_the_tunnel_is_cut_nothing_is_lost(store, vm):
    link = vm.connect(7000)
    park_on_host2(vm)
    assert ask(link, "set colour green") == "stored"
    with dropping(HOST2.netns, "udp dport 14789"):
        assert vm.woke() == "the link to its sink server host2 was lost"
        assert ask(link, "get colour") == "green"
        vm.park()
    assert (len(sinks(HOST1)), "open that UDP port" in vm.events("local_sink")[-1]) == (1, True)
    assert ask(link, "get colour") == "green"
    assert not vm.events("connections_lost")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.long
def test_a_restart_of_the_sink_server_loses_nothing(store, vm, ending):
    link = vm.connect(7000)
    park_on_host2(vm)
    assert ask(link, f"set signal {ending.name}") == "stored"
    os.kill(layout.service_pid("sink-server", HOST2), ending)
    vm.woke()
    assert ask(link, "get signal") == ending.name


@pytest.mark.long
def test_a_restart_of_the_daemon_loses_nothing(store, vm):
    link = vm.connect(7000)
    park_on_host2(vm)
    assert ask(link, "set colour blue") == "stored"
    os.kill(layout.service_pid("daemon"), signal.SIGKILL)
    assert ask(link, "get colour") == "blue"
    eventually(vm.answers)


@pytest.mark.long
def test_a_server_that_cannot_be_reached_is_passed_over(vm):
    vm.policy(sink_servers="host3:2222, host2")
    vm.login()
    park_on_host2(vm)
    assert [each.check for each in vm.api.examine(vm.name) if each.level == "warning"] == ["vm1 sink server host3:2222"]
    vm.wake()
    vm.policy(sink_servers="host3:2222", owners="daemon")
    vm.park()
    assert "cannot reach host3" in vm.events("local_sink")[-1]
    assert "non-root owner" in vm.gateway("sshd-session").reason
