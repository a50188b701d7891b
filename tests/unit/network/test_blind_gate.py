"""The gate of a guest that nothing is known of, and its renewal of that guest's lease."""

import itertools
import struct
from ipaddress import ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamless.network import dhcp, exchanges, offers, questions, renewals, replies
from seamless.network.exchanges import KeepaliveLimits
from seamless.network.frames import ACK, PSH, SYN, Kind, ip_packet, parse
from seamless.network.gate import Gate
from seamless.network.lore import Lessons
from seamless.network.plan import Plan, Rules
from seamless.protocol import codec
from seamless.protocol.inventory import Firewall
from tests.unit.samples import PEER, PEER6, PEER_MAC, VM, VM6, VM_MAC, ping, tcp, udp

ASKED = replies.neighbour_request(b"\xff" * 6, PEER_MAC, VM, PEER)


class Bench:
    mac = VM_MAC

    def __init__(self, only=()):
        self.vm, self.network, self.activity, self.upkeep = [], [], [], []
        self.to_vm, self.to_network = self.vm.append, self.network.append
        rules = Rules(Plan((), (), (), Firewall(True, True), is_blind=True), (), only)
        limits = KeepaliveLimits((22,), 128, 10)
        self.gate = Gate(rules, self.activity.append, lambda _: None, self.upkeep.append, None, limits)
        assert self.gate.sleep()

    def arrive(self, *frames):
        for frame in frames:
            self.gate.from_network(self, frame)

    def guest_answers(self):
        """As a kernel with one address does."""
        frames, self.vm[:] = list(self.vm), []
        for packet in map(parse, frames):
            if packet.kind is Kind.NEIGHBOUR and packet.destination == VM:
                self.gate.from_vm(self, replies.neighbour_reply(packet, VM_MAC, False))

    def guest_reports(self, group):
        record = struct.pack("!BBH", 2, 0, 0) + dhcp.packed(group)
        report = ip_packet(58, "fe80::1", "ff02::16", struct.pack("!B5xH", 143, 1) + record, 1, alerts_routers=True)
        self.gate.from_vm(self, b"\x33\x33\0\0\0\x16" + VM_MAC + report)

    def restarted(self):
        """The next daemon's, with what the journal keeps."""
        bench = Bench()
        bench.gate.lore.learn(codec.unpack(Lessons, codec.pack(self.gate.lessons())))
        return bench

    def run(self):
        self.gate.run_briefly()
        for _ in range(5):
            self.guest_answers()
            if self.gate.sleep():
                return True
        return False


@pytest.fixture
def bench():
    return Bench()


def test_one_brief_run_settles_a_whole_block_of_addresses(bench):
    bench.arrive(replies.neighbour_request(b"\xff" * 6, PEER_MAC, "192.0.2.50", PEER))
    assert bench.run()
    bench.upkeep.clear(), bench.network.clear()
    bench.arrive(replies.neighbour_request(b"\xff" * 6, PEER_MAC, "192.0.2.51", PEER), ASKED)
    assert ([parse(each).source for each in bench.network], bench.upkeep, bench.activity) == ([VM], [], [])


def test_a_guest_that_was_only_slow_is_asked_again(bench, monkeypatch):
    monkeypatch.setattr(questions, "_MARKER_SECONDS", 0)
    monkeypatch.setattr(questions, "_UNPROVED_SECONDS", 0)
    bench.arrive(ASKED)
    bench.gate.run_briefly()
    assert bench.gate.sleep()
    bench.arrive(ASKED)
    assert len(bench.upkeep) == 2


def test_the_silence_of_a_guest_that_owes_its_marker_proves_nothing(bench, monkeypatch):
    bench.arrive(ASKED)
    assert bench.run()
    monkeypatch.setattr(questions, "_SLOW_SECONDS", 0)
    bench.arrive(ping())
    bench.gate.run_briefly()
    assert bench.gate.sleep()
    assert (bench.gate.guards.doubt, bench.gate.lore.pings) == (f"ping packet from {PEER}", {})


def test_a_question_that_comes_after_the_marker_is_asked_again(bench):
    bench.arrive(ping())
    bench.gate.run_briefly()
    assert not bench.gate.sleep()
    bench.arrive(late := tcp(80, flags=SYN))
    bench.guest_answers()
    assert bench.gate.sleep()
    bench.gate.run_briefly()
    assert (bench.vm, len(bench.upkeep)) == ([late], 2)


def test_a_datagram_that_the_guest_takes_without_a_word_is_a_doubt(bench):
    bench.arrive(udp(514))
    assert bench.run()
    assert "to port 514" in bench.gate.guards.doubt


@pytest.mark.parametrize(("answers", "is_use"), [((28,), False), ((52,), True), ((28, 28), True)])
def test_a_keepalive_has_one_answer_that_is_shorter(bench, answers, is_use):
    bench.arrive(tcp(22, bytes(52), ACK | PSH))
    assert (len(bench.upkeep), bench.gate.may_be_used()) == (1, True)
    bench.gate.run_briefly()
    assert not bench.gate.sleep()
    for number, size in enumerate(answers):
        bench.gate.from_vm(bench, tcp(22, bytes(size), ACK | PSH, seq=5000 + number * size, out=True))
    assert bool(bench.activity) == is_use


def test_a_guest_that_must_first_find_its_client_gets_the_late_answer(bench, monkeypatch):
    bench.arrive(ping())
    bench.gate.run_briefly()
    seeking = replies.neighbour_request(b"\xff" * 6, VM_MAC, PEER, VM)
    bench.gate.from_vm(bench, seeking)
    assert not bench.run()
    monkeypatch.setattr(questions, "_NEIGHBOUR_SECONDS", 0)
    assert bench.gate.sleep()
    bench.arrive(found := replies.neighbour_reply(parse(seeking), PEER_MAC, False))
    bench.gate.run_briefly()
    assert (len(bench.upkeep), bench.vm) == (2, [found])
    assert not bench.gate.sleep()


def test_a_keepalive_whose_peer_misses_the_last_answer_wakes_it(bench, monkeypatch):
    monkeypatch.setattr(exchanges, "_CROSSING_SECONDS", -1)
    bench.arrive(question := tcp(22, bytes(52), ACK | PSH, ack=5000))
    bench.gate.run_briefly()
    bench.gate.from_vm(bench, tcp(22, bytes(28), ACK | PSH, seq=5000, out=True))
    assert bench.activity == []
    bench.arrive(question)
    assert len(bench.activity) == 1


@pytest.mark.parametrize("since", ["nothing", "a refusal", "silence"])
def test_a_datagram_is_a_question_unless_its_flow_was_last_answered(bench, since):
    lore, datagram = bench.gate.lore, parse(udp(1194))
    lore.overhear(datagram, True, -100)
    lore.overhear(parse(udp(1194, out=True)), False, -100)
    if since == "a refusal":
        bench.gate.from_vm(bench, replies.refusal(datagram))
    elif since == "silence":
        lore.overhear(datagram, True, -50)
    bench.arrive(udp(1194, bytes(500)))
    assert (len(bench.activity), len(bench.upkeep)) == ((1, 0) if since == "nothing" else (0, 1))


def test_one_refusal_is_no_scan(bench):
    bench.arrive(closed := udp(137))
    bench.gate.run_briefly()
    bench.gate.from_vm(bench, replies.refusal(parse(closed)))
    assert (bench.gate.sleep(), bench.gate.guards.doubt) == (True, "")
    bench.arrive(udp(53))
    assert bench.run()
    assert "to port 53" in bench.gate.guards.doubt


def test_no_brief_run_overfills_the_tap(bench):
    bench.arrive(*(replies.neighbour_request(b"\xff" * 6, PEER_MAC, f"10.0.{block}.1", PEER) for block in range(256)))
    bench.gate.run_briefly()
    assert len(bench.vm) < 1000


def test_strangers_can_neither_ask_nor_wake_on_lan():
    bench = Bench([ip_network("10.0.0.0/8")])
    bench.arrive(ping(), tcp(80, flags=SYN), udp(9, b"\xff" * 6 + VM_MAC * 16))
    assert (bench.upkeep, bench.activity) == ([], [])


@pytest.mark.parametrize("daemon", [lambda bench: bench, Bench.restarted], ids=["same", "next"])
def test_a_querier_hears_of_the_guests_groups_and_other_addresses_are_not_asked_about(bench, daemon):
    bench.guest_reports(group := replies.solicited_group(VM6))
    bench = daemon(bench)
    bench.network.clear()
    bench.arrive(replies.group_query(b"\x33\x33\0\0\0\1", PEER_MAC))
    assert [parse(each).destination for each in bench.network] == [group]
    bench.arrive(replies.neighbour_request(VM_MAC, PEER_MAC, PEER6))
    assert bench.upkeep == []
    bench.arrive(replies.neighbour_request(VM_MAC, PEER_MAC, VM6))
    assert len(bench.upkeep) == 1


@pytest.mark.parametrize("has_ipv6", [True, False])
def test_the_pause_waits_a_moment_for_the_report_of_its_groups(bench, monkeypatch, has_ipv6):
    monkeypatch.setattr(questions, "_REPORT_SECONDS", 60)
    bench.guest_reports(replies.solicited_group(PEER6))  # in an earlier park
    bench.gate.survey([bench], ())
    assert not bench.gate.sleep()
    if has_ipv6:
        bench.guest_reports(replies.solicited_group(VM6))
    else:
        monkeypatch.setattr(questions, "_REPORT_SECONDS", 0)
    assert bench.gate.sleep()


def test_a_report_in_mldv1_is_repeated_to_a_querier_but_rules_out_no_address(bench):
    bench.gate.from_vm(bench, replies.group_report(VM_MAC, "fe80::1", group := replies.solicited_group(VM6)))
    bench = bench.restarted()
    bench.arrive(replies.group_query(b"\x33\x33\0\0\0\1", PEER_MAC), replies.neighbour_request(VM_MAC, PEER_MAC, PEER6))
    assert ([parse(each).destination for each in bench.network], len(bench.upkeep)) == ([group], 1)


def test_a_querier_hears_of_each_of_many_groups(bench):
    groups = {replies.solicited_group(f"2001:db8:1::a:{number:x}") for number in range(1000)}
    for group in groups:
        bench.guest_reports(group)
    bench.network.clear()
    bench.arrive(replies.group_query(b"\x33\x33\0\0\0\1", PEER_MAC))
    assert {parse(each).destination for each in bench.network} == groups


@pytest.mark.parametrize("is_member", [True, False])
def test_a_query_for_one_group_hears_of_no_other(bench, is_member):
    group, other = (replies.solicited_group(f"2001:db8:1::a:{number}") for number in (1, 2))
    for each in (group, other) if is_member else (other,):
        bench.guest_reports(each)
    bench.network.clear()
    bench.arrive(replies.group_query(b"\x33\x33\0\0\0\1", PEER_MAC)[:-20] + dhcp.packed(group) + bytes(4))
    assert [parse(each).destination for each in bench.network] == [group] * is_member


def test_a_guest_with_more_groups_than_are_kept_is_asked(bench):
    for address in (VM6, *(f"2001:db8:1::a:{number:x}" for number in range(5000))):
        bench.guest_reports(replies.solicited_group(address))
    bench.arrive(replies.neighbour_request(VM_MAC, PEER_MAC, VM6))
    assert len(bench.upkeep) == 1


@pytest.mark.parametrize(("count", "answered", "asked"), [(300, 1, 0), (5000, 0, 1)])
def test_a_guest_with_many_addresses_stays_reachable_at_its_first(bench, count, answered, asked):
    bench.arrive(ASKED)
    assert bench.run()
    for address in itertools.islice(ip_network("10.0.0.0/8").hosts(), count):
        request = parse(replies.neighbour_request(VM_MAC, PEER_MAC, str(address), PEER))
        bench.gate.from_vm(bench, replies.neighbour_reply(request, VM_MAC, False))
    bench = bench.restarted()
    bench.arrive(ASKED)
    assert (len(bench.network), len(bench.upkeep)) == (answered, asked)


def test_an_address_that_only_its_keepalives_show_is_confirmed_and_renewed(bench):
    bench.arrive(tcp(22, b"x" * 52, ACK | PSH))
    bench.gate.run_briefly()
    for _ in range(3):
        bench.gate.from_vm(bench, tcp(22, out=True))
    assert [parse(each).kind for each in bench.vm] == [Kind.TCP, Kind.NEIGHBOUR]
    bench.guest_answers()
    bench.network.clear()
    bench.gate.renew_leases([bench], pytest.fail)
    assert [dhcp.requested_lease(parse(each)).address for each in bench.network] == [VM]


def test_a_lease_is_renewed_as_the_guest_asked_for_it_and_a_failure_is_told(bench, monkeypatch):
    own = dhcp.Lease(VM_MAC.hex(":"), VM, dhcp.identity(b"\xffduid", "web1"))
    bench.gate.from_vm(bench, dhcp.renewal(VM_MAC, own, 1))
    bench.arrive(ASKED)
    bench.run()
    failures = []
    bench.gate.renew_leases([bench], failures.append)
    request = parse(bench.network[-1])
    assert dhcp.requested_lease(request) == own
    granted = request.payload[:240] + b"\x35\1\5\x33\4" + (3600).to_bytes(4) + b"\xff"
    bench.arrive(udp(68, granted))
    assert (round(bench.gate.renew_leases([bench], failures.append)), bench.activity) == (1200, [])
    monkeypatch.setattr(renewals, "_FIRST_RETRY_SECONDS", 0)
    bench.gate.lore.renew_at.clear()
    for _ in range(10):
        bench.gate.renew_leases([bench], failures.append)
    assert failures == [f"no DHCP server renews its lease of {VM}; the daemon keeps trying"]


def test_a_ping_is_answered_against_its_firewall_only_while_a_server_may_be_checking(bench, monkeypatch):
    request = dhcp.renewal(PEER_MAC, dhcp.Lease("", PEER), 1)
    discovery = request.replace(b"\x35\1\3", b"\x35\1\1")

    def answers(*frames):
        bench.network.clear()
        bench.arrive(*frames)
        return len(bench.network)

    bench.arrive(ASKED, ping())
    assert bench.run()
    assert (answers(request, ping()), answers(discovery, ping()), answers(ping(vm="192.0.2.11"))) == (0, 1, 0)
    assert answers(discovery, ping(peer="203.0.113.9")) == 0  # It has only a router's word that the address is there.
    with monkeypatch.context() as later:
        later.setattr(offers, "_CHECK_SECONDS", 0)
        assert answers(ping()) == 0
    bench.gate.lore.note_lease(dhcp.Lease(VM_MAC.hex(":"), VM))
    assert answers(discovery, ping()) == 0


SAMPLES = (
    *(ASKED, ping(), ping(vm=VM6, peer=PEER6), udp(53), tcp(22, b"x" * 52), tcp(80, flags=SYN | ACK, out=True)),
    *(replies.neighbour_request(VM_MAC, PEER_MAC, VM6), replies.group_query(VM_MAC, PEER_MAC)),
    dhcp.renewal(VM_MAC, dhcp.Lease("", VM), 1),
)


@settings(max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(SAMPLES), st.integers(12, 90), st.binary(max_size=2), st.integers(1, 400))))
def test_no_frame_from_either_side_trips_it(changes):
    bench = Bench()
    for sample, at, patch, size in changes:
        frame = (sample[:at] + patch + sample[at + len(patch) :])[:size]
        bench.arrive(frame)
        bench.gate.from_vm(bench, frame)
        bench.gate.run_briefly()
        bench.gate.sleep()
        assert bench.gate.renew_leases([bench], print) > 0
