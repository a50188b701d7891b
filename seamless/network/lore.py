"""What a VM's own frames have shown of it. There is one for each VM, so that one park's lessons serve the next.

Addresses and answers are kept by link, which is a NIC's MAC address and then any VLAN tags.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from typing import TypeVar

from seamless.network import dhcp6, replies
from seamless.network.dhcp import Lease, requested_lease
from seamless.network.frames import Flow, Kind, Packet, packed_mac
from seamless.protocol.inventory import Interface

K = TypeVar("K")
V = TypeVar("V")
_MOST_ENTRIES, _MOST_REQUESTS, _MOST_LEASES = 4096, 8, 16
_ANSWER_SECONDS = 0.5  # What comes later may only be the guest's own rhythm.
_MOST_STORED = 256  # of the answers that may be forgotten, as the guest is then asked again
Place = tuple[bytes, str]  # a link, and an address or a block of them


def put(table: dict[K, V], key: K, value: V, most: int = _MOST_ENTRIES) -> V:
    """The oldest entry makes room."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
    return value


def block_of(address: str) -> str:
    """The guest is asked about a whole /24 at once. IPv6 addresses are too sparse for that."""
    return address if ":" in address else address.rpartition(".")[0]


@dataclass
class Talk:
    """The latest of one flow."""

    at: float = float("-inf")  # of a payload in either direction
    peer_bytes: int = 0  # of the peer's last payload
    peer_at: float = float("-inf")  # of the last that was noted here
    is_answered: bool = False  # that one, by the VM
    keepalive: tuple[int, int, float] | None = None  # the last: its size, its answer's, and the silence before it


@dataclass(frozen=True)
class Lesson:
    """An entry of one of the tables below."""

    first: str  # A link is in hexadecimal.
    second: str
    value: bool = False


@dataclass(frozen=True)
class Lessons:
    """What the next daemon needs to go on answering for the VM. The journal stores this."""

    addresses: tuple[Lesson, ...] = ()
    asked: tuple[Lesson, ...] = ()
    pings: tuple[Lesson, ...] = ()
    groups: tuple[Lesson, ...] = ()


@dataclass
class Lore:
    addresses: dict[Place, bool] = field(default_factory=dict)  # with whether it is a router's
    asked: dict[Place, float] = field(default_factory=dict)  # blocks with no other address of its own, until then
    requests: dict[Place, Packet] = field(default_factory=dict)  # the last for each of the latest blocks
    groups: dict[bytes, dict[str, bool]] = field(default_factory=dict)  # of IPv6, with whether from a whole report
    pings: dict[tuple[str, str], tuple[bool, float]] = field(default_factory=dict)  # if answered, and until when
    sources: dict[Place, None] = field(default_factory=dict)  # of its latest packets, which it may only have passed on
    talks: dict[Flow, Talk] = field(default_factory=dict)
    leases: dict[tuple[str, str], Lease] = field(default_factory=dict)  # by MAC address and address
    clients: dict[int, dhcp6.Client] = field(default_factory=dict)  # by the serial numbers of its DHCPv6 questions
    renew_at: dict[Place, float] = field(default_factory=dict)

    def forget_answers(self) -> list[Place]:
        """A guest that has been used may have changed. Returns the addresses that it had."""
        had = list(self.addresses)
        self.addresses, self.asked, self.groups, self.pings = {}, {}, {}, {}
        return had

    def lessons(self) -> Lessons:
        asked = [Lesson(link.hex(), block) for (link, block), until in self.asked.items() if until == inf]
        pings = [Lesson(*pair, answers) for pair, (answers, until) in self.pings.items() if until == inf]
        groups = sorted((link.hex(), *each) for link, table in self.groups.items() for each in table.items())
        return Lessons(
            tuple(Lesson(link.hex(), address, routes) for (link, address), routes in sorted(self.addresses.items())),
            tuple(asked[-_MOST_STORED:]),
            tuple(pings[-_MOST_STORED:]),
            tuple(Lesson(*each) for each in groups),
        )

    def learn(self, lessons: Lessons) -> None:
        self.addresses |= {(bytes.fromhex(each.first), each.second): each.value for each in lessons.addresses}
        self.asked |= {(bytes.fromhex(each.first), each.second): inf for each in lessons.asked}
        self.pings |= {(each.first, each.second): (each.value, inf) for each in lessons.pings}
        for each in lessons.groups:
            self.groups.setdefault(bytes.fromhex(each.first), {})[each.second] = each.value

    def knows_groups(self, link: bytes) -> bool:
        groups = self.groups.get(link, {})
        return any(groups.values()) and len(groups) < _MOST_ENTRIES

    def may_have(self, link: bytes, address: str) -> bool:
        """Of an address that is not among its known ones. A full table may have lost it, and so proves nothing."""
        if ":" in address and self.knows_groups(link) and replies.solicited_group(address) not in self.groups[link]:
            return False
        return len(self.addresses) >= _MOST_ENTRIES or time.monotonic() >= self.asked.get((link, block_of(address)), 0)

    def adopt(self, interfaces: Iterable[Interface]) -> None:
        for interface in interfaces:
            for address in interface.addresses:
                self.addresses[packed_mac(interface.mac), address.partition("/")[0]] = False

    def note_request(self, link: bytes, packet: Packet) -> None:
        put(self.requests, (link, block_of(packet.destination)), packet, _MOST_REQUESTS)

    def note_lease(self, lease: Lease) -> None:
        put(self.leases, (lease.mac, lease.address), lease, _MOST_LEASES)

    def hear_vm(self, packet: Packet) -> None:
        link = packet.frame[6:12] + packet.tags
        if packet.kind is Kind.NEIGHBOUR:
            if claim := replies.claimed_address(packet):
                put(self.addresses, (link, claim[0]), claim[1])
        elif replies.is_ping_reply(packet):
            put(self.pings, (packet.destination, packet.source), (True, float("inf")))
        elif refused := replies.refused_by(packet):
            self.talks.pop(refused.inbound_flow(), None)
        elif lease := requested_lease(packet):
            self.note_lease(lease)
        elif packet.kind in (Kind.TCP, Kind.UDP):
            put(self.sources, (link, packet.source), None, _MOST_REQUESTS)
            if packet.destination_port == dhcp6.SERVER_PORT:
                self._hear_dhcp6_client(packet)
        for group, is_whole in replies.reported_groups(packet):
            put(self.groups.get(link) or put(self.groups, link, {}, _MOST_REQUESTS), group, is_whole)

    def _hear_dhcp6_client(self, packet: Packet) -> None:
        if question := dhcp6.question(packet):
            put(self.clients, *question, _MOST_REQUESTS)
        for lease in dhcp6.requested_leases(packet):
            self.note_lease(lease)
        for lease in dhcp6.returned_leases(packet):
            self.leases.pop((lease.mac, lease.address), None)

    def hear_network(self, packet: Packet) -> None:
        """Only a reply to the guest's own question is believed."""
        if (serial := dhcp6.answered_serial(packet)) is not None and (client := self.clients.get(serial)):
            for lease in dhcp6.granted_leases(packet, client):
                self.note_lease(lease)

    def talk(self, flow: Flow) -> Talk:
        return put(self.talks, flow, self.talks.get(flow) or Talk())

    def note_payload(self, packet: Packet, to_vm: bool, at: float) -> None:
        talk = self.talk(packet.inbound_flow() if to_vm else packet.outbound_flow())
        talk.at = at
        if to_vm:
            talk.peer_at, talk.peer_bytes, talk.is_answered = at, packet.length, False
        elif at - talk.peer_at < _ANSWER_SECONDS:
            talk.is_answered = True

    def is_served(self, packet: Packet) -> bool:
        """Whether it is a datagram on a flow on which the VM answers."""
        return packet.kind is Kind.UDP and self.talks.get(packet.inbound_flow(), Talk()).is_answered

    def overhear(self, packet: Packet, to_vm: bool, at: float) -> None:
        """While the VM is awake, and has no gate."""
        if to_vm:
            self.hear_network(packet)
        else:
            self.hear_vm(packet)
        if packet.length and not packet.multicast:
            self.note_payload(packet, to_vm, at)
