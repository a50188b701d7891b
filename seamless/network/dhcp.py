"""DHCPv4's messages (RFC 2131), as far as a renewal needs them."""

import contextlib
import socket
import struct
from dataclasses import dataclass

from seamless.network.frames import Kind, Packet, ip_packet, packed

SERIAL_BITS = 32
_HEADER = struct.Struct("!BBBxI4x4s12x6s202x4s")  # op, htype, hlen, xid, ciaddr, chaddr and the cookie
_COOKIE = bytes.fromhex("63825363")
_SERVER_PORT, _CLIENT_PORT = 67, 68
_HOSTNAME, _REQUESTED, _SECONDS, _TYPE, _VENDOR, _CLIENT_ID, _FQDN, _END = 12, 50, 51, 53, 60, 61, 81, 255
_DISCOVER, _REQUEST, _ACK, _NAK = b"\1", b"\3", b"\5", b"\6"
_LEAST_BYTES = 300


@dataclass(frozen=True)
class Lease:
    """Of either family. The journal stores this."""

    mac: str
    address: str
    identity: str = ""  # the options by which the server knows the client, in hexadecimal
    source: str = ""  # the link-local address of a DHCPv6 client


def _encoded(options: dict[int, bytes]) -> bytes:
    return b"".join(bytes([code, len(value[:255])]) + value[:255] for code, value in options.items() if value)


def identity(client_id: bytes, hostname: str = "") -> str:
    return _encoded({_CLIENT_ID: client_id, _HOSTNAME: hostname.encode()}).hex()


def _read(packet: Packet, port: int) -> tuple[int, bytes, bytes, dict[int, bytes]] | None:
    if packet.kind is Kind.UDP and packet.destination_port == port and ":" not in packet.source:
        with contextlib.suppress(struct.error):
            *_, serial, address, mac, cookie = _HEADER.unpack_from(packet.payload)
            options, rest = {}, packet.payload[_HEADER.size :]
            while len(rest := rest.lstrip(b"\0")) >= 2 and rest[0] != _END:
                options[rest[0]], rest = rest[2 : 2 + rest[1]], rest[2 + rest[1] :]
            return (serial, address, mac, options) if cookie == _COOKIE else None
    return None


def requested_lease(packet: Packet) -> Lease | None:
    """That the sender asks for itself."""
    if message := _read(packet, _SERVER_PORT):
        _, address, mac, options = message
        address = options.get(_REQUESTED, address)
        if options.get(_TYPE) == _REQUEST and mac == packet.frame[6:12] and len(address) == 4 and any(address):
            own = {code: options.get(code, b"") for code in (_CLIENT_ID, _HOSTNAME, _VENDOR, _FQDN)}
            return Lease(mac.hex(":"), socket.inet_ntoa(address), _encoded(own).hex())
    return None


def is_discovery(packet: Packet) -> bool:
    return bool((message := _read(packet, _SERVER_PORT)) and message[3].get(_TYPE) == _DISCOVER)


def describe(lease: Lease) -> str:
    return lease.address


def renewal(link: bytes, lease: Lease, serial: int) -> bytes:
    """It is broadcast, as in the state REBINDING, so that the server need not be known."""
    header = _HEADER.pack(1, 1, 6, serial, packed(lease.address), link[:6], _COOKIE)
    message = header + _encoded({_TYPE: _REQUEST}) + bytes.fromhex(lease.identity) + bytes([_END])
    message = message.ljust(_LEAST_BYTES, b"\0")
    datagram = struct.pack("!HHH2x", _CLIENT_PORT, _SERVER_PORT, 8 + len(message)) + message
    return b"\xff" * 6 + link + ip_packet(socket.IPPROTO_UDP, lease.address, "255.255.255.255", datagram)


def answered_serial(packet: Packet) -> int | None:
    message = _read(packet, _CLIENT_PORT)
    return message[0] if message and message[3].get(_TYPE) in (_ACK, _NAK) else None


def granted_seconds(reply: Packet, lease: Lease) -> int:
    """0 for a refusal."""
    options = message[3] if (message := _read(reply, _CLIENT_PORT)) else {}
    return int.from_bytes(options.get(_SECONDS, b"")[:4]) if options.get(_TYPE) == _ACK else 0
