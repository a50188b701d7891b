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

_AT_ONCE = 200
_MOST = 2000
_KEEPALIVE_OPTIONS = (sockets.OPTIONS["keepalive"], sockets.OPTIONS["keep_idle"])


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
            least_quiet_seconds = 1.0
            for inode in inodes[first : first + _AT_ONCE]:
                with contextlib.suppress(OSError, KeyError):  # Closed meanwhile.
                    link = restore.enter_context(sockets.borrow(*min(holders[inode].items())))
                    least_quiet_seconds = min(least_quiet_seconds, sockets.quiet_seconds(link))
                    for level, option in _KEEPALIVE_OPTIONS:
                        restore.callback(link.setsockopt, level, option, link.getsockopt(level, option))
                        link.setsockopt(level, option, 1)
            # A probe leaves after one quiet second, and the kernel's timers may run an eighth late.
            time.sleep((1 - least_quiet_seconds) * 1.15 + 0.03)
