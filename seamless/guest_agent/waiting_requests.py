"""The requests that have had no answer yet: those to the guest, and those that it has sent."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping

from seamless.guest_agent.process_table import Member
from seamless.linux import libc, tcp_diag
from seamless.linux.tcp_diag import Connection
from seamless.protocol.idle import Request

_MOST_REQUESTS, _MOST_NETWORKS = 256, 64
# A TLS server's session tickets follow the first request, and would pass for its answer.
_HTTPS_PORTS, _FIRST_REQUEST_SEGMENTS = (443, 8443), 8


def waiting_requests(members: Mapping[int, Member], ignored_inodes: Collection[int]) -> tuple[Request, ...]:
    """The youngest first. A connection within the guest does not count, as both its ends are paused together."""
    networks = list(_networks(members))
    ends = {(each.local, each.peer) for network in networks for each in network}
    found = []
    for network in networks:
        listening = {each.local.port for each in network if not each.peer.port}
        for each in network:
            is_outward = (
                each.peer.port and (each.peer, each.local) not in ends and each.peer.address != each.local.address
            )
            inbound = each.local.port in listening
            if is_outward and each.inode and each.inode not in ignored_inodes and _waits(each, inbound):
                asked = each.received if inbound else each.sent
                found.append(Request(each.local.port, each.peer, inbound, asked.seconds_ago))
    return tuple(sorted(found, key=lambda request: request.age_seconds)[:_MOST_REQUESTS])


def _waits(connection: Connection, inbound: bool) -> bool:
    asked, answered = (connection.received, connection.sent) if inbound else (connection.sent, connection.received)
    server = connection.local if inbound else connection.peer
    if server.port in _HTTPS_PORTS and 0 < asked.segments <= _FIRST_REQUEST_SEGMENTS:
        return True
    # The times are in the kernel's ticks, so the counts decide within one.
    is_later = (-asked.seconds_ago, asked.segments) > (-answered.seconds_ago, answered.segments)
    return asked.segments > 0 and (is_later or not answered.segments)


def _networks(members: Mapping[int, Member]) -> Iterator[list[Connection]]:
    """The guest's own, and those of its containers."""
    with contextlib.suppress(OSError):  # A kernel without sock_diag.
        yield list(tcp_diag.connections())
    own = os.readlink("/proc/self/ns/net")
    others = {member.network: pid for pid, member in members.items() if member.network != own}
    for pid in list(others.values())[:_MOST_NETWORKS]:
        with contextlib.suppress(OSError):
            with libc.in_network(f"/proc/{pid}/ns/net"):
                found = list(tcp_diag.connections())
            yield found
