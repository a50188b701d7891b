"""Where a parked VM's packets go, and the rules that bring them to the gate."""

from ipaddress import ip_network

import pytest

from ryu_apps import rules
from seamless.guest_agent.firewall import published_ports
from seamless.network.frames import SYN, parse
from seamless.network.plan import Plan, Rules, Verdict
from seamless.protocol.inventory import Firewall
from tests.unit.samples import (
    BROADCAST,
    MONITOR,
    PEER,
    PEER6,
    VM,
    VM6,
    arp,
    bound,
    connection,
    ip,
    listener,
    ping,
    tagged,
    tcp,
    udp,
)

SINK, WAKE, DROP = Verdict.SINK, Verdict.WAKE, Verdict.DROP
ON_A_VLAN = "203.0.113.5"
SOCKETS = (listener(80), listener(443, address="::"), connection(22), bound(53))
FIREWALLS = (Firewall(), Firewall(filters=True), Firewall(forwards=True))
# The verdict under each of FIREWALLS.
CASES = {
    "listener": (tcp(80, flags=SYN), WAKE, WAKE, WAKE),
    "IPv4 to a dual-stack listener": (tcp(443, flags=SYN), WAKE, WAKE, WAKE),
    "IPv6 to an IPv4 listener": (tcp(80, flags=SYN, vm=VM6, peer=PEER6), SINK, DROP, SINK),
    "guarded connection": (tcp(22, b"x"), WAKE, WAKE, WAKE),
    "unknown connection": (tcp(22, b"x", peer_port=1), DROP, DROP, WAKE),
    "closed TCP port": (tcp(81, flags=SYN), SINK, DROP, SINK),
    "bound UDP port": (udp(53), WAKE, WAKE, WAKE),
    "closed UDP port": (udp(54), SINK, DROP, WAKE),
    "ping": (ping(), SINK, Verdict.ASK, SINK),
    "ARP": (arp(VM), SINK, SINK, SINK),
    "ARP for an address that the sink lacks": (tagged(arp(ON_A_VLAN)), WAKE, WAKE, WAKE),
    "ARP for a stranger on a VLAN": (tagged(arp(PEER)), DROP, DROP, DROP),
    "VLAN": (tagged(tcp(81, flags=SYN, vm=ON_A_VLAN)), WAKE, WAKE, WAKE),
    "another's address": (tcp(80, flags=SYN, vm="192.0.2.11"), DROP, DROP, WAKE),
    "fragment": (ip(17, bytes(16), fragment=0x2000), WAKE, WAKE, WAKE),
    "broadcast": (BROADCAST + udp(53)[6:], DROP, DROP, DROP),
    "ignored source": (tcp(80, flags=SYN, peer=MONITOR), DROP, DROP, DROP),
    "cut short": (tcp(80, flags=SYN)[:40], DROP, DROP, DROP),
}


def judge(frame, firewall, answered=()):
    plan = Plan((VM, VM6), (VM, VM6, ON_A_VLAN), SOCKETS, firewall)
    return Rules(plan, [ip_network(MONITOR)]).judge(parse(frame), answered)


@pytest.mark.parametrize("case", CASES)
def test_verdicts(case):
    frame, *expected = CASES[case]
    assert [judge(frame, firewall) for firewall in FIREWALLS] == expected


def test_what_the_vm_has_answered_is_known_to_be_open():
    assert judge(udp(54), Firewall(), {parse(udp(54)).inbound_flow()}) is WAKE


def test_published_ports_wake_and_malformed_ones_are_skipped():
    firewall = Firewall(published=("tcp/", "nonsense", "tcp/8000-8001", "udp/8002"))
    assert [judge(tcp(port, flags=SYN), firewall) for port in range(7999, 8003)] == [SINK, WAKE, WAKE, SINK]


@pytest.mark.parametrize(
    ("rule", "ports"),
    [
        ("-A DOCKER ! -i docker0 -p tcp -m tcp --dport 8080 -j DNAT --to-destination 172.17.0.2:80", ("tcp/8080",)),
        ("-A PREROUTING -p udp -m multiport --dports 53,60:70 -j REDIRECT", ("udp/53", "udp/60-70")),
        ("tcp dport { 80, 90-99 } dnat to 10.0.0.2", ("tcp/80", "tcp/90-99")),
        ("-A PREROUTING -p tcp ! --dport 22 -j DNAT --to 10.0.0.2", ("tcp/1-65535", "udp/1-65535")),
        ("ip daddr 192.0.2.10 dnat to 10.0.0.2", ("tcp/1-65535", "udp/1-65535")),
        ('chain dnat {\ntcp dport 22 accept comment "no dnat"', ()),
        ("-A PREROUTING -m addrtype --dst-type LOCAL -j NETAVARK-HOSTPORT-DNAT", ()),
        (":CNI-HOSTPORT-DNAT - [0:0]\n-A FORWARD -m conntrack --ctstate DNAT -j ACCEPT", ()),
        ("-A NETAVARK-DN-1D87 -p tcp -m tcp --dport 8080 -j DNAT --to-destination 10.88.0.2:80", ("tcp/8080",)),
        ("fib daddr type local jump NETAVARK-HOSTPORT-DNAT\nct status dnat accept\njump dnat", ()),
        ("tcp dport 8080 jump nv_2f25_dnat\ntcp dport 8080 dnat ip to 10.88.0.2:80", ("tcp/8080",)),
        ('udp dport 53 counter packets 0 bytes 0 xt target "DNAT"', ("udp/53",)),
        ("tcp dport 80 redirect", ("tcp/80",)),
    ],
)
def test_nat_rules_publish_ports(rule, ports):
    assert published_ports(rule) == ports


PORTS = rules.Diversion(vm_port=1, outer_port=2, inner_port=3, announcement=b"frame")


def test_a_diversion_captures_the_vm_before_it_moves_the_address_and_mutes_last():
    assert rules.divert(PORTS) == [rules.Capture(1, 3, True), rules.Teach(2, b"frame"), rules.Mute(1, True)]


def test_a_release_unmutes_the_vm_before_it_moves_the_address_back():
    assert rules.release(PORTS) == [rules.Mute(1, False), rules.Capture(1, 3, False), rules.Teach(1, b"frame")]
