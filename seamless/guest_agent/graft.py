"""Graft: write a delta into the frozen originals, and thaw them.

Every step sets state rather than changing it, and the originals stay frozen until the last one. A graft that is cut
short is therefore simply made again.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal

from seamless.guest_agent import groups
from seamless.guest_agent.freezer import Original
from seamless.guest_agent.groups import Connection, Group
from seamless.linux import netlink, ptrace, sockets
from seamless.linux.libc import PAGE_BYTES, Call
from seamless.linux.memory import ProcessMemory
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import Delta, ProcessDelta, SocketDelta

log = logging.getLogger(__name__)
_CONNTRACK = "/proc/sys/net/netfilter/nf_conntrack_count"


def graft(group: Group, delta: Delta) -> None:
    """Always thaws. Raises, afterwards, if a process or a connection was lost."""
    losses: list[str] = []
    if group.reached("handed-over") and not group.reached("grafted") and delta != Delta():
        group.keep_delta(delta)
        losses = _apply(group, delta)
        group.mark("grafted")
    thaw(group)
    if losses:
        raise SeamlessError("; ".join(losses))


def _apply(group: Group, delta: Delta) -> list[str]:
    losses = []
    originals = {original.pid: original for original in group.originals if original.is_alive()}
    for process in delta.processes:
        if original := originals.get(process.threads[0].tid):
            try:
                _graft_process(original, process)
            except (OSError, SeamlessError) as error:
                # It holds a mixture of two states, and could corrupt whatever it touched next.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(original.pid, signal.SIGKILL)
                losses.append(f"process {original.pid} could not be grafted and was ended: {error}")
    connections = {connection.inode: connection for connection in group.connections if connection.pid in originals}
    for change in delta.sockets:
        if connection := connections.get(change.inode):
            try:
                _graft_socket(connection, change)
            except OSError as error:
                with contextlib.suppress(OSError):
                    _graft_socket(connection, SocketDelta(change.inode))
                losses.append(f"the connection from {connection.peer.address} was aborted: {error}")
    return losses


def _graft_process(original: Original, delta: ProcessDelta) -> None:
    with ProcessMemory(original.pid) as memory, contextlib.ExitStack() as attached:
        for thread in delta.threads:
            # The process's own seccomp filter must not kill it for a replayed call.
            ptrace.seize_stopped(thread.tid, ptrace.O_SUSPEND_SECCOMP if delta.calls else 0)
            attached.callback(ptrace.detach, thread.tid)
        if delta.calls:
            original.thaw()  # ptrace holds every thread meanwhile.
            try:
                results = ptrace.make_calls(original.pid, memory, delta.calls)
            finally:
                original.freeze()
            for call, result in zip(delta.calls, results):
                if call.number in (Call.MMAP, Call.BRK) and result != call.arguments[0]:
                    raise SeamlessError(f"it could not get the memory that its copy had ({result})")
        for index, address in enumerate(delta.page_addresses):
            memory.write(address, delta.pages[index * PAGE_BYTES : (index + 1) * PAGE_BYTES])
        for thread in delta.threads:
            ptrace.set_thread_state(thread)


def _graft_socket(connection: Connection, change: SocketDelta) -> None:
    with sockets.borrow(connection.pid, connection.descriptor) as link:
        if change.tcp:
            if os.path.exists(_CONNTRACK) and _tracks_connections():
                netlink.relax_conntrack(connection.local, connection.peer)
            sockets.write_tcp(link, connection.local, connection.peer, change.tcp)
        elif change.timestamp is not None:
            sockets.advance_timestamp(link, change.timestamp)
        else:
            sockets.disconnect(link)


def _tracks_connections() -> bool:
    with open(_CONNTRACK, "rb", buffering=0) as count:
        return int(count.read()) > 0


def thaw(group: Group) -> None:
    for original in group.originals:
        original.thaw()
    group.mark("thawed")


def rescue(group: Group) -> None:
    """Thaw without a delta from the daemon.

    Connections that were handed over are aborted first: a stale original would encrypt with nonces that its copy
    has used.
    """
    abort = Delta(sockets=tuple(SocketDelta(connection.inode) for connection in group.connections))
    try:
        graft(group, group.kept_delta() or abort)
    except SeamlessError as error:
        log.error("%s", error)


def finish() -> None:
    """Leave no trace of any park."""
    for group in groups.every_group():
        if not group.reached("thawed"):
            rescue(group)
        clear(group)


def clear(group: Group) -> None:
    for original in group.originals:
        if group.scratch and original.is_alive():
            os.kill(original.pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(original.pid, 0)
        original.release()
    group.forget()
