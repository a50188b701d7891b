"""The kernel's tables of TCP and UDP sockets, in /proc/PID/net."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from seamless.linux import procfs
from seamless.protocol.state import Endpoint


@dataclass(frozen=True)
class Row:
    local: Endpoint  # IPv4 on an IPv6 socket is given as IPv4
    peer: Endpoint
    state: int
    uid: int
    inode: int  # 0 if only the kernel holds the socket


def _endpoint(field: str) -> Endpoint:
    digits, port = field.split(":")
    words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
    packed = struct.pack(f"{len(words)}I", *words).removeprefix(bytes(10) + b"\xff\xff")
    return Endpoint(socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed), int(port, 16))


def socket_rows(process: int | str, protocol: str) -> Iterator[Row]:
    """The "tcp" or "udp" sockets of a process's network namespace, of both IP versions."""
    for table in (protocol, f"{protocol}6"):
        try:
            lines = procfs.text(f"/proc/{process}/net/{table}").splitlines()[1:]
        except OSError:  # No IPv6, or the process has ended.
            continue
        for words in map(str.split, lines):
            yield Row(_endpoint(words[1]), _endpoint(words[2]), int(words[3], 16), int(words[7]), int(words[9]))
