"""Make guarded connections show their sequence numbers, without stopping their processes.

The gate answers a peer's keep-alive probes with the numbers that it last saw leave the VM. Reading them with TCP
repair would mean freezing the process, and would not show a container's connection as it looks after NAT.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

from seamless.guest_agent import socket_table
from seamless.linux import procfs, sockets
from seamless.protocol.guest import Keepalive

_AT_ONCE = 200
_KEEPALIVE_OPTIONS = (sockets.OPTIONS["keepalive"], sockets.OPTIONS["keep_idle"])


def probe_peers(except_inodes: Collection[int]) -> tuple[Keepalive, ...]:
    """Returns how often the guest would probe them itself."""
    namespaces = {}
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            namespaces[os.readlink(f"/proc/{pid}/ns/net")] = pid
    connections = [
        (found.inode, found.peer)
        for pid in namespaces.values()
        for found in socket_table.outward_sockets(pid)
        if found.state == "established" and found.peer and found.inode and found.inode not in except_inodes
    ]
    holders, keepalives = socket_table.holders() if connections else {}, set()
    for first in range(0, len(connections), _AT_ONCE):
        with contextlib.ExitStack() as restore:
            least_quiet_seconds = 1.0
            for inode, peer in connections[first : first + _AT_ONCE]:
                with contextlib.suppress(OSError, KeyError):  # Closed meanwhile.
                    link = restore.enter_context(sockets.borrow(*min(holders[inode].items())))
                    least_quiet_seconds = min(least_quiet_seconds, sockets.quiet_seconds(link))
                    is_on, idle_seconds = own = [link.getsockopt(*option) for option in _KEEPALIVE_OPTIONS]
                    if is_on:
                        keepalives.add(Keepalive(peer, idle_seconds))
                    for (level, option), value in zip(_KEEPALIVE_OPTIONS, own):
                        restore.callback(link.setsockopt, level, option, value)
                        link.setsockopt(level, option, 1)
            # A probe leaves after one quiet second, and the kernel's timers may run an eighth late.
            time.sleep((1 - least_quiet_seconds) * 1.15 + 0.03)
    return tuple(keepalives)
