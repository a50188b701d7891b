"""A guest that is seen only from outside. The gate asks its kernel, and needs no sink."""

import contextlib
import socket
import time

import pytest

from seamless.lab import layout, network
from seamless.lab.clients import client_socket
from seamless.linux.programs import ProgramFailed, run
from seamless.network.replies import solicited_group
from tests.driving import ask, eventually, probe_often, says
from tests.nftables import dropping
from tests.victims import sinks

CLIENT = network.inside(layout.CLIENT_NETNS)


@pytest.fixture
def bare(vm):
    vm.lose_channel()
    return vm


def pings(address):
    run(*CLIENT, "ip", "neighbour", "flush", "all")
    with contextlib.suppress(ProgramFailed):
        return bool(run(*CLIENT, "ping", "-c1", "-W3", address))
    return False


def waits_for(vm, cause, parks=1):
    """It is not paused meanwhile."""
    says(vm, cause)
    time.sleep(3)
    assert (vm.is_paused(), len(vm.events("parked"))) == (False, parks)


@pytest.mark.network
def test_it_parks_with_no_sink_answers_ping_and_wakes_on_a_connection(bare):
    bare.run("ip address add 198.18.0.222/24 dev eth0")
    bare.start_gateway("store.py", "epoll")
    status = bare.park()
    assert (status.guest, status.sink_bytes, len(status.caveats)) == ("none", 0, 2)
    assert sinks() == []
    addresses = (bare.station.ipv4, bare.station.ipv6, "198.18.0.222")
    assert all(map(pings, addresses))
    bare.stays_parked()
    with dropping(bare.namespace, "icmp type echo-request"):  # Now the gate answers by itself.
        assert all(map(pings, addresses))
    assert not pings("198.18.0.223")
    bare.stays_parked()
    assert ask(bare.connect(7000), "set colour red") == "stored"
    assert bare.woke().startswith("TCP connection from 198.18.0.2")


def test_a_ping_that_its_firewall_drops_stays_unanswered(bare):
    with dropping(bare.namespace, "icmp type echo-request"):
        bare.park()
        assert not pings(bare.station.ipv4)
        assert not pings(bare.station.ipv4)
        assert pings(bare.station.ipv6)
        bare.stays_parked()


@pytest.mark.parametrize("is_filtered", [False, True])
def test_a_scan_of_closed_ports_leaves_it_parked(bare, is_filtered):
    bare.start_gateway("store.py", "epoll")
    with dropping(bare.namespace, "tcp dport != 7000" if is_filtered else "tcp dport 1"):
        bare.park()
        for kind, ports in ((socket.SOCK_STREAM, range(2000, 2600)), (socket.SOCK_DGRAM, range(2000, 2020))):
            for port in ports:
                with client_socket(bare.station.ipv4, kind) as link, contextlib.suppress(OSError):
                    link.settimeout(0.002)
                    link.connect((bare.station.ipv4, port))
                    link.send(b"?")
        time.sleep(1)
        bare.stays_parked()
        with pytest.raises(TimeoutError if is_filtered else ConnectionRefusedError):
            bare.connect(2000, prepare=lambda link: link.settimeout(2))
        assert ask(bare.connect(7000), "set colour red") == "stored"
    bare.woke()


def test_a_datagram_is_answered_and_wakes_it(bare):
    bare.start_gateway("store.py", "epoll", "udp")
    bare.park()
    datagrams = bare.connect(7000, kind=socket.SOCK_DGRAM)
    datagrams.send(b"ping")
    assert datagrams.recv(100)
    eventually(lambda: bare.events("woke"))
    assert "UDP data from 198.18.0.2" in bare.events("woke")[0]


def test_probes_of_a_connection_that_the_gate_has_never_seen_are_answered(bare):
    bare.start_gateway("store.py", "epoll")
    link = bare.connect(7000)
    assert ask(link, "set colour red") == "stored"
    bare.park()
    probe_often(link)
    time.sleep(4)
    bare.stays_parked()
    assert ask(link, "get colour") == "red"
    assert bare.woke().startswith("TCP data from 198.18.0.2")


@pytest.mark.parametrize("guest", ["bare", "a tenant's"])
def test_a_guarded_logins_keepalives_are_no_wake_and_a_key_is(vm, guest):
    vm.lose_channel() if guest == "bare" else vm.policy(owners="nobody")
    vm.start_sshd()
    login = vm.login("-oServerAliveInterval=1", "-oServerAliveCountMax=4")
    shell = login.run("echo $$")
    time.sleep(1)
    vm.park()
    time.sleep(8)
    vm.stays_parked()
    assert login.run("echo $$") == shell
    assert vm.woke().startswith("TCP data from 198.18.0.2")


def test_a_key_that_is_not_echoed_wakes_it(bare):
    bare.start_sshd()
    login = bare.login()
    login.type("echo asking$?; read -s word; sleep 1; echo got $word\n")
    login.expect(b"asking0")
    time.sleep(1)
    bare.park()
    login.type("x")
    assert bare.woke().startswith("TCP data")
    login.type("\n")
    login.expect(b"got x")


def test_it_is_parked_by_policy_but_not_over_a_request_that_waits(bare):
    bare.start_gateway("waits.py")
    bare.policy(idle_after="3s", observe_only="true")
    eventually(lambda: bare.events("would_park"), 30, lambda: bare.api.why(bare.name))
    bare.policy(observe_only="false")
    eventually(lambda: bare.events("parked"), 30, lambda: bare.api.why(bare.name))
    bare.policy(backoff_max="0")
    bare.wake()
    eventually(lambda: "watching" in bare.api.why(bare.name).reason)
    link = bare.connect(7000)
    link.sendall(b"slow\n")
    waits_for(bare, "an answer to the request from 198.18.0.2")
    bare.run("touch /tmp/go")
    assert link.recv(100) == b"done\n"
    eventually(lambda: len(bare.events("parked")) == 2, 30, lambda: bare.api.why(bare.name))


def test_a_request_that_comes_just_before_the_gate_turns_the_park_round(bare, host):
    bare.start_gateway("waits.py")
    host.arm("park.guest.before", 2)
    bare.policy(idle_after="2s")
    eventually(lambda: host.fired("park.guest.before"))
    bare.connect(7000).sendall(b"slow\n")
    assert "to port 7000" in eventually(lambda: bare.events("turned_round"))[0]
    assert not bare.events("parked")


@pytest.mark.parametrize(("has_agent", "mld_version"), [(False, 1), (False, 2), (True, 1)])
def test_a_switch_that_snoops_keeps_hearing_of_its_groups(host, make_vm, has_agent, mld_version):
    ip = ("ip", "-n", layout.HOST_NETNS, "link")
    quick = "mcast_query_interval 50 mcast_startup_query_interval 50 mcast_query_response_interval 20"
    options = f"{quick} mcast_membership_interval 200 mcast_querier 1 mcast_mld_version {mld_version}"
    run(*ip, "add", "snooper", "up", "type", "bridge", *options.split())
    try:
        run(*network.inside(layout.HOST_NETNS), "sysctl", "-w", "net.ipv6.conf.snooper.disable_ipv6=0")
        vm = make_vm("bridge", "snooper")
        if not has_agent:
            vm.lose_channel()
        listing = (*network.inside(layout.HOST_NETNS), "bridge", "mdb", "show")
        member = f"port {vm.port} grp {solicited_group(vm.station.ipv6)}"
        eventually(lambda: not run("ip", "-n", layout.HOST_NETNS, "address", "show", "snooper", "tentative"))
        time.sleep(1)  # The guest goes over to the version of the first query that it hears.
        eventually(lambda: member in run(*listing))
        assert vm.park().sink_bytes == 0
        time.sleep(4)
        assert member in run(*listing)
        host.stop()
        host.start()
        time.sleep(4)
        assert member in run(*listing)
        vm.stays_parked()
    finally:
        run(*ip, "delete", "snooper")


def test_its_clock_falls_behind_only_so_far_and_then_it_waits_for_a_time_server(bare):
    bare.policy(max_clock_lag="3s", short_park="1s")
    bare.api.park(bare.name)
    says(bare, "a time server to correct its clock, which parks have put back by")
    parks = len(bare.events("parked"))  # A slow park leaves part of the 3 s for another.
    waits_for(bare, "a time server", parks)
    ask_time = "import socket, time; socket.socket(type=2).sendto(bytes(40) + {}.to_bytes(8), ('198.18.0.2', 123))"
    bare.run(f'python3 -c "{ask_time.format("(int(time.time() - 5 + 2208988800) << 32)")}"')
    waits_for(bare, "a time server", parks)
    bare.run(f'python3 -c "{ask_time.format("int((time.time() + 2208988800) * 2**32)")}"')
    eventually(lambda: len(bare.events("parked")) > parks, 30, lambda: bare.api.why(bare.name))
    bare.policy(max_clock_lag="off")
    eventually(lambda: bare.status().state == "parked")


def test_wake_on_lan_wakes_it(bare):
    bare.park()
    with client_socket(bare.station.ipv4, socket.SOCK_DGRAM) as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        link.sendto(b"\xff" * 6 + bytes(6) * 16, ("198.18.0.255", 9))
        bare.stays_parked(0.5)
        link.sendto(b"\xff" * 6 + bytes.fromhex(bare.station.mac.replace(":", "")) * 16, ("198.18.0.255", 9))
    assert bare.woke() == "Wake-on-LAN from 198.18.0.2"


def test_it_stays_parked_and_reachable_through_a_restart_of_the_daemon(bare, host):
    bare.start_gateway("store.py", "epoll")
    bare.park()
    host.stop()
    host.start()
    assert pings(bare.station.ipv4)
    bare.stays_parked()
    assert ask(bare.connect(7000), "set colour red") == "stored"


def test_on_disk_it_learns_its_addresses_in_one_wake(bare):
    bare.start_gateway("store.py", "epoll")
    bare.park(strategy="disk")
    assert pings(bare.station.ipv4)
    eventually(lambda: len(bare.events("parked")) == 2, 30, lambda: bare.api.why(bare.name))
    assert pings(bare.station.ipv4)
    assert not pings("198.18.0.223")
    assert (bare.status().strategy, len(bare.events("woke"))) == ("disk", 1)
    assert ask(bare.connect(7000), "set colour red") == "stored"


def test_a_guest_whose_agent_has_died_is_parked_without_it_until_it_is_back(vm):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    vm.run("echo 5 > /run/restart-seconds; kill -9 $(cat /run/agent.pid)")
    assert vm.park().guest == "none"
    assert ask(link, "set colour red") == "stored"
    eventually(lambda: vm.api.park(vm.name, dry_run=True).guest == "agent")
    assert vm.park().guest == "agent"
