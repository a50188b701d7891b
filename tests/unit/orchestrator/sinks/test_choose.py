"""Which gateways get a copy, and the reason for each guard."""

from dataclasses import replace
from ipaddress import ip_network

import pytest

from seamless.config.settings import MIB, VmSettings
from seamless.orchestrator.sinks.choose import MOST_COPIES, choose
from seamless.protocol.inventory import Firewall, Interface, Inventory, Process, Route
from seamless.protocol.nic import Nic
from seamless.protocol.state import MappedFile
from seamless.sink.cpu import cpu_obstacle
from tests.unit.samples import MONITOR, VM, VM_MAC, bound, connection, listener

NIC = Nic(VM_MAC.hex(":"), "vnet0", "br0", False)
ETH0 = Interface("eth0", 2, NIC.mac, 1500, (f"{VM}/24",), (), True)
HOST_FLAGS = ("sse4_2", "avx", "xsave", "xsavec")


def chosen(*sockets, process=None, settings=None, **guest):
    pids = sorted({pid for socket in sockets for pid in socket.pids})
    processes = tuple(replace(Process(pid, f"p{pid}", "app.service", MIB, ()), **process or {}) for pid in pids)
    inventory = replace(Inventory((ETH0,), sockets, processes, Firewall(), HOST_FLAGS, "", ()), **guest)
    return choose(inventory, [NIC], VmSettings(**settings or {}), HOST_FLAGS)


def test_connections_and_udp_ports_get_copies_and_connections_go_first():
    choice = chosen(bound(53, (5,)), listener(22, (7,)), connection(22, (8,)))
    assert [group.pids for group in choice.groups] == [(8,), (5,)]
    modes = {each.name: (each.mode, each.ports) for each in choice.gateways}
    assert modes == {"p5": ("copy", ("udp/53",)), "p7": ("guard", ("tcp/22",)), "p8": ("copy", ("tcp/22",))}


GUARDS = {
    "copies are off": (connection(22), {"settings": {"copies": "off"}}),
    "non-root owner": (connection(22), {"settings": {"owners": ("alice",)}}),
    "no cgroup v2 freezer": (connection(22), {"copy_obstacle": "no cgroup v2 freezer"}),
    "CPU lacks avx512f": (connection(22), {"cpu_flags": (*HOST_FLAGS, "avx512f")}),
    "watchdog": (connection(22), {"process": {"obstacle": "its systemd watchdog could fire"}}),
    "kernel TLS": (connection(22, obstacle="it uses kernel TLS"), {}),
    "has ended": (connection(22), {"processes": ()}),
    "matches 'p1*'": (connection(22), {"settings": {"guard_processes": ("p1*",)}}),
    "matches '*.service'": (connection(22), {"settings": {"guard_processes": ("*.service",)}}),
    "more than copy_max": (connection(22), {"process": {"private_bytes": 65 * MIB}}),
    "too large to send": (connection(22), {"process": {"files": (MappedFile("key", 600 * MIB, "", ()),)}}),
    "has a firewall": (bound(53), {"firewall": Firewall(filters=True)}),
    "DHCP client": (bound(68), {}),
    "only listens": (listener(80), {}),
    "PID 1 is never copied": (listener(22, (1,)), {}),
    "only the kernel": (listener(2049, ()), {}),
    "is closing": (replace(connection(22), state="transient"), {}),
    "ignored source": (connection(22, peer=MONITOR), {"settings": {"ignore_sources": (ip_network(MONITOR),)}}),
}


@pytest.mark.parametrize("reason", GUARDS)
def test_a_guard_has_its_reason_and_stays_in_the_plan(reason):
    socket, circumstances = GUARDS[reason]
    choice = chosen(socket, **circumstances)
    (gateway,) = choice.gateways
    assert (gateway.mode, choice.groups, choice.plan.sockets) == ("guard", (), (socket,))
    assert reason in gateway.reason


@pytest.mark.parametrize(
    "circumstances",
    [
        {"settings": {"owners": ("root", "@root")}},
        {"settings": {"owners": ("alice",), "copies": "on"}},
        {"firewall": Firewall(filters=True)},
        {"cpu_flags": (*HOST_FLAGS, "hypervisor")},
    ],
)
def test_what_is_no_obstacle(circumstances):
    assert len(chosen(connection(22), **circumstances).groups) == 1


def test_processes_that_share_sockets_through_others_are_one_group():
    sockets = [connection(1, (10, 11)), connection(2, (12, 13)), connection(3, (13, 11)), connection(4, (14,))]
    groups = [(group.pids, set(group.sockets)) for group in chosen(*sockets).groups]
    assert groups == [((10, 11, 12, 13), set(sockets[:3])), ((14,), {sockets[3]})]


def test_one_members_obstacle_guards_its_whole_group():
    members = (Process(1, "systemd", "", 0, (), "PID 1 is never copied"), Process(10, "app", "", 0, ()))
    (gateway,) = chosen(bound(53, (1, 10)), processes=members).gateways
    assert (gateway.mode, gateway.pids, gateway.reason) == ("guard", (1, 10), "PID 1 is never copied")


def test_a_udp_port_that_two_processes_bound_is_guarded():
    reasons = [each.reason for each in chosen(bound(53, (10,)), bound(53, (11,))).gateways]
    assert reasons == ["it shares its UDP port with another process"] * 2


def test_copies_and_their_connections_are_limited():
    choice = chosen(*(connection(22, (pid,), peer_port=pid) for pid in range(10, 11 + MOST_COPIES)))
    assert len(choice.groups) == MOST_COPIES
    assert "already has as many stand-in copies" in choice.gateways[-1].reason
    large = chosen(
        *(connection(22, (pid,), peer_port=pid) for pid in range(10, 80)), process={"private_bytes": 32 * MIB}
    )
    assert len(large.groups) == 64
    (busy,) = chosen(*(connection(22, peer_port=port) for port in range(1001))).gateways
    assert "more than 1000 connections" in busy.reason


def test_an_inner_bridge_stays_the_guests_and_its_published_ports_are_guards():
    inner = Interface(
        "docker0", 3, "02:42:00:00:00:01", 1500, ("172.17.0.1/16",), (Route("172.17.0.0/16", None, 0),), True
    )
    choice = chosen(
        connection(80, vm="172.17.0.1"), interfaces=(ETH0, inner), firewall=Firewall(True, True, ("tcp/80",))
    )
    assert (choice.interfaces, choice.plan.sink_addresses, choice.groups) == ((ETH0,), (VM,), ())
    assert {"172.17.0.0/16", "127.0.0.0/8", VM} <= set(choice.inward_networks)
    assert [(each.name, each.ports) for each in choice.gateways] == [("NAT", ("tcp/80",))]


def test_wider_registers_are_an_obstacle_only_with_plain_xsave():
    host = (*HOST_FLAGS, "avx512f")
    assert "no room" in cpu_obstacle(("avx", "xsave"), host)
    assert cpu_obstacle(("avx", "xsave", "xsavec"), host) == ""
