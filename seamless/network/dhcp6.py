"""DHCPv6's messages (RFC 8415), as far as a renewal needs them.

Each address is a `Lease` of its own. A guest cannot be asked whether it has a prefix, so all of a client's delegated
prefixes are one `Lease` under its link-local address, which it can confirm.
"""

import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv6Address
from typing import NamedTuple

from seamless.network.dhcp import Lease
from seamless.network.frames import Kind, Packet, ip_packet, packed

SERIAL_BITS = 24
SERVER_PORT, CLIENT_PORT = 547, 546
_SERVERS, _SERVERS_MAC = "ff02::1:2", b"\x33\x33\0\1\0\2"
_SOLICIT, _REQUEST, _CONFIRM, _RENEW, _REBIND, _REPLY, _RELEASE, _DECLINE = 1, 3, 4, 5, 6, 7, 8, 9
_CLIENT_ID, _IA_NA, _IA_ADDRESS, _WANTED, _ELAPSED, _IA_PD, _IA_PREFIX = 1, 3, 5, 6, 8, 25, 26
_USER_CLASS, _VENDOR_CLASS, _FQDN, _SOL_MAX_RT = 15, 16, 39, 82
_OPTION = struct.Struct("!HH")
_ADDRESS, _PREFIX = struct.Struct("!16s4xI"), struct.Struct("!4xIB16s")  # each with its valid lifetime
_IA_BYTES = 12  # IAID, T1 and T2
# With these a Rebind fits the least MTU.
_MOST_DUID_BYTES, _MOST_OPTION_BYTES, _MOST_CLIENT_BYTES, _MOST_BINDINGS = 130, 256, 700, 8
_MOST_MESSAGE_BYTES = 1500


class Client(NamedTuple):
    mac: str
    source: str  # its link-local address
    options: bytes  # by which a server knows it, starting with its DUID


class _Binding(NamedTuple):
    iaid: bytes
    address: str
    prefix_bits: int | None = None

    def __str__(self) -> str:
        return self.address if self.prefix_bits is None else f"{self.address}/{self.prefix_bits}"


def _option(code: int, value: bytes) -> bytes:
    return _OPTION.pack(code, len(value)) + value


def _options(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Up to the first that is cut short."""
    while len(data) >= _OPTION.size:
        code, size = _OPTION.unpack_from(data)
        if len(value := data[_OPTION.size : _OPTION.size + size]) < size:
            return
        yield code, value
        data = data[_OPTION.size + size :]


def _bindings(options: bytes) -> dict[_Binding, int]:
    """With their valid lifetimes. A hint at a prefix's length is none."""
    found: dict[_Binding, int] = {}
    for kind, association in _options(options):
        for code, value in _options(association[_IA_BYTES:]):
            if (kind, code) == (_IA_NA, _IA_ADDRESS) and len(value) >= _ADDRESS.size:
                (address, seconds), bits = _ADDRESS.unpack_from(value), None
            elif (kind, code) == (_IA_PD, _IA_PREFIX) and len(value) >= _PREFIX.size:
                seconds, bits, address = _PREFIX.unpack_from(value)
            else:
                continue
            if any(address) and len(found) < _MOST_BINDINGS:
                found[_Binding(association[:4], socket.inet_ntop(socket.AF_INET6, address), bits)] = seconds
    return found


def _associations(bindings: list[_Binding]) -> bytes:
    """With no times in them, which a server would take for wishes."""
    bodies: dict[tuple[int, bytes], bytes] = {}
    for iaid, address, bits in bindings:
        if bits is None:
            kind, option = _IA_NA, _option(_IA_ADDRESS, _ADDRESS.pack(packed(address), 0))
        else:
            kind, option = _IA_PD, _option(_IA_PREFIX, _PREFIX.pack(0, bits, packed(address)))
        bodies[kind, iaid] = bodies.get((kind, iaid), iaid.ljust(_IA_BYTES, b"\0")) + option
    return b"".join(_option(kind, body) for (kind, _), body in bodies.items())


def _leases(client: Client, bindings: list[_Binding]) -> list[Lease]:
    groups = {each.address: [each] for each in bindings if each.prefix_bits is None}
    if prefixes := [each for each in bindings if each.prefix_bits is not None]:
        groups[client.source] = prefixes
    return [
        Lease(client.mac, address, (client.options + _associations(group)).hex(), client.source)
        for address, group in groups.items()
    ]


def _read(packet: Packet, port: int, *kinds: int) -> bytes | None:
    """The options."""
    is_dhcp = packet.kind is Kind.UDP and packet.destination_port == port and ":" in packet.source
    is_whole = 4 <= len(packet.payload) == packet.length <= _MOST_MESSAGE_BYTES
    return packet.payload[4:] if is_dhcp and is_whole and packet.payload[0] in kinds else None


def _client(packet: Packet, options: bytes) -> Client | None:
    values = dict(_options(options))
    if not (0 < len(values.get(_CLIENT_ID, b"")) <= _MOST_DUID_BYTES and IPv6Address(packet.source).is_link_local):
        return None
    own = b""
    for code in (_CLIENT_ID, _FQDN, _VENDOR_CLASS, _USER_CLASS):
        if 0 < len(value := values.get(code, b"")) <= min(_MOST_OPTION_BYTES, _MOST_CLIENT_BYTES - len(own)):
            own += _option(code, value)
    return Client(packet.frame[6:12].hex(":"), packet.source, own)


def _named_leases(packet: Packet, *kinds: int) -> list[Lease]:
    if (options := _read(packet, SERVER_PORT, *kinds)) and (client := _client(packet, options)):
        return _leases(client, list(_bindings(options)))
    return []


def identity(duid: bytes, iaid: int, address: str) -> str:
    """Of an address that a server has in its records."""
    return (_option(_CLIENT_ID, duid[:_MOST_DUID_BYTES]) + _associations([_Binding(iaid.to_bytes(4), address)])).hex()


def requested_leases(packet: Packet) -> list[Lease]:
    """That the sender asks for itself, or says that it has."""
    return _named_leases(packet, _REQUEST, _CONFIRM, _RENEW, _REBIND)


def returned_leases(packet: Packet) -> list[Lease]:
    return _named_leases(packet, _RELEASE, _DECLINE)


def question(packet: Packet) -> tuple[int, Client] | None:
    """The serial number and the sender of a message whose reply may grant what it does not name, as in Rapid Commit."""
    options = _read(packet, SERVER_PORT, _SOLICIT, _REQUEST, _RENEW, _REBIND)
    return (int.from_bytes(packet.payload[1:4]), client) if options and (client := _client(packet, options)) else None


def answered_serial(packet: Packet) -> int | None:
    return int.from_bytes(packet.payload[1:4]) if _read(packet, CLIENT_PORT, _REPLY) else None


def _granted(reply: Packet, own_options: bytes) -> dict[_Binding, int]:
    options = reply.payload[4:]
    if dict(_options(options)).get(_CLIENT_ID) != dict(_options(own_options)).get(_CLIENT_ID):
        return {}
    return {binding: seconds for binding, seconds in _bindings(options).items() if seconds}


def granted_leases(reply: Packet, client: Client) -> list[Lease]:
    return _leases(client, list(_granted(reply, client.options)))


def granted_seconds(reply: Packet, lease: Lease) -> int:
    """0 for a refusal. Anything else that the server offers is of no use, as the guest does not hear of it."""
    granted = _granted(reply, own := bytes.fromhex(lease.identity))
    return min((granted[each] for each in _bindings(own) if each in granted), default=0)


def describe(lease: Lease) -> str:
    return ", ".join(map(str, _bindings(bytes.fromhex(lease.identity))))


def renewal(link: bytes, lease: Lease, serial: int) -> bytes:
    """A Rebind, which any server may answer. libvirt knows no `source`, but its dnsmasq takes the leased address."""
    required = _option(_ELAPSED, bytes(2)) + _option(_WANTED, _SOL_MAX_RT.to_bytes(2))
    message = bytes([_REBIND]) + serial.to_bytes(3) + bytes.fromhex(lease.identity) + required
    datagram = struct.pack("!HHH2x", CLIENT_PORT, SERVER_PORT, 8 + len(message)) + message
    return _SERVERS_MAC + link + ip_packet(socket.IPPROTO_UDP, lease.source or lease.address, _SERVERS, datagram, 1)
