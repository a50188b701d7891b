"""Just enough netlink for the agent, which has no pyroute2: interfaces, routes, sockets, firewall rules, conntrack."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator

from seamless.protocol.inventory import Interface, Route
from seamless.protocol.state import Endpoint

_HEADER = struct.Struct("IHHII")
_NETLINK_SOCK_DIAG, _NETLINK_NETFILTER = 4, 12
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST, _ACKNOWLEDGE, _DUMP = 0x1, 0x4, 0x300
_ERROR, _DONE = 2, 3
_NESTED = 0x8000
_RTM_GETLINK, _RTM_GETADDR, _RTM_GETROUTE = 18, 22, 26
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MTU, _IFLA_LINKINFO, _IFLA_INFO_KIND = 1, 3, 4, 18, 1
_IFA_ADDRESS, IFA_LOCAL = 1, 2
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_PRIORITY = 1, 4, 5, 6
_RTN_UNICAST = 1
_NFT_GETRULE, _NFT_GETCHAIN, _NFTA_CHAIN_POLICY, _NF_DROP = 0xA07, 0xA04, 5, bytes(4)
_CT_NEW = 0x100
_CT_BE_LIBERAL = b"\x08\x08"  # the flag, and the mask that selects it
_IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)


def _ask(protocol: int, kind: int, flags: int, body: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as link:
        link.settimeout(5)
        link.send(_HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 1, 0) + body)
        while True:
            data = link.recv(1 << 16)
            while data:
                length, reply = _HEADER.unpack_from(data)[:2]
                if reply in (_ERROR, _DONE):
                    code = -struct.unpack_from("i", data, _HEADER.size)[0]
                    if code > 0:
                        raise OSError(code, os.strerror(code))
                    return
                yield data[_HEADER.size : length]
                data = data[(length + 3) & ~3 :]


def attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while len(data) >= 4:
        length, kind = struct.unpack_from("HH", data)
        found[kind & ~_NESTED] = data[4:length]
        data = data[max(4, (length + 3) & ~3) :]
    return found


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _nest(kind: int, *members: bytes) -> bytes:
    return _attribute(kind | _NESTED, b"".join(members))


def _number(value: bytes) -> int:
    return int.from_bytes(value, "little")


def address_messages(family: int) -> Iterator[bytes]:
    return _ask(socket.NETLINK_ROUTE, _RTM_GETADDR, _DUMP, bytes([family]) + bytes(7))


def socket_messages(request: bytes) -> Iterator[bytes]:
    return _ask(_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP, request)


def interfaces() -> tuple[Interface, ...]:
    addresses: dict[int, list[str]] = {}
    for body in address_messages(socket.AF_UNSPEC):
        family, prefix, index = struct.unpack_from("BBxxI", body)
        found = attributes(body[8:])
        if family in _IP_FAMILIES:
            address = socket.inet_ntop(family, found.get(IFA_LOCAL) or found[_IFA_ADDRESS])
            addresses.setdefault(index, []).append(f"{address}/{prefix}")

    routes: dict[int, list[Route]] = {}
    for body in _ask(socket.NETLINK_ROUTE, _RTM_GETROUTE, _DUMP, bytes(12)):
        family, prefix, kind = struct.unpack_from("BB5xB", body)
        found = attributes(body[12:])
        if family in _IP_FAMILIES and kind == _RTN_UNICAST and _RTA_OIF in found:
            everything = bytes(4 if family == socket.AF_INET else 16)
            destination = f"{socket.inet_ntop(family, found.get(_RTA_DST, everything))}/{prefix}"
            gateway = socket.inet_ntop(family, found[_RTA_GATEWAY]) if _RTA_GATEWAY in found else None
            route = Route(destination, gateway, _number(found.get(_RTA_PRIORITY, b"")))
            routes.setdefault(_number(found[_RTA_OIF]), []).append(route)

    links = []
    for body in _ask(socket.NETLINK_ROUTE, _RTM_GETLINK, _DUMP, bytes(16)):
        index, found = _number(body[4:8]), attributes(body[16:])
        driver = attributes(found.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_KIND, b"").rstrip(b"\0")
        links.append(
            Interface(
                name=os.fsdecode(found[_IFLA_IFNAME].rstrip(b"\0")),
                index=index,
                mac=found.get(_IFLA_ADDRESS, b"").hex(":"),
                mtu=_number(found[_IFLA_MTU]),
                addresses=tuple(addresses.get(index, ())),
                routes=tuple(routes.get(index, ())),
                plain=driver in (b"", b"veth", b"bridge", b"bond"),
            )
        )
    return tuple(links)


def has_nftables_policy() -> bool:
    """Whether any rule exists, or any chain drops by default."""
    try:
        chains = [attributes(body[4:]) for body in _ask(_NETLINK_NETFILTER, _NFT_GETCHAIN, _DUMP, bytes(4))]
        drops = any(chain.get(_NFTA_CHAIN_POLICY) == _NF_DROP for chain in chains)
        return drops or any(True for _ in _ask(_NETLINK_NETFILTER, _NFT_GETRULE, _DUMP, bytes(4)))
    except OSError:  # A kernel without nftables.
        return False


def relax_conntrack(local: Endpoint, peer: Endpoint) -> None:
    """Have conntrack accept a TCP connection whose sequence numbers moved on without it. No entry is no error."""
    addresses = [end.address.removeprefix("::ffff:") if "." in end.address else end.address for end in (local, peer)]
    family, first = (socket.AF_INET6, 3) if ":" in addresses[0] else (socket.AF_INET, 1)
    hosts = [_attribute(first + side, socket.inet_pton(family, address)) for side, address in enumerate(addresses)]
    ports = [_attribute(2 + side, struct.pack("!H", end.port)) for side, end in enumerate((local, peer))]
    key = _nest(1, _nest(1, *hosts), _nest(2, _attribute(1, bytes([socket.IPPROTO_TCP])), *ports))
    change = _nest(4, _nest(1, _attribute(4, _CT_BE_LIBERAL), _attribute(5, _CT_BE_LIBERAL)))
    try:
        list(_ask(_NETLINK_NETFILTER, _CT_NEW, _ACKNOWLEDGE, bytes([family, 0, 0, 0]) + key + change))
    except OSError:
        return
