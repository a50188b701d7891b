"""Make guarded connections show their sequence numbers, without stopping their processes.

The gate answers a peer's keep-alive probes with the numbers that it last saw leave the VM. Reading them with TCP
repair would mean freezing the process, and would not show a container's connection as it looks after NAT.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Collection

from seamless.guest_agent import socket_table
from seamless.linux import procfs, sockets

_AT_ONCE = 200
_MOST = 5000
_KEEPALIVE_OPTIONS = (sockets.OPTIONS["keep_idle"], sockets.OPTIONS["keepalive"])


def probe_peers(except_inodes: Collection[int]) -> None:
    namespaces = {}
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            namespaces[os.readlink(f"/proc/{pid}/ns/net")] = pid
    inodes = [
        found.inode
        for pid in namespaces.values()
        for found in socket_table.outward_sockets(pid)
        if found.state == "established" and found.inode and found.inode not in except_inodes
    ][:_MOST]
    holders = socket_table.holders() if inodes else {}
    for first in range(0, len(inodes), _AT_ONCE):
        with contextlib.ExitStack() as restore:
            for inode in inodes[first : first + _AT_ONCE]:
                with contextlib.suppress(OSError, KeyError):  # Closed meanwhile.
                    _probe_now(restore.enter_context(sockets.borrow(*min(holders[inode].items()))), restore)
            time.sleep(0.03)  # The keep-alive timer fires at the next tick.


def _probe_now(link: socket.socket, restore: contextlib.ExitStack) -> None:
    for level, option in reversed(_KEEPALIVE_OPTIONS):
        restore.callback(link.setsockopt, level, option, link.getsockopt(level, option))
        link.setsockopt(level, option, 1)
