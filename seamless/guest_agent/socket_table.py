"""The guest's TCP and UDP sockets, and who holds them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from seamless.linux import procfs
from seamless.linux.socket_rows import socket_rows
from seamless.linux.sockets import TCP_ESTABLISHED, TCP_LISTEN
from seamless.protocol.inventory import Socket

_STATES = {TCP_ESTABLISHED: "established", TCP_LISTEN: "listening"}


def _sockets(pid: int | str) -> Iterator[Socket]:
    for protocol in ("tcp", "udp"):
        for row in socket_rows(pid, protocol):
            state = "bound" if protocol == "udp" else _STATES.get(row.state, "transient")
            yield Socket(row.inode, protocol, state, row.local, row.peer if row.peer.port else None)


def _is_loopback(found: Socket) -> bool:
    address = found.local.address
    return address.startswith("127.") or address in ("::1", found.peer.address if found.peer else "")


def outward_sockets(pid: int | str = "self") -> Iterator[Socket]:
    """The sockets of a process's network namespace, less those that only the guest itself can reach."""
    return (found for found in _sockets(pid) if not _is_loopback(found))


def loopback_connections() -> tuple[int, ...]:
    """Their inodes."""
    return tuple(found.inode for found in _sockets("self") if found.state == "established" and _is_loopback(found))


def holders(pids: Iterable[int] | None = None) -> dict[int, dict[int, int]]:
    """For each socket's inode, the processes that hold it, each with a descriptor for it."""
    found: dict[int, dict[int, int]] = {}
    for pid in procfs.pids() if pids is None else pids:
        for descriptor, link in procfs.descriptors(pid).items():
            if inode := procfs.socket_inode(link):
                found.setdefault(inode, {})[pid] = descriptor
    return found


def listening_ports() -> frozenset[int]:
    return frozenset(found.local.port for found in outward_sockets() if found.state == "listening")
