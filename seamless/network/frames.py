"""Read Ethernet frames as far as the gate needs to, and write the few that it answers with."""

import enum
import socket
import struct
from dataclasses import dataclass
from typing import NamedTuple

FIN, SYN, RST, PSH, ACK, URG = 0x01, 0x02, 0x04, 0x08, 0x10, 0x20
_IPV4, _ARP, _RARP, _IPV6 = 0x0800, 0x0806, 0x8035, 0x86DD
_VLAN_TAGS = (0x8100, 0x88A8)
_IPV6_OPTIONS = (socket.IPPROTO_HOPOPTS, socket.IPPROTO_ROUTING, socket.IPPROTO_DSTOPTS)
_ECHO_REQUESTS = {(socket.IPPROTO_ICMP, 8), (socket.IPPROTO_ICMPV6, 128)}
_NEIGHBOUR_DISCOVERY = (135, 136)
_TCP_HEADER = struct.Struct("!HHIIBBHHH")
_TIMESTAMP_OPTION = 8
_CHECKSUM_AT = {socket.IPPROTO_TCP: 16, socket.IPPROTO_UDP: 6}
# Initiation, response and cookie, by their first four bytes and their length.
_WIREGUARD_HANDSHAKES = {(b"\1\0\0\0", 148), (b"\2\0\0\0", 92), (b"\3\0\0\0", 64)}


class Kind(enum.Enum):
    NEIGHBOUR = "ARP or NDP"
    PING = "ping"
    ICMP = "ICMP"
    TCP = "TCP"
    UDP = "UDP"
    OTHER_IP = "IP"  # a fragment, or another protocol
    OTHER = "Ethernet"


class Flow(NamedTuple):
    """A conversation, seen from the VM."""

    protocol: str  # "tcp" or "udp"
    address: str
    port: int
    peer: str
    peer_port: int


@dataclass(frozen=True, slots=True)
class Packet:
    frame: bytes
    kind: Kind
    tagged: bool = False
    source: str = ""
    destination: str = ""  # for ARP and NDP, the address asked about
    source_port: int = 0
    destination_port: int = 0
    length: int = 0  # of the TCP or UDP payload, even if the frame was captured short
    payload: bytes = b""
    flags: int = 0
    seq: int = 0
    ack: int = 0
    window: int = 0
    timestamp: int | None = None
    message: bytes = b""  # of ARP or ICMP

    @property
    def multicast(self) -> bool:
        return bool(self.frame and self.frame[0] & 1)

    @property
    def tags(self) -> bytes:
        return self.frame[12 : _ethertype_at(self.frame)] if self.tagged else b""

    @property
    def opens(self) -> bool:
        return self.flags & (SYN | ACK | RST) == SYN

    def inbound_flow(self) -> Flow:
        return Flow(self.kind.name.lower(), self.destination, self.destination_port, self.source, self.source_port)

    def outbound_flow(self) -> Flow:
        return Flow(self.kind.name.lower(), self.source, self.source_port, self.destination, self.destination_port)

    def describe(self) -> str:
        if self.kind not in (Kind.TCP, Kind.UDP):
            return f"{self.kind.value} packet from {self.source or self.frame[6:12].hex(':')}"
        what = "connection" if self.opens else "close" if self.flags & (FIN | RST) else "data"
        return f"{self.kind.value} {what} from {self.source} port {self.source_port} to port {self.destination_port}"


def parse(frame: bytes) -> Packet:
    """Never raises: what cannot be read is `Kind.OTHER`."""
    try:
        return _parse(frame)
    except (struct.error, IndexError, ValueError):
        return Packet(frame, Kind.OTHER)


def _ethertype_at(frame: bytes) -> int:
    at = 12
    while struct.unpack_from("!H", frame, at)[0] in _VLAN_TAGS:
        if (at := at + 4) > 20:
            raise ValueError("more than two tags")
    return at


def _parse(frame: bytes) -> Packet:
    at = _ethertype_at(frame)
    ethertype, tagged, ip = int.from_bytes(frame[at : at + 2]), at > 12, frame[at + 2 :]
    if ethertype == _ARP:
        return Packet(frame, Kind.NEIGHBOUR, tagged, _text(ip[14:18], 4), _text(ip[24:28], 4), message=ip[:28])
    if ethertype == _IPV4:
        total, fragment, protocol = struct.unpack_from("!2xH2xHxB", ip)
        source, destination, start = _text(ip[12:16], 4), _text(ip[16:20], 4), (ip[0] & 15) * 4
        if fragment & 0x3FFF:
            protocol = socket.IPPROTO_FRAGMENT
    elif ethertype == _IPV6:
        total, protocol = struct.unpack_from("!4xHB", ip)
        source, destination, start, total = _text(ip[8:24], 6), _text(ip[24:40], 6), 40, total + 40
        while protocol in _IPV6_OPTIONS:
            protocol, start = ip[start], start + (ip[start + 1] + 1) * 8
    else:
        return Packet(frame, Kind.OTHER, tagged)

    body, length = ip[start:total], max(0, total - start)
    if protocol == socket.IPPROTO_TCP:
        source_port, port, seq, ack, offset, flags, window, _, _ = _TCP_HEADER.unpack_from(body)
        header = (offset >> 4) * 4
        segment = (max(0, length - header), body[header:], flags, seq, ack, window, _timestamp(body[20:header]))
        return Packet(frame, Kind.TCP, tagged, source, destination, source_port, port, *segment)
    if protocol == socket.IPPROTO_UDP:
        source_port, port = struct.unpack_from("!HH4x", body)
        return Packet(frame, Kind.UDP, tagged, source, destination, source_port, port, length - 8, body[8:])
    if protocol == socket.IPPROTO_ICMPV6 and body[0] in _NEIGHBOUR_DISCOVERY:
        return Packet(frame, Kind.NEIGHBOUR, tagged, source, _text(body[8:24], 6), message=body)
    if protocol in (socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6):
        kind = Kind.PING if (protocol, body[0]) in _ECHO_REQUESTS else Kind.ICMP
        return Packet(frame, kind, tagged, source, destination, message=body)
    return Packet(frame, Kind.OTHER_IP, tagged, source, destination)


def _text(address: bytes, version: int) -> str:
    return socket.inet_ntop(socket.AF_INET if version == 4 else socket.AF_INET6, address)


def _timestamp(options: bytes) -> int | None:
    while len(options) >= 10 and options[0]:
        if options[0] == _TIMESTAMP_OPTION:
            return int.from_bytes(options[2:6])
        options = options[1 if options[0] == 1 else max(2, options[1]) :]
    return None


def is_wireguard_keepalive(packet: Packet) -> bool:
    """A transport message with nothing in it."""
    return packet.kind is Kind.UDP and (packet.payload[:4], packet.length) == (b"\4\0\0\0", 32)


def is_wireguard_handshake(packet: Packet) -> bool:
    return packet.kind is Kind.UDP and (packet.payload[:4], packet.length) in _WIREGUARD_HANDSHAKES


def is_wireguard_upkeep(packet: Packet) -> bool:
    return is_wireguard_keepalive(packet) or is_wireguard_handshake(packet)


def tcp_reply(
    to: Packet, flags: int, seq: int, ack: int, window: int, timestamp: int | None = None, payload: bytes = b""
) -> bytes:
    """A segment that goes back to where the untagged segment `to` came from."""
    options = b""
    if timestamp is not None and to.timestamp is not None:
        options = struct.pack("!BBBBII", 1, 1, _TIMESTAMP_OPTION, 10, timestamp, to.timestamp)
    offset = (_TCP_HEADER.size + len(options)) // 4 << 4
    header = _TCP_HEADER.pack(
        to.destination_port, to.source_port, seq % 2**32, ack % 2**32, offset, flags, window, 0, 0
    )
    packet = ip_packet(socket.IPPROTO_TCP, to.destination, to.source, header + options + payload)
    return to.frame[6:12] + to.frame[:6] + packet


def packed(address: str) -> bytes:
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address)


def packed_mac(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


def ip_packet(
    protocol: int, source: str, destination: str, body: bytes, hops: int = 64, alerts_routers: bool = False
) -> bytes:
    """With its EtherType before it, and the body's checksum filled in."""
    addresses, at = packed(source) + packed(destination), _CHECKSUM_AT.get(protocol, 2)
    pseudo_header = b"" if protocol == socket.IPPROTO_ICMP else addresses + struct.pack("!HH", protocol, len(body))
    checksum = _checksum(pseudo_header + body)
    if protocol == socket.IPPROTO_UDP and not any(checksum):  # That would mean none, which IPv6 forbids.
        checksum = b"\xff\xff"
    body = body[:at] + checksum + body[at + 2 :]
    if alerts_routers:
        protocol, body = socket.IPPROTO_HOPOPTS, bytes([protocol, 0, 5, 2, 0, 0, 1, 0]) + body
    if ":" in source:
        return struct.pack("!HIHBB", _IPV6, 6 << 28, len(body), protocol, hops) + addresses + body
    start = struct.pack("!BBHHHBB", 0x45, 0, 20 + len(body), 0, 0x4000, hops, protocol)
    return _IPV4.to_bytes(2) + start + _checksum(start + addresses) + addresses + body


def _checksum(data: bytes) -> bytes:
    # 65536 is 1 modulo 65535, so the whole number's remainder is the ones' complement sum of its words.
    total = int.from_bytes(data + b"\0" * (len(data) % 2)) % 0xFFFF
    return ((0xFFFF - total) % 0xFFFF if any(data) else 0xFFFF).to_bytes(2)


def announcement(mac: str) -> bytes:
    """The RARP request by which a migrated VM tells the switches where its address now is."""
    address = packed_mac(mac)
    request = struct.pack("!HHHBBH", _RARP, 1, _IPV4, 6, 4, 3) + (address + bytes(4)) * 2
    return (b"\xff" * 6 + address + request).ljust(60, b"\0")
