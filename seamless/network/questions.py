"""Packets that are put to the guest, because only its kernel knows whether it answers them.

Silence is an answer too, and a marker tells it from slowness: a request for one of the guest's own addresses, sent
after the questions. A NIC's frames are handled in order, so what is unanswered before the marker's reply stays so,
unless the guest is still looking for a neighbour to send it to.
"""

import math
import time
from collections.abc import Hashable, Iterable, Sequence

from seamless.network import replies
from seamless.network.diversion import Diversion
from seamless.network.frames import Flow, Kind, Packet
from seamless.network.hold import Held
from seamless.network.lore import Lore, Place, block_of, put

_ASKER = bytes.fromhex("025ea31e55")  # and a last byte, which numbers the markers
_UNNUMBERED = _ASKER + b"\0"
_MARKER_SECONDS, _NEIGHBOUR_SECONDS = 2.0, 0.5
_REPORT_SECONDS = 0.25  # A timer sends the report of its groups, after any marker. A guest without IPv6 sends none.
_SLOW_SECONDS = 6.0  # for a marker that must come back, as it asks for a confirmed address
_UNPROVED_SECONDS = 60  # for which silence counts on a NIC that has none
# A kernel refuses only so many datagrams a second, and is silent about the rest of a scan.
_SCAN_SECONDS, _SCAN_REFUSALS = 10, 4
_MOST_QUESTIONS, _MOST_MARKERS, _MOST_HINTS = 1024, 3, 64


def _key(packet: Packet) -> Hashable:
    return packet.inbound_flow() if packet.kind in (Kind.TCP, Kind.UDP) else (packet.source, packet.destination)


def _block(held: Held) -> Place:
    return held.nic.mac + held.packet.tags, block_of(held.packet.destination)


class Questions:
    """Those of one park."""

    def __init__(self, lore: Lore) -> None:
        self._lore = lore
        self._open: dict[Hashable, Held] = {}
        self._marked: dict[Hashable, Held] = {}
        self._sweep: Held | None = None  # One at a time, as a tap's queue has only 1000 frames.
        self._awaited: dict[Diversion, set[Place]] = {}  # the markers that are out
        self._queried_at: dict[bytes, float] = {}  # by NIC, for its groups
        self._source_asked_at: dict[Place, float] = {}
        self._serial = 0
        self._marked_at: float | None = None
        self._sought: dict[str, float] = {}  # the neighbours that the guest has asked for, and when
        self._refusals: dict[str, tuple[int, float]] = {}  # by peer: how many in a row, and when the last was
        self._passed_over: dict[Flow, None] = {}
        self.has_answered = True  # the rehearsal

    def survey(self, nics: Sequence[Diversion], hints: Iterable[Place]) -> None:
        """While the VM still runs, so that it need not be let run later: confirm what it may have, and ask again."""
        places = dict.fromkeys((*hints, *self._lore.sources))
        for nic in nics:
            self._lore.groups.pop(nic.mac, None)  # Even in a round it may have joined another.
            nic.to_vm(replies.group_query(nic.mac, _UNNUMBERED))
            self._queried_at[nic.mac] = time.monotonic()
            for link, address in [each for each in places if each[0].startswith(nic.mac)][:_MOST_HINTS]:
                nic.to_vm(replies.neighbour_request(link, _UNNUMBERED, address))
            for place, request in reversed(list(self._lore.requests.items())):
                if place[0].startswith(nic.mac) and self._lore.asked.get(place, 0) < math.inf:
                    self.ask(Held(nic, request))

    def confirm_source(self, nic: Diversion, packet: Packet) -> None:
        """Of a packet of the VM's. Its peer may never ask for that address, whose lease must be renewed."""
        place, now = (nic.mac + packet.tags, packet.source), time.monotonic()
        is_unconfirmed = place in self._lore.sources and place not in self._lore.addresses
        if is_unconfirmed and now - self._source_asked_at.get(place, -math.inf) > _SLOW_SECONDS:
            put(self._source_asked_at, place, now, _MOST_HINTS)
            nic.to_vm(replies.neighbour_request(place[0], _UNNUMBERED, packet.source))

    def rehearse(self, nics: Sequence[Diversion]) -> None:
        for nic in nics:
            own = sorted((each for link, each in self._lore.addresses if link == nic.mac), key=lambda each: ":" in each)
            for address in own[:1]:
                self.has_answered = False
                nic.to_vm(replies.neighbour_request(nic.mac, _UNNUMBERED, address))

    def note(self, held: Held) -> None:
        """One that the VM has got anyway."""
        put(self._open, _key(held.packet), held, _MOST_QUESTIONS)

    def ask(self, held: Held) -> None:
        nic, packet = held
        nic.to_vm(packet.frame)
        self.note(held)
        if packet.kind is Kind.NEIGHBOUR and ":" not in packet.destination and not self._sweep:
            self._sweep, (link, block) = held, _block(held)
            # In the asker's name, as the guest may answer some askers and not others.
            for address in (f"{block}.{last}" for last in range(256)):
                if address not in (packet.source, packet.destination):
                    nic.to_vm(replies.neighbour_request(link, packet.frame[6:12], address, packet.source))

    def sought(self) -> frozenset[str]:
        return frozenset(self._sought)

    def is_sought(self, packet: Packet) -> bool:
        """Whether it comes from a neighbour that the guest is waiting for."""
        claim = replies.claimed_address(packet) if packet.kind is Kind.NEIGHBOUR else None
        return bool(claim and claim[0] in self._sought)

    def note_found(self, held: Held) -> None:
        """The guest has got such a packet, and sends only now what it had for that neighbour."""
        if claim := replies.claimed_address(held.packet):
            del self._sought[claim[0]]
        self._open, self._marked, self._marked_at = self._marked | self._open, {}, None
        self.note(held)

    def is_for_gate(self, packet: Packet) -> bool:
        """Takes note of a frame of the VM's."""
        self._lore.hear_vm(packet)
        if packet.frame.startswith(_ASKER):
            self.has_answered = True
            if packet.frame[5] == self._serial and packet.kind is Kind.NEIGHBOUR:
                self._awaited = {nic: sent for nic, sent in self._awaited.items() if nic.mac != packet.frame[6:12]}
            return True
        if packet.kind is Kind.NEIGHBOUR and packet.multicast and replies.asks_for_address(packet):
            put(self._sought, packet.destination, time.monotonic(), _MOST_HINTS)
        return False

    def answered_by(self, packet: Packet) -> Held | None:
        key: Hashable = (packet.destination, packet.source) if replies.is_ping_reply(packet) else packet.outbound_flow()
        if refused := replies.refused_by(packet):
            count, at = self._refusals.get(refused.source, (0, -math.inf))
            count = count + 1 if time.monotonic() - at < _SCAN_SECONDS else 1
            put(self._refusals, refused.source, (count, time.monotonic()), _MOST_QUESTIONS)
            key = refused.inbound_flow()
        late, marked = self._open.pop(key, None), self._marked.pop(key, None)
        return late or marked

    def settle(self) -> list[Packet] | None:
        """None while the guest may yet answer. Then the packets that it may have taken without a word."""
        now = time.monotonic()
        if any(now - at < _REPORT_SECONDS and not self._lore.knows_groups(mac) for mac, at in self._queried_at.items()):
            return None
        if self._marked_at is None:
            self._marked, self._open = self._open, {}
            self._serial, self._marked_at = self._serial % 255 + 1, now
            self._awaited = {held.nic: set() for held in self._marked.values()}
        sought_at = max(self._sought.values(), default=-math.inf)
        is_waiting = self._awaited or now - sought_at < _NEIGHBOUR_SECONDS
        is_owed = any(link.startswith(nic.mac) for nic in self._awaited for link, _ in self._lore.addresses)
        if self._marked and is_waiting and now - self._marked_at < (_SLOW_SECONDS if is_owed else _MARKER_SECONDS):
            self._send_markers()
            return None
        unanswered, self._marked, self._marked_at = list(self._marked.values()), {}, None
        doubts = [held.packet for held in unanswered if is_owed or self._take_silence(held)]
        if self._sweep and _key(self._sweep.packet) not in self._open:
            self._sweep = None
        return doubts

    def take_late(self) -> list[Held]:
        """Those that came after the marker. The VM may be paused before it has read them."""
        late, self._open, self._sweep = self._open, {}, None
        return list(late.values())

    def _take_silence(self, held: Held) -> bool:
        """True if that leaves a doubt."""
        (nic, packet), lore, now = held, self._lore, time.monotonic()
        until = now + _UNPROVED_SECONDS if nic in self._awaited else math.inf
        if packet.kind is Kind.NEIGHBOUR:
            if self._sweep and _key(self._sweep.packet) == _key(packet):
                put(lore.asked, _block(self._sweep), until)
            elif ":" in packet.destination and replies.asks_for_address(packet):
                put(lore.asked, _block(held), until)
        elif packet.kind is Kind.PING:
            if (nic.mac + packet.tags, packet.destination) not in lore.addresses:  # It may have been passed on.
                return True
            put(lore.pings, (packet.source, packet.destination), (False, now + 1 if self._sought else until))
        elif packet.kind is Kind.UDP:
            count, at = self._refusals.get(packet.source, (0, -math.inf))
            is_repeated = packet.inbound_flow() in self._passed_over
            put(self._passed_over, packet.inbound_flow(), None, _MOST_QUESTIONS)
            return is_repeated or count < _SCAN_REFUSALS or now - at > _SCAN_SECONDS
        return False

    def _send_markers(self) -> None:
        """Again for each address that the questions themselves bring to light."""
        for nic, sent in self._awaited.items():
            known = [place for place in self._lore.addresses if place[0].startswith(nic.mac)]
            wanted = [
                (nic.mac + packet.tags, packet.destination)
                for each, packet in self._marked.values()
                if each is nic and packet.kind is not Kind.NEIGHBOUR
            ]
            for link, address in dict.fromkeys((*wanted[:_MOST_MARKERS], *known[:_MOST_MARKERS])):
                if (link, address) not in sent:
                    sent.add((link, address))
                    nic.to_vm(replies.neighbour_request(link, _ASKER + bytes([self._serial]), address))
