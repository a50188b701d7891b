"""The IPv4 addresses that expire, from rtnetlink(7). DHCP clients give an address the lifetime of its lease."""

from __future__ import annotations

import socket
import struct
import time
from dataclasses import dataclass

from seamless.linux import netlink

_IFA_CACHEINFO = 6
_INFINITY_LIFE_TIME = 0xFFFFFFFF
_IFADDRMSG = struct.Struct("=BBBBI")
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
    found = (parse_address(body, time.monotonic()) for body in netlink.address_messages(socket.AF_INET))
    return [address for address in found if address is not None]


def parse_address(message: bytes, now: float) -> ExpiringAddress | None:
    """The body of an RTM_NEWADDR message. None for a permanent address."""
    index = _IFADDRMSG.unpack_from(message)[-1]
    attributes = netlink.attributes(message[_IFADDRMSG.size :])
    _, valid_seconds, _, stamp = _IFA_CACHEINFO_FIELDS.unpack(attributes[_IFA_CACHEINFO])
    if valid_seconds == _INFINITY_LIFE_TIME:
        return None
    # Jiffies and the monotonic clock start a moment apart, so a fresh stamp may lie just ahead.
    age = max(0.0, (now - stamp / 100 + 60) % _STAMP_WRAP_SECONDS - 60)
    address = socket.inet_ntoa(attributes[netlink.IFA_LOCAL])
    return ExpiringAddress(index, socket.if_indextoname(index), address, now - age, now + valid_seconds)
