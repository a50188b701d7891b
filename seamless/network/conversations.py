"""What the gate has seen of each flow: enough to answer or send a keep-alive probe, or to reset a connection."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from seamless.network.diversion import Diversion
from seamless.network.frames import ACK, FIN, RST, SYN, Flow, Kind, Packet, parse, tcp_reply
from seamless.network.hold import Held
from seamless.protocol.guest import Keepalive

_MOST_FLOWS = 50_000
_FIRST_CLIENT_PORT = 1024
_BURST_SECONDS = 1.0
_HEADER_BYTES = 128


@dataclass(frozen=True)
class QuietConnection:
    """A guarded connection as the gate last saw it. The journal stores this, for the next daemon's gate."""

    sent: str  # the headers of the VM's last segment, in hexadecimal
    heard: str = ""  # the peer's last bare acknowledgement, if the VM would probe the peer
    idle_seconds: int = 0  # and how often


class Conversations:
    def __init__(self) -> None:
        self.sent: dict[Flow, Packet | None] = {}  # the last segment that left on each flow; None for UDP
        self._heard: dict[Flow, Packet] = {}
        self._probed: dict[int, list[Held]] = {}  # by their period
        self._due_at: dict[int, float] = {}
        self._last_for_sink: dict[Flow, Held] = {}
        self.moved: set[Flow] = set()  # in the sink

    def note_sent(self, packet: Packet) -> None:
        key = packet.outbound_flow()
        if len(self.sent) < _MOST_FLOWS or key in self.sent:
            headers = replace(packet, frame=packet.frame[:_HEADER_BYTES], payload=b"") if packet.length else packet
            self.sent[key] = headers if packet.flags & ACK else None

    def repeats_acknowledgement(self, packet: Packet) -> bool:
        """Notes a bare acknowledgement, such as the answer to a probe. True if it tells the VM nothing new."""
        if packet.kind is not Kind.TCP or packet.flags != ACK or packet.length or packet.tagged:
            return False
        if (flow := packet.inbound_flow()) not in self.sent:
            return False
        before, self._heard[flow] = self._heard.get(flow), packet
        return before is not None and (before.ack, bool(before.window)) == (packet.ack, bool(packet.window))

    def is_unanswered(self, flow: Flow) -> bool:
        """Whether the last to leave on it may have been a probe, and the peer has yet to acknowledge anything."""
        sent = self.sent[flow]
        return bool(sent and sent.flags == ACK and not sent.length and flow not in self._heard)

    def quiet(self, flows: Iterable[Flow], keepalives: Iterable[Keepalive]) -> Iterator[QuietConnection]:
        longest_first = sorted(keepalives, key=lambda each: -each.idle_seconds)
        periods = {(each.peer.address, each.peer.port): max(1, each.idle_seconds) for each in longest_first}
        for flow in flows:
            if (sent := self.sent[flow]) and not sent.flags & FIN:
                heard, seconds = self._heard.get(flow), periods.get((flow.peer, flow.peer_port))
                probing = (heard.frame[:_HEADER_BYTES].hex(), seconds) if heard and seconds else ()
                yield QuietConnection(sent.frame[:_HEADER_BYTES].hex(), *probing)

    def tend(self, nics: Sequence[Diversion], connections: Iterable[QuietConnection]) -> None:
        """From now on answer the peers' probes on these, and send those of the VM."""
        for connection in connections:
            self.note_sent(sent := parse(bytes.fromhex(connection.sent)))
            nic = next((nic for nic in nics if nic.mac == sent.frame[6:12]), None)
            if nic and connection.idle_seconds:
                self.repeats_acknowledgement(heard := parse(bytes.fromhex(connection.heard)))
                self._probed.setdefault(connection.idle_seconds, []).append(Held(nic, heard))
        self._due_at = {seconds: time.monotonic() + seconds for seconds in self._probed}

    def probe_peers(self) -> float:
        """Send the probes that are due, and return the seconds until the next."""
        for seconds in [seconds for seconds, due_at in self._due_at.items() if due_at <= time.monotonic()]:
            self._due_at[seconds] = time.monotonic() + seconds
            for nic, heard in self._probed[seconds]:
                if sent := self.sent.get(heard.inbound_flow()):
                    nic.to_network(tcp_reply(heard, ACK, heard.ack - 1, sent.ack, sent.window, sent.timestamp))
        return min(self._due_at.values(), default=math.inf) - time.monotonic()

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
