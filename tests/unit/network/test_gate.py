"""The gate, between a NIC that records and a sink that is a socket pair."""

import contextlib
import socket
import struct
from ipaddress import ip_network
from types import SimpleNamespace

import pytest

from seamless.network import gate, guards
from seamless.network.frames import ACK, FIN, RST, SYN, URG, parse
from seamless.network.gate import Gate
from seamless.network.hold import MOST_BYTES, MOST_FRAMES
from seamless.network.plan import Plan, Rules, flow_of
from seamless.protocol.inventory import Firewall
from seamless.protocol.state import TcpState
from seamless.protocol.tracer import Datagram
from tests.unit.samples import (
    MONITOR,
    PEER,
    PEER6,
    PEER_MAC,
    VM,
    VM6,
    VM_MAC,
    arp,
    bound,
    connection,
    listener,
    ping,
    tcp,
    udp,
)

SSH, DNS = connection(22), bound(53)
SOCKETS = (SSH, DNS, listener(80, (20,)), listener(22), connection(5432), connection(5432, vm=VM6, peer=PEER6))


class Bench:
    """Stands for the NIC too."""

    mac = VM_MAC

    def __init__(self, tap, sink):
        self.vm, self.network, self.activity, self.upkeep, self._sink = [], [], [], [], sink
        self.to_vm, self.to_network = self.vm.append, self.network.append
        self.rules = Rules(Plan((VM, VM6), (VM, VM6), SOCKETS, Firewall()), ())
        self.gate = Gate(self.rules, self.activity.append, lambda _: None, self.upkeep.append)
        self.gate.attach_sink(self, tap.send)

    def arrive(self, *frames):
        for frame in frames:
            self.gate.from_network(self, frame)

    def sink(self):
        frames = []
        with contextlib.suppress(BlockingIOError):
            while True:
                frames.append(self._sink.recv(65536))
        return frames

    def park(self):
        self.gate.hold("ssh", [flow_of(SSH)])
        self.gate.hold("dns", [flow_of(DNS)])
        self.gate.hand_over("ssh")
        self.gate.hand_over("dns")
        assert self.gate.sleep()

    def senders(self):
        self.network.clear()
        self.gate.from_vm(self, tcp(22, b"vm", out=True))
        self.gate.from_sink(self, tcp(22, b"sink", out=True))
        return [parse(frame).payload for frame in self.network]


@pytest.fixture
def bench():
    tap, sink = socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with tap, sink:
        yield Bench(tap, sink)


def test_a_connection_has_one_permitted_sender_at_each_stage(bench):
    assert bench.senders() == [b"vm"]
    bench.gate.hold("ssh", [flow_of(SSH)])
    assert bench.senders() == []
    bench.gate.hand_over("ssh")
    assert bench.senders() == [b"sink"]
    bench.gate.sleep()
    assert bench.senders() == [b"sink"]
    bench.gate.recall("ssh")
    assert bench.senders() == []
    bench.gate.open()
    assert bench.senders() == []
    bench.gate.release("ssh")
    assert bench.senders() == [b"vm"]


def test_the_clients_that_come_after_a_wake_are_not_remembered(bench):
    bench.gate.from_vm(bench, tcp(80, out=True))
    bench.gate.sleep()
    bench.gate.open()
    bench.gate.from_vm(bench, tcp(80, out=True, peer_port=2000))
    assert (len(bench.network), len(bench.gate.conversations.sent)) == (2, 1)


def test_each_segment_reaches_one_side_once_and_in_order(bench):
    segments = [tcp(22, bytes([number])) for number in range(7)]
    bench.gate.hold("ssh", [flow_of(SSH)])
    bench.arrive(*segments[:2])
    assert bench.sink() == []
    bench.gate.hand_over("ssh")
    bench.gate.sleep()
    bench.arrive(segments[2])
    bench.gate.recall("ssh")
    bench.arrive(*segments[3:5])
    bench.gate.open()
    bench.arrive(segments[5])
    assert bench.vm == []
    bench.gate.release("ssh")
    bench.arrive(segments[6])
    assert (bench.sink(), bench.vm, bench.activity) == (segments[:3], segments[3:], [])


CALL = f"TCP connection from {PEER} port 40000 to port 80"
SYN_ACK = tcp(80, flags=SYN | ACK, out=True)


def knock(bench):
    bench.park()
    bench.arrive(syn := tcp(80, flags=SYN))
    assert (bench.upkeep, bench.vm) == ([CALL], [])
    bench.gate.run_briefly()
    assert bench.vm == [syn]
    bench.gate.from_vm(bench, SYN_ACK)
    assert not bench.gate.sleep()


@pytest.mark.parametrize("ending", ["reset", "close"])
def test_a_connection_that_closes_without_a_byte_only_lets_the_vm_run(bench, ending):
    knock(bench)
    bench.arrive(last := tcp(80, flags=RST if ending == "reset" else FIN | ACK))
    if ending == "close":
        bench.gate.from_vm(bench, tcp(80, flags=FIN | ACK, seq=77, out=True))
        assert not bench.gate.sleep()
        bench.arrive(last := tcp(80, ack=78))
    assert bench.gate.sleep()
    delivered = len(bench.vm)
    bench.arrive(last)
    assert (bench.activity, bench.upkeep, len(bench.vm)) == ([], [CALL], delivered)


def test_its_first_byte_waits_for_the_wake(bench):
    knock(bench)
    bench.arrive(request := tcp(80, b"GET"))
    assert (bench.activity, bench.gate.guards.knock.has_asked, len(bench.vm)) == ([CALL], True, 1)
    bench.gate.open()
    bench.gate.open()
    assert bench.vm[1:] == [request]


def test_a_banner_goes_out_and_wakes_the_vm(bench):
    knock(bench)
    bench.gate.from_vm(bench, banner := tcp(80, b"220 mail", out=True))
    assert (bench.activity, bench.gate.guards.knock.has_asked, bench.network[-1]) == ([CALL], False, banner)


def test_one_that_stays_open_and_silent_wakes_it_too(bench, monkeypatch):
    knock(bench)
    assert bench.activity == []
    monkeypatch.setattr(guards, "_SILENT_SECONDS", 0)
    assert (bench.gate.sleep(), bench.activity) == (False, [CALL])


def test_one_for_a_frozen_process_wakes_it_at_once(bench):
    bench.park()
    bench.arrive(tcp(22, flags=SYN, peer_port=40001))
    assert (bench.activity[0], bench.upkeep) == (f"TCP connection from {PEER} port 40001 to port 22", [])


def test_one_in_the_middle_of_a_park_puts_only_the_pause_off(bench):
    bench.arrive(tcp(80, flags=SYN))
    assert not bench.gate.sleep()
    bench.arrive(tcp(80, flags=RST))
    assert (bench.gate.sleep(), bench.activity) == (True, [])


def test_other_networks_than_the_wake_sources_begin_nothing_but_may_go_on(bench):
    bench.gate.expect(Rules(Plan((VM,), (VM,), SOCKETS, Firewall()), (), [ip_network(MONITOR)]), ())
    bench.park()
    bench.arrive(tcp(80, flags=SYN), tcp(80, flags=FIN | ACK), udp(53))
    assert (bench.upkeep, bench.activity, bench.sink()) == ([], [], [])
    bench.arrive(tcp(80, flags=SYN, peer=MONITOR), tcp(5432, b"query"))
    assert (len(bench.upkeep), len(bench.activity)) == (1, 1)


@pytest.mark.parametrize("payload_bytes", [0, 60000])
def test_a_flood_fills_the_hold_and_the_first_frames_are_kept(bench, payload_bytes):
    flood = [tcp(5432, bytes(payload_bytes), FIN | ACK, seq=number) for number in range(MOST_FRAMES + 9)]
    fitting = min(MOST_FRAMES, MOST_BYTES // len(flood[0]))
    for rounds in (1, 2):
        bench.gate.sleep()
        bench.arrive(*flood)
        bench.gate.open()
        assert bench.vm == flood[:fitting] * rounds
        assert bench.gate.dropped_frames == (len(flood) - fitting) * rounds


@pytest.mark.parametrize("flags", [FIN | ACK, RST, URG | ACK, SYN])
def test_the_peers_close_and_what_follows_it_wait_for_the_vm(bench, flags):
    bench.park()
    bench.arrive(*(frames := [tcp(22, flags=flags), tcp(22, b"later")]))
    assert bench.activity
    assert bench.sink() == []
    bench.gate.open()
    bench.gate.release("ssh")
    assert bench.vm == frames


@pytest.mark.parametrize("port", [22, 80, 5432])
@pytest.mark.parametrize("flags", [FIN | ACK, RST, RST | ACK])
def test_the_sink_cannot_close_a_connection_of_the_vm(bench, port, flags):
    bench.park()
    bench.gate.from_sink(bench, tcp(port, flags=flags, out=True))
    assert bench.network == []


def test_the_sink_answers_arp_and_ping_and_refuses_closed_ports(bench):
    bench.park()
    bench.arrive(*(frames := [arp(VM), ping(), tcp(81, flags=SYN)]))
    bench.gate.from_sink(bench, refusal := tcp(81, flags=RST | ACK, out=True))
    assert (bench.sink(), bench.network, bench.activity) == (frames, [refusal], [])


def test_the_sink_sends_only_from_the_vms_mac_and_ports(bench):
    bench.park()
    answer = udp(53, out=True)
    for frame in (answer[:6] + PEER_MAC + answer[12:], udp(54, out=True), tcp(81, flags=SYN, out=True), answer):
        bench.gate.from_sink(bench, frame)
    assert bench.network == [answer]


def ones_complement_sum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return total


@pytest.mark.parametrize(("vm", "peer"), [(VM, PEER), (VM6, PEER6)])
@pytest.mark.parametrize(("next_byte", "garbage"), [(1000, b""), (0, b"\0")])
def test_a_keepalive_probe_is_answered_without_a_wake(bench, vm, peer, next_byte, garbage):
    bench.gate.from_vm(bench, tcp(5432, seq=5000, ack=next_byte, stamp=77, out=True, vm=vm, peer=peer))
    bench.park()
    bench.arrive(tcp(5432, garbage, seq=(next_byte - 1) % 2**32, stamp=88, vm=vm, peer=peer))
    _, frame = bench.network
    reply, segment = parse(frame), frame[-32:]
    assert (frame[:12], reply.source, reply.destination) == (PEER_MAC + VM_MAC, vm, peer)
    assert (reply.flags, reply.seq, reply.ack, reply.window, reply.length) == (ACK, 5000, next_byte, 501, 0)
    assert struct.unpack("!II", segment[-8:]) == (77, 88)
    addresses = frame[22:54] if ":" in vm else frame[26:34]
    assert ones_complement_sum(addresses + struct.pack("!HH", 6, 32) + segment) == 0xFFFF
    assert ":" in vm or ones_complement_sum(frame[14:34]) == 0xFFFF
    assert bench.activity == bench.sink() == []


@pytest.mark.parametrize("frame", [tcp(5432, b"x"), tcp(5432, b"xy", seq=999), tcp(5432, flags=FIN | ACK, seq=999)])
def test_what_only_resembles_a_probe_wakes_the_vm(bench, frame):
    bench.gate.from_vm(bench, tcp(5432, ack=1000, out=True))
    bench.park()
    bench.arrive(frame)
    assert (len(bench.activity), len(bench.network), bench.sink()) == (1, 1, [])


@pytest.mark.parametrize("is_alive", [True, False])
def test_the_pause_waits_a_moment_for_a_distant_peers_answer_to_the_guests_probe(bench, monkeypatch, is_alive):
    monkeypatch.setattr(gate, "time", SimpleNamespace(monotonic=lambda: now))
    now = 100
    bench.gate.from_vm(bench, tcp(5432, seq=4999, ack=1000, out=True))
    bench.gate.expect_answers()
    now = 100.9
    assert not bench.gate.sleep()
    if is_alive:
        bench.arrive(tcp(5432))
    else:
        now = 101.1
    assert (bench.gate.sleep(), bench.activity) == (True, [])


def test_unread_datagrams_are_replayed_once_before_those_held(bench):
    bench.park()
    bench.arrive(udp(53, b"twice"), udp(53, b"read"), udp(53, b"twice"), udp(53, b"last"))
    bench.gate.recall("dns")
    bench.arrive(udp(53, b"held"))
    bench.gate.open()
    bench.gate.release("ssh")
    bench.gate.release("dns", [Datagram(53, b"twice"), Datagram(53, b"last"), Datagram(53, b"never sent")])
    assert [parse(frame).payload for frame in bench.vm] == [b"twice", b"last", b"held"]


def test_during_a_park_the_vm_serves_and_only_real_use_turns_it_round(bench):
    bench.gate.expect(bench.rules, [flow_of(SSH)])
    bench.arrive(*(quiet := [arp(VM), ping(), tcp(22, bytes(64)), tcp(5432)]))
    assert (bench.vm, bench.activity) == (quiet, [])
    bench.arrive(tcp(22, bytes(20000)), tcp(80, flags=SYN))
    bench.gate.from_vm(bench, tcp(5432, b"row", out=True))
    assert len(bench.activity) == 2  # The new connection has yet to carry a byte.


def test_only_data_counts_as_moved_and_a_reset_is_in_the_peers_window(bench):
    bench.park()
    bench.arrive(tcp(22))
    assert not bench.gate.conversations.moved
    bench.arrive(tcp(22, b"data", ack=6000))
    assert bench.gate.conversations.moved == {flow_of(SSH)}
    bench.gate.conversations.reset(flow_of(SSH))
    assert [(each.flags, each.seq) for each in map(parse, bench.network)] == [(RST, 6000)]


def test_what_an_original_sent_before_its_freeze_goes_out_at_the_hand_over_and_nothing_later(bench):
    frozen = TcpState(100, 500, b"reply", b"unsent", b"?", 1460, None, True, None, b"")
    known = tcp(22, b"reply", out=True, seq=100, ack=501)
    later = (
        tcp(22, b"unsent", out=True, seq=105, ack=501),
        tcp(22, out=True, seq=105, ack=502),
        tcp(22, out=True, seq=105, ack=501, flags=FIN | ACK),
    )
    bench.gate.hold("ssh", [flow_of(SSH)])
    for frame in (known, *later):
        bench.gate.from_vm(bench, frame)
    assert bench.network == []
    bench.gate.hand_over("ssh", {flow_of(SSH): frozen})
    assert bench.network == [known]


@pytest.mark.parametrize("handed_over", [True, False])
def test_what_a_thawed_original_answers_before_the_release_goes_out_with_it(bench, handed_over):
    answer, other = tcp(22, b"echo", out=True, seq=105), tcp(5432, b"still frozen", out=True)
    bench.gate.hold("ssh", [flow_of(SSH)])
    bench.gate.hold("database", [flow_of(connection(5432))])
    if handed_over:
        bench.gate.hand_over("ssh")
        bench.gate.from_vm(bench, tcp(22, b"stale", out=True, seq=100))
        bench.gate.recall("ssh")
    for frame in (tcp(22, out=True, flags=RST), other, answer):
        bench.gate.from_vm(bench, frame)
    assert bench.network == []
    for _ in range(2):
        bench.gate.release("ssh")
    assert (bench.network, bench.gate.replied.is_set()) == ([answer], True)


@pytest.mark.parametrize("end", [Gate.end_delay, Gate.open])
def test_frames_wait_out_the_rehearsals_pause(bench, end):
    frames = [tcp(80, flags=SYN), tcp(5432, b"x")]
    bench.gate.delay_for_vm()
    bench.arrive(*frames)
    assert (bench.vm, len(bench.activity)) == ([], 1)
    end(bench.gate)
    bench.arrive(frames[0])
    assert bench.vm == [*frames, frames[0]]
