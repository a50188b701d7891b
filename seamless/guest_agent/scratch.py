"""A process and a network of the agent's own, to practise on. The guest's firewall does not reach in there."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence

from seamless.guest_agent.emulation import fixed_addresses
from seamless.linux import libc, procfs, sockets
from seamless.linux.waiting import wait_until


@functools.cache
def _namespace() -> int:
    with libc.in_network("/proc/thread-self/ns/net"):
        libc.syscall(libc.Call.UNSHARE, libc.CLONE_NEWNET)
        sockets.raise_loopback()
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def network() -> contextlib.AbstractContextManager[None]:
    return libc.in_network(f"/proc/self/fd/{_namespace()}")


def spawn(descriptors: Sequence[int] = ()) -> int:
    """A sleeping process that holds these descriptors, from 0 up."""
    actions = [(os.POSIX_SPAWN_DUP2, descriptor, number) for number, descriptor in enumerate(descriptors)]
    with network(), fixed_addresses():
        pid = os.posix_spawnp("sleep", ["sleep", "3600"], os.environ, file_actions=actions)
    wait_until(lambda: procfs.fields(f"/proc/{pid}/status")["State"].startswith("S"), 2)
    return pid
