"""Filters on one socket, or on its process's cgroup, as systemd's `IPAddressDeny=` makes. The sink has neither."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import socket
import struct
from collections.abc import Iterable

from seamless.linux import cgroups, libc

_SO_GET_FILTER = 26
_PROGRAM_QUERY, _INHERITED_TOO = 16, 1
# Ingress and egress, and then sendmsg and recvmsg of UDP for both versions of IP.
_HOOKS = (0, 1, 14, 15, 19, 20)
_QUERY = struct.Struct("IIIIQI4x")  # the cgroup, the hook, two sets of flags, where to list the programs, their count


def filter_obstacle(link: socket.socket, pids: Iterable[int]) -> str:
    """As with a firewall, an established connection has been let in already, and each datagram must be judged."""
    if _has_own_filter(link):
        return "its socket has a filter, which must judge each packet"
    if link.type != socket.SOCK_DGRAM:
        return ""
    if any(map(_is_in_filtered_cgroup, pids)):
        return "its unit or cgroup has an address filter, which must judge each datagram to its UDP port"
    return ""


def bound_device(link: socket.socket) -> str:
    return os.fsdecode(link.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0"))


def _has_own_filter(link: socket.socket) -> bool:
    length = ctypes.c_int(0)  # With no room for the filter, the kernel gives its length.
    try:
        libc.syscall(libc.Call.GETSOCKOPT, link.fileno(), socket.SOL_SOCKET, _SO_GET_FILTER, 0, ctypes.byref(length))
    except PermissionError:  # It is an eBPF program.
        return True
    return bool(length.value)


def _is_in_filtered_cgroup(pid: int) -> bool:
    with contextlib.suppress(KeyError):  # Without cgroup v2 there are no such filters.
        cgroup = os.open(cgroups.cgroups_of(pid)[cgroups.UNIFIED], os.O_RDONLY)
        try:
            return any(_count_programs(cgroup, hook) for hook in _HOOKS)
        finally:
            os.close(cgroup)
    return False


def _count_programs(cgroup: int, hook: int) -> int:
    query = ctypes.create_string_buffer(_QUERY.pack(cgroup, hook, _INHERITED_TOO, 0, 0, 0), _QUERY.size)
    try:
        libc.syscall(libc.Call.BPF, _PROGRAM_QUERY, query, _QUERY.size)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EINVAL):  # The kernel has no such hook.
            raise
    return int(_QUERY.unpack(query.raw)[-1])
