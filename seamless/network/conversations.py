"""What the gate has seen of each flow: enough to answer a keep-alive probe, or to reset a connection."""

import time
from dataclasses import dataclass

from seamless.network.frames import ACK, FIN, RST, SYN, Flow, Kind, Packet, tcp_reply
from seamless.network.hold import Held

_MOST_FLOWS = 20_000
_FIRST_CLIENT_PORT = 1024
_BURST_SECONDS = 1.0


@dataclass(frozen=True)
class _Acknowledged:
    ack: int
    window: int
    timestamp: int | None


class Conversations:
    def __init__(self) -> None:
        # The last segment that left on each flow; None for UDP, and for the address of a pinger that was answered.
        self.sent: dict[Flow | str, _Acknowledged | None] = {}
        self._last_for_sink: dict[Flow, Held] = {}
        self.moved: set[Flow] = set()  # in the sink

    def note_sent(self, packet: Packet) -> None:
        key = packet.destination if packet.kind is Kind.ICMP else packet.outbound_flow()
        if len(self.sent) < _MOST_FLOWS or key in self.sent:
            self.sent[key] = _Acknowledged(packet.ack, packet.window, packet.timestamp) if packet.flags & ACK else None

    def note_for_sink(self, held: Held) -> None:
        self._last_for_sink[held.packet.inbound_flow()] = held
        if held.packet.length:
            self.moved.add(held.packet.inbound_flow())

    def answers_guest(self, packet: Packet) -> bool:
        """A datagram from a server that the guest has just asked, as it asks for the time or a name."""
        return (
            packet.kind is Kind.UDP and packet.source_port < _FIRST_CLIENT_PORT and packet.inbound_flow() in self.sent
        )

    def timestamp(self, flow: Flow) -> int | None:
        last = self.sent.get(flow)
        return last.timestamp if last else None

    def probe_reply(self, packet: Packet) -> bytes | None:
        """A keep-alive probe repeats the last byte's sequence number, and has at most one byte."""
        last = self.sent.get(packet.inbound_flow()) if packet.kind is Kind.TCP and not packet.tagged else None
        if (
            last
            and packet.length <= 1
            and not packet.flags & (SYN | FIN | RST)
            and (last.ack - packet.seq) % 2**32 == 1
        ):
            return tcp_reply(packet, ACK, packet.ack, last.ack, last.window, last.timestamp)
        return None

    def reset(self, flow: Flow) -> None:
        """If the peer has received more since it last acknowledged, it asks again and the VM's kernel resets it."""
        if last := self._last_for_sink.get(flow):
            last.nic.to_network(tcp_reply(last.packet, RST, last.packet.ack, 0, 0))


class HeartbeatMeter:
    """Tells use from heartbeats, which queue up in the sink, by how much a connection brings in one burst."""

    def __init__(self, most_bytes: int | None) -> None:
        self._most_bytes = most_bytes
        self._bursts: dict[Flow, tuple[float, int, int]] = {}  # when it began, its bytes, and the next new byte

    def over(self, packet: Packet) -> bool:
        """Bytes that it has seen before do not count again."""
        if self._most_bytes is None or packet.kind is not Kind.TCP or not packet.length:
            return False
        now, end = time.monotonic(), (packet.seq + packet.length) % 2**32
        began, size, seen = self._bursts.get(packet.inbound_flow(), (now, 0, packet.seq))
        if not 0 < (new := (end - seen) % 2**32) < 2**31:
            return False
        began, size = (began, size + new) if now - began < _BURST_SECONDS else (now, new)
        self._bursts[packet.inbound_flow()] = (began, size, end)
        return size > self._most_bytes
