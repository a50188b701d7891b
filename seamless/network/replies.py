"""The frames that a guest's kernel would answer with, and those by which the gate questions it."""

import ipaddress
import socket
import struct
from collections.abc import Iterator

from seamless.network.frames import ACK, RST, Kind, Packet, ip_packet, packed, parse, tcp_reply

_ARP = struct.Struct("!HHHBBH6s4s6s4s")
_ARP_START = (0x0806, 1, 0x0800, 6, 4)
_SOLICITATION, _ADVERTISEMENT = 135, 136
_GROUP_QUERY, _GROUP_REPORT, _GROUPS_REPORT = 130, 131, 143
_ROUTER, _SOLICITED, _OVERRIDE = 0x80, 0x40, 0x20
_ALL_NODES, _ASKER = "ff02::1", "fe80::5e:a3ff:fe1e:5500"
_QUOTED_BYTES = 500


def _is_ipv6(packet: Packet) -> bool:
    return ":" in packet.source


def _back(to: Packet, mac: bytes, packet: bytes) -> bytes:
    return (to.frame[6:12] + mac + to.tags + packet).ljust(60, b"\0")


def _icmp(source: str, destination: str, message: bytes, hops: int = 64, alerts_routers: bool = False) -> bytes:
    protocol = socket.IPPROTO_ICMPV6 if ":" in source else socket.IPPROTO_ICMP
    return ip_packet(protocol, source, destination, message, hops, alerts_routers)


def _multicast_mac(group: str) -> bytes:
    return b"\x33\x33" + packed(group)[-4:]


def asks_for_address(packet: Packet) -> bool:
    """An ARP or NDP packet may also be an answer, or an announcement."""
    if _is_ipv6(packet):
        return packet.message[0] == _SOLICITATION
    return packet.message[6:8] == b"\0\1" and packet.source != packet.destination


def claimed_address(packet: Packet) -> tuple[str, bool] | None:
    """That the sender of an ARP or NDP packet says it has, and whether it says that it is a router."""
    if not _is_ipv6(packet):
        return None if packet.source == "0.0.0.0" else (packet.source, False)
    return (packet.destination, bool(packet.message[4] & _ROUTER)) if packet.message[0] == _ADVERTISEMENT else None


def neighbour_reply(to: Packet, mac: bytes, is_router: bool) -> bytes:
    address = packed(to.destination)
    if not _is_ipv6(to):
        return _back(to, mac, _ARP.pack(*_ARP_START, 2, mac, address, to.message[8:14], packed(to.source)))
    is_probe = to.source == "::"  # of somebody who is about to take the address
    flags = _ROUTER * is_router | _SOLICITED * (not is_probe) | _OVERRIDE
    message = struct.pack("!B3xB3x", _ADVERTISEMENT, flags) + address + b"\2\1" + mac
    frame = _back(to, mac, _icmp(to.destination, _ALL_NODES if is_probe else to.source, message, 255))
    return _multicast_mac(_ALL_NODES) + frame[6:] if is_probe else frame


def neighbour_request(link: bytes, asker: bytes, address: str, source: str = "0.0.0.0") -> bytes:
    """To a NIC's MAC address and VLAN tags. Without a `source`, ARP leaves no entry in the answerer's cache."""
    if ":" in address:
        message = struct.pack("!B7x", _SOLICITATION) + packed(address) + b"\1\1" + asker
        packet = _icmp(_ASKER, address, message, 255)
    else:
        packet = _ARP.pack(*_ARP_START, 1, asker, packed(source), bytes(6), packed(address))
    return (link[:6] + asker + link[6:] + packet).ljust(60, b"\0")


def is_ping_reply(packet: Packet) -> bool:
    return packet.kind is Kind.ICMP and packet.message[0] == (129 if _is_ipv6(packet) else 0)


def ping_reply(to: Packet) -> bytes:
    message = bytes([129 if _is_ipv6(to) else 0, 0, 0, 0]) + to.message[4:]
    return _back(to, to.frame[:6], _icmp(to.destination, to.source, message))


def refused_by(packet: Packet) -> Packet | None:
    """The datagram that an ICMP error quotes."""
    if packet.kind is not Kind.ICMP or packet.message[0] != (1 if _is_ipv6(packet) else 3):
        return None
    quoted = parse(packet.frame[: 14 + len(packet.tags)] + packet.message[8:])
    return quoted if quoted.kind is Kind.UDP else None


def refusal(to: Packet) -> bytes:
    """Of an untagged SYN or datagram for a closed port."""
    if to.kind is Kind.TCP:
        return tcp_reply(to, RST | ACK, 0, to.seq + 1 + to.length, 0)
    message = (b"\1\4" if _is_ipv6(to) else b"\3\3") + bytes(6) + to.frame[14 : 14 + _QUOTED_BYTES]
    return _back(to, to.frame[:6], _icmp(to.destination, to.source, message))


def solicited_group(address: str) -> str:
    """The multicast group in which an IPv6 address is asked for."""
    return str(ipaddress.IPv6Address(packed("ff02::1:ff00:0")[:13] + packed(address)[13:]))


def is_group_query(packet: Packet) -> bool:
    return packet.kind is Kind.ICMP and _is_ipv6(packet) and packet.message[0] == _GROUP_QUERY


def queried_group(query: Packet) -> str:
    """Empty if it asks for all."""
    group = query.message[8:24]
    return str(ipaddress.IPv6Address(group)) if len(group) == 16 and any(group) else ""


def group_query(mac: bytes, asker: bytes) -> bytes:
    """MLDv2, to be answered within a millisecond."""
    message = struct.pack("!B3xH2x20x", _GROUP_QUERY, 1)
    return mac + asker + _icmp(_ASKER, _ALL_NODES, message, 1, alerts_routers=True)


def group_report(mac: bytes, source: str, group: str) -> bytes:
    """MLDv1, which every querier takes."""
    message = struct.pack("!B7x", _GROUP_REPORT) + packed(group)
    return _multicast_mac(group) + mac + _icmp(source, group, message, 1, alerts_routers=True)


def reported_groups(packet: Packet) -> Iterator[tuple[str, bool]]:
    """Each with whether the report names all of its sender's, as one in MLDv2 does that answers a query.

    A guest that has heard an MLDv1 querier answers every query in that version, with a report for each group.
    """
    if packet.kind is not Kind.ICMP or not _is_ipv6(packet):
        return
    if packet.message[0] == _GROUP_REPORT and len(packet.message) >= 24:
        yield str(ipaddress.IPv6Address(packet.message[8:24])), False
    elif packet.message[0] == _GROUPS_REPORT:
        records = packet.message[8:]
        while len(records) >= 20:
            kind, extra_words, sources = struct.unpack_from("!BBH", records)
            if kind in (1, 2):
                yield str(ipaddress.IPv6Address(records[4:20])), True
            records = records[20 + 16 * sources + 4 * extra_words :]


def is_magic(frame: bytes, mac: bytes) -> bool:
    """Wake-on-LAN, in a frame of any kind."""
    return b"\xff" * 6 + mac * 16 in frame
