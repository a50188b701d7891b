"""Graft: write a delta into the frozen originals, and thaw them.

Every step sets state rather than changing it, and the originals run none of their own code until the last one. The
delta is kept before the first, so a graft that is cut short is simply made again, with or without the daemon.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import time
from collections.abc import Collection

from seamless.guest_agent import groups, socket_table
from seamless.guest_agent.freezer import Original
from seamless.guest_agent.groups import Connection, Group
from seamless.guest_agent.injection import Site, replay
from seamless.linux import netlink, ptrace, sockets
from seamless.linux.libc import PAGE_BYTES, Call
from seamless.linux.memory import ProcessMemory
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.state import Delta, ProcessDelta, SocketDelta

log = logging.getLogger(__name__)
_MONOTONIC_COARSE, _MOST_LAG_SECONDS = 6, 1
_CONNTRACK = "/proc/sys/net/netfilter/nf_conntrack_count"


def graft(token: str, delta: Delta) -> None:
    """Thaws the group, if there is one. Raises, afterwards, if a process or a connection was lost."""
    group, changes = groups.find(token), delta != Delta()
    if not group or group.reached("thawed"):
        if (changes and not groups.was_grafted(token)) or (group and group.reached("aborted")):
            raise Refused("the guest no longer waits for its copies: it was rebooted or reverted, or gave up")
    elif not changes or group.reached("grafted"):
        thaw(group)
    elif not group.reached("handed-over"):
        _abort(group)
        raise Refused("the guest was reverted to before its copies took over, so the connections were aborted")
    else:
        try:
            group.keep_delta(delta)
        except OSError:  # /run has filled up since. If this graft is cut short, only the daemon can repeat it.
            group.mark("grafting")
        _roll_forward(group, delta)


def _roll_forward(group: Group, delta: Delta) -> None:
    losses = _apply(group, delta)
    # The copies' clock stood still, but for a few ticks. The guest's has almost always run for longer.
    wait_until(lambda: time.clock_gettime_ns(_MONOTONIC_COARSE) >= (delta.monotonic_ns or 0), _MOST_LAG_SECONDS, 0.002)
    group.mark("grafted")
    thaw(group)
    if losses:
        raise SeamlessError("; ".join(losses))


def _abort(group: Group) -> None:
    """A stale original would encrypt with nonces that its copy has used."""
    group.mark("aborted")
    for loss in _apply(group, Delta(sockets=tuple(SocketDelta(each.inode) for each in group.connections))):
        log.error("%s", loss)
    thaw(group)


def _apply(group: Group, delta: Delta) -> list[str]:
    losses = []
    originals = {original.pid: original for original in group.originals if original.is_alive()}
    for process in delta.processes:
        if original := originals.get(process.threads[0].tid):
            try:
                _graft_process(group, original, process)
            except Exception as error:
                # It holds a mixture of two states, and could corrupt whatever it touched next.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(original.pid, signal.SIGKILL)
                losses.append(f"process {original.pid} could not take over from its copy, and was ended: {error}")
    connections = {connection.inode: connection for connection in group.connections if connection.pid in originals}
    for change in delta.sockets:
        if connection := connections.get(change.inode):
            try:
                _graft_socket(connection, change)
            except Exception as error:
                with contextlib.suppress(OSError):
                    _graft_socket(connection, SocketDelta(change.inode))
                losses.append(f"the connection from {connection.peer.address} was aborted: {error}")
    return losses


def _graft_process(group: Group, original: Original, delta: ProcessDelta) -> None:
    with ProcessMemory(original.pid) as memory, contextlib.ExitStack() as attached:
        for thread in delta.threads:
            # The process's own seccomp filter must not kill it for a replayed call.
            ptrace.seize_stopped(thread.tid, ptrace.O_SUSPEND_SECCOMP if delta.calls else 0)
            attached.callback(ptrace.detach, thread.tid)
        if delta.calls:
            # The release before this one recorded no sites.
            site = next((site for site in group.sites if site.pid == original.pid), None) or Site.of(original.pid)
            results = replay(original, site, memory, delta)
            for call, result in zip(delta.calls, results):
                if call.number in (Call.MMAP, Call.BRK) and call.arguments[0] not in (0, result):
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
    """Thaw without the daemon: finish a graft that was begun, or else abort the connections that were handed over."""
    if group.reached("grafted"):
        thaw(group)
    elif delta := group.kept_delta():
        try:
            _roll_forward(group, delta)
        except SeamlessError as error:
            log.error("%s", error)
    elif group.reached("grafting"):
        for original in filter(Original.is_alive, group.originals):  # They hold a mixture of two states.
            os.kill(original.pid, signal.SIGKILL)
        thaw(group)
    elif group.reached("handed-over") or group.reached("aborted"):
        _abort(group)
    else:
        thaw(group)


def recover() -> None:
    """Finish what the last agent was killed in. Groups that only wait for the daemon stay frozen."""
    for group in groups.frozen_groups():
        if group.reading:
            _leave_repair_mode(group.reading)
        if group.reached("delta") or group.reached("aborted"):
            rescue(group)


def _leave_repair_mode(inodes: tuple[int, ...]) -> None:
    holders = socket_table.holders()
    for holder in (min(holders[inode].items()) for inode in inodes if inode in holders):
        with contextlib.suppress(OSError, SeamlessError), sockets.borrow(*holder) as link:
            if sockets.is_in_repair(link):
                sockets.read_socket(link)  # That is what was cut short, and it ends by leaving the mode.


def finish(pids: Collection[int] | None = None) -> None:
    """Leave no trace of any park, or of any that froze one of these processes."""
    found = [
        group
        for group in groups.every_group()
        if pids is None or any(original.pid in pids for original in group.originals)
    ]
    for group in found:
        if not group.reached("thawed"):
            rescue(group)
    if grafted := [group.token for group in found if group.reached("grafted")]:
        groups.remember_grafted(grafted)
    for group in found:
        clear(group)
    groups.remove_unrecorded()


def clear(group: Group) -> None:
    for original in group.originals:
        if group.scratch and original.is_alive():
            os.kill(original.pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(original.pid, 0)
        original.release()
    group.forget()
