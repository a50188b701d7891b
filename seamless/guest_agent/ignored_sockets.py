"""The network sockets of ignored processes."""

from __future__ import annotations

from collections.abc import Collection

from seamless.guest_agent import socket_table
from seamless.linux import procfs
from seamless.protocol.inventory import Socket

_MOST_SOCKETS = 256


class IgnoredSockets:
    """Looks through the processes' descriptors only when there is a socket that it has not seen before."""

    def __init__(self) -> None:
        self._pids: frozenset[int] = frozenset()
        self._seen: set[int] = set()
        self._held: set[int] = set()

    def read(self, pids: Collection[int]) -> tuple[Socket, ...]:
        if not pids:
            return ()
        sockets = [each for each in socket_table.outward_sockets() if each.inode and each.state != "listening"]
        inodes = {each.inode for each in sockets}
        if inodes - self._seen or self._pids != frozenset(pids):
            self._held = {procfs.socket_inode(link) for pid in pids for link in procfs.descriptors(pid).values()}
        self._pids, self._seen = frozenset(pids), inodes
        return tuple(each for each in sockets if each.inode in self._held)[:_MOST_SOCKETS]
