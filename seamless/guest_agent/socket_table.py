"""The guest's TCP and UDP sockets, and who holds them."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator

from seamless.linux import procfs
from seamless.linux.sockets import TCP_ESTABLISHED, TCP_LISTEN
from seamless.protocol.inventory import Socket
from seamless.protocol.state import Endpoint

_STATES = {TCP_ESTABLISHED: "established", TCP_LISTEN: "listening"}


def _endpoint(field: str) -> Endpoint:
    digits, port = field.split(":")
    words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
    packed = struct.pack(f"{len(words)}I", *words).removeprefix(bytes(10) + b"\xff\xff")  # IPv4 on an IPv6 socket
    return Endpoint(socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed), int(port, 16))


def _sockets(pid: int | str) -> Iterator[Socket]:
    for table in ("tcp", "tcp6", "udp", "udp6"):
        try:
            rows = [line.split() for line in procfs.text(f"/proc/{pid}/net/{table}").splitlines()[1:]]
        except OSError:  # No IPv6, or the process has ended.
            continue
        for row in rows:
            local, peer = _endpoint(row[1]), _endpoint(row[2])
            state = "bound" if table.startswith("udp") else _STATES.get(int(row[3], 16), "transient")
            yield Socket(int(row[9]), table[:3], state, local, peer if peer.port else None)


def _is_loopback(found: Socket) -> bool:
    address = found.local.address
    return address.startswith("127.") or address in ("::1", found.peer.address if found.peer else "")


def outward_sockets(pid: int | str = "self") -> Iterator[Socket]:
    """The sockets of a process's network namespace, less those that only the guest itself can reach."""
    return (found for found in _sockets(pid) if not _is_loopback(found))


def loopback_connections() -> tuple[int, ...]:
    """Their inodes."""
    return tuple(found.inode for found in _sockets("self") if found.state == "established" and _is_loopback(found))


def holders() -> dict[int, dict[int, int]]:
    """For each socket's inode, the processes that hold it, each with a descriptor for it."""
    found: dict[int, dict[int, int]] = {}
    for pid in procfs.pids():
        for descriptor, link in procfs.descriptors(pid).items():
            if inode := procfs.socket_inode(link):
                found.setdefault(inode, {})[pid] = descriptor
    return found


def listening_ports() -> frozenset[int]:
    return frozenset(found.local.port for found in outward_sockets() if found.state == "listening")
