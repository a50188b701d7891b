"""The IPv4 addresses that expire, from rtnetlink(7). DHCP clients give an address the lifetime of its lease."""

from __future__ import annotations

import os
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass

_NLMSG_ERROR, _NLMSG_DONE, _RTM_GETADDR = 2, 3, 22
_NLM_F_REQUEST_DUMP = 0x301
_IFA_LOCAL, _IFA_CACHEINFO = 2, 6
_INFINITY_LIFE_TIME = 0xFFFFFFFF
_NLMSGHDR = struct.Struct("=IHHII")
_IFADDRMSG = struct.Struct("=BBBBI")
_RTATTR = struct.Struct("=HH")
_IFA_CACHEINFO_FIELDS = struct.Struct("=IIII")  # preferred and valid seconds left; created and updated stamps
_STAMP_WRAP_SECONDS = 2**32 / 100  # The stamps count hundredths of a second since the boot.


@dataclass(frozen=True)
class ExpiringAddress:
    index: int
    interface: str
    address: str
    updated_at: float  # on the monotonic clock
    expires_at: float


def expiring_addresses() -> list[ExpiringAddress]:
    found: list[ExpiringAddress] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        link.settimeout(5)
        header = _NLMSGHDR.pack(_NLMSGHDR.size + _IFADDRMSG.size, _RTM_GETADDR, _NLM_F_REQUEST_DUMP, 1, 0)
        link.send(header + _IFADDRMSG.pack(socket.AF_INET, 0, 0, 0, 0))
        while True:
            for kind, body in _records(link.recv(1 << 16), _NLMSGHDR):
                if kind == _NLMSG_DONE:
                    return found
                if kind == _NLMSG_ERROR:
                    number = -struct.unpack_from("=i", body)[0]
                    raise OSError(number, os.strerror(number))
                address = parse_address(body, time.monotonic())
                if address is not None:
                    found.append(address)


def parse_address(message: bytes, now: float) -> ExpiringAddress | None:
    """The body of an RTM_NEWADDR message. None for a permanent address."""
    index = _IFADDRMSG.unpack_from(message)[-1]
    attributes = dict(_records(message[_IFADDRMSG.size :], _RTATTR))
    _, valid_seconds, _, stamp = _IFA_CACHEINFO_FIELDS.unpack(attributes[_IFA_CACHEINFO])
    if valid_seconds == _INFINITY_LIFE_TIME:
        return None
    # Jiffies and the monotonic clock start a moment apart, so a fresh stamp may lie just ahead.
    age = max(0.0, (now - stamp / 100 + 60) % _STAMP_WRAP_SECONDS - 60)
    address = socket.inet_ntoa(attributes[_IFA_LOCAL])
    return ExpiringAddress(index, socket.if_indextoname(index), address, now - age, now + valid_seconds)


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and attributes alike start with a length and a type, and are padded to four bytes."""
    offset = 0
    while offset + header.size <= len(data):
        length, kind = header.unpack_from(data, offset)[:2]
        yield kind, data[offset + header.size : offset + length]
        offset += (max(length, header.size) + 3) & ~3
