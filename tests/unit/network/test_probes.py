"""A parked VM's replies to a monitor, segment by segment."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamless.network.frames import ACK, FIN, PSH, RST, SYN, Kind, Packet, parse, tcp_reply
from seamless.network.probes import answer_probe

GET = b"GET /health HTTP/1.1\r\nHost: vm1\r\n\r\n"


class Monitor:
    def __init__(self, status=200, port=40000, addresses=("192.0.2.10", "192.0.2.7")):
        self.status = status
        self.from_vm = Packet(b"\2" * 12, Kind.TCP, False, *addresses, 80, port)
        self.seq, self.ack = 2**32 - 10, 0

    def send(self, flags, payload=b"", lost=False):
        frame = answer_probe(
            parse(tcp_reply(self.from_vm, flags, self.seq, self.ack, 1000, None, payload)), self.status, "ök"
        )
        reply = frame and parse(frame)
        if reply and not lost:
            assert reply.outbound_flow() == self.from_vm.outbound_flow()
            assert reply.ack == (self.seq + len(payload) + bool(flags & (SYN | FIN))) % 2**32
            assert flags & SYN or reply.seq == self.ack
            self.seq, self.ack = reply.ack, (reply.seq + reply.length + bool(reply.flags & (SYN | FIN))) % 2**32
        return reply

    def connected(self):
        assert self.send(SYN).flags == SYN | ACK
        assert self.send(ACK) is None
        return self


@pytest.mark.parametrize("addresses", [("192.0.2.10", "192.0.2.7"), ("2001:db8::10", "2001:db8::7")])
@pytest.mark.parametrize(("request_bytes", "body"), [(GET, "ök".encode()), (b"HEAD / HTTP/1.0\r\n\r\n", b"")])
def test_an_http_probe_gets_its_reply_and_a_clean_close(addresses, request_bytes, body):
    monitor = Monitor(addresses=addresses).connected()
    reply = monitor.send(ACK | PSH, request_bytes)
    assert reply.flags == ACK | PSH | FIN
    assert reply.payload.startswith(b"HTTP/1.1 200 OK\r\n")
    assert b"\r\nContent-Length: 3\r\n" in reply.payload
    assert reply.payload.endswith(b"\r\n\r\n" + body)
    assert monitor.send(ACK) is None
    assert monitor.send(ACK | FIN).flags == ACK


def test_a_tcp_probe_is_accepted_and_closed():
    monitor = Monitor(status=None).connected()
    reply = monitor.send(ACK | PSH, GET)
    assert (reply.flags, reply.length) == (ACK, 0)
    assert monitor.send(ACK | FIN).flags == ACK | FIN
    assert monitor.send(ACK) is None


def test_a_status_without_a_body():
    assert Monitor(status=204).connected().send(ACK, GET).payload.endswith(b"no-store\r\n\r\n")


def test_a_retransmission_gets_the_same_answer():
    monitor = Monitor()
    assert monitor.send(SYN, lost=True) == monitor.send(SYN)
    assert monitor.send(ACK, GET, lost=True) == monitor.send(ACK, GET)


def test_the_rest_of_a_request_is_acknowledged_only_once_the_response_has_arrived():
    monitor = Monitor().connected()
    assert monitor.send(ACK, b"Accept: */*\r\n\r\n") is None
    monitor.send(ACK, GET[:-2])
    assert monitor.send(ACK, b"Accept: */*\r\n\r\n").flags == ACK


def test_resets_and_the_numbers_of_another_flow_get_no_answer():
    monitor, other = Monitor().connected(), Monitor(port=40001)
    other.ack = monitor.ack
    assert other.send(ACK, GET) is None
    assert monitor.send(RST | ACK, GET) is None


@given(st.integers(1000, 2**32 - 1), st.sampled_from([ACK, ACK | PSH, ACK | FIN]), st.sampled_from([None, 200]))
def test_an_older_connection_gets_no_answer(distance, flags, status):
    monitor = Monitor(status).connected()
    monitor.ack += distance
    assert monitor.send(flags, GET) is None
