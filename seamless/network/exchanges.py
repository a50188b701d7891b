"""Keep-alives on connections that have no copy. Only the guest can answer one, so it is let run for that.

A payload is taken for one by its size and the silence before it, and its answer must bear that out. On
`keepalive_ports` the answer is the shorter of the two, which the echo of a key never is.
"""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from seamless.network.frames import ACK, FIN, RST, SYN, Flow, Kind, Packet
from seamless.network.lore import Lore, put

_GAP_SECONDS = 0.7  # more than a round trip, and less than the shortest period that SSH offers
_JITTER = 0.15
_ANSWER_SECONDS = 2.0
_PROVING_SECONDS = 0.4  # after the answer to a new kind of payload, in which a command would have more to say
_CROSSING_SECONDS = 0.1  # in which a question that is sent again may have crossed its answer
_MOST_EXCHANGES = 1024


@dataclass(frozen=True)
class KeepaliveLimits:
    ports: Collection[int] = ()
    most_bytes: int = 0
    least_seconds: float = math.inf  # between two, on other ports


NO_KEEPALIVES = KeepaliveLimits()


@dataclass
class _Exchange:
    question: Packet
    silence_seconds: float
    usual_answer_bytes: int  # 0 unless the last one was just like it
    over_at: float | None = None  # None until the VM has it
    answer: Packet | None = None


class Exchanges:
    """Those of one park."""

    def __init__(self, lore: Lore, limits: KeepaliveLimits) -> None:
        self._lore, self._limits = lore, limits
        self._last: dict[Flow, _Exchange] = {}

    def _is_on_ports(self, flow: Flow) -> bool:
        return flow.protocol == "tcp" and (flow.port in self._limits.ports or flow.peer_port in self._limits.ports)

    def takes(self, packet: Packet) -> bool:
        """Whether a peer's packet may be a keep-alive."""
        if not packet.length or packet.flags & (FIN | SYN | RST):
            return False
        flow, now = packet.inbound_flow(), time.monotonic()
        last = self._last.get(flow)
        if last and last.over_at and now > last.over_at + _CROSSING_SECONDS and _misses(last.answer, packet):
            return False  # The guest needs time to run before it sends that again.
        if last and _is_same(last.question, packet):
            return True
        talk = self._lore.talk(flow)
        silence, size, usual = now - talk.at, talk.peer_bytes, talk.keepalive
        talk.at, talk.peer_bytes = now, packet.length
        is_rhythmic = packet.length == size and silence >= self._limits.least_seconds * (1 - _JITTER)
        is_due = silence >= _GAP_SECONDS if self._is_on_ports(flow) else is_rhythmic
        if not is_due or packet.length > self._limits.most_bytes or (last and not last.answer):
            return False
        is_usual = usual and usual[0] == packet.length and math.isclose(usual[2], silence, rel_tol=_JITTER)
        put(self._last, flow, _Exchange(packet, silence, usual[1] if usual and is_usual else 0), _MOST_EXCHANGES)
        return True

    def is_receipt(self, packet: Packet) -> bool:
        """Whether it only acknowledges an answer. The VM can do without that, as the next keep-alive does so too."""
        last = self._last.get(packet.inbound_flow())
        if not (last and last.answer and packet.kind is Kind.TCP and packet.flags == ACK and not packet.length):
            return False
        return packet.ack == (last.answer.seq + last.answer.length) % 2**32

    def has_unusual(self) -> bool:
        """Whether one is waiting for the VM that may well turn out to be use."""
        return any(each.over_at is None and not each.usual_answer_bytes for each in self._last.values())

    def note_delivery(self, packet: Packet) -> None:
        if (last := self._last[packet.inbound_flow()]).over_at is None:
            last.over_at = time.monotonic() + _ANSWER_SECONDS

    def judge_answer(self, packet: Packet) -> Packet | None:
        """Of a payload of the VM's. Returns the peer's packet if this shows that to be no keep-alive."""
        flow, now = packet.outbound_flow(), time.monotonic()
        if not (last := self._last.get(flow)) or (last.answer and _is_same(last.answer, packet)):
            return None
        talk, size = self._lore.talk(flow), last.question.length
        talk.at = now
        if last.answer or packet.length > (size - 1 if self._is_on_ports(flow) else self._limits.most_bytes):
            talk.keepalive = None
            return last.question
        last.answer, talk.keepalive = packet, (size, packet.length, last.silence_seconds)
        last.over_at = now + (0 if packet.length == last.usual_answer_bytes else _PROVING_SECONDS)
        return None

    def has(self, flow: Flow) -> bool:
        return flow in self._last

    def is_open(self) -> bool:
        return any(each.over_at and time.monotonic() < each.over_at for each in self._last.values())

    def unanswered(self) -> Packet | None:
        """Once none is open."""
        return next((each.question for each in self._last.values() if each.over_at and not each.answer), None)


def _is_same(before: Packet, packet: Packet) -> bool:
    return packet is before or (packet.kind is Kind.TCP and (packet.seq, packet.length) == (before.seq, before.length))


def _misses(answer: Packet | None, packet: Packet) -> bool:
    return bool(answer and packet.kind is Kind.TCP and (packet.ack - answer.seq - answer.length) % 2**32 >= 2**31)
