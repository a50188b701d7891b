"""The IPv4 addresses and when they expire, from rtnetlink(7). Most DHCP clients give them their leases' lifetimes."""

from __future__ import annotations

import math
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
class Address:
    index: int
    interface: str
    address: str
    updated_at: float  # on the monotonic clock
    expires_at: float  # infinite for a permanent one


def ipv4_addresses() -> list[Address]:
    return [parse_address(body, time.monotonic()) for body in netlink.address_messages(socket.AF_INET)]


def parse_address(message: bytes, now: float) -> Address:
    """The body of an RTM_NEWADDR message."""
    index = _IFADDRMSG.unpack_from(message)[-1]
    attributes = netlink.attributes(message[_IFADDRMSG.size :])
    _, valid_seconds, _, stamp = _IFA_CACHEINFO_FIELDS.unpack(attributes[_IFA_CACHEINFO])
    if valid_seconds == _INFINITY_LIFE_TIME:
        valid_seconds = math.inf
    # Jiffies and the monotonic clock start a moment apart, so a fresh stamp may lie just ahead.
    age = max(0.0, (now - stamp / 100 + 60) % _STAMP_WRAP_SECONDS - 60)
    address = socket.inet_ntoa(attributes[netlink.IFA_LOCAL])
    return Address(index, socket.if_indextoname(index), address, now - age, now + valid_seconds)
