"""Checkpoint: describe the processes that hold some sockets for the sink, and freeze them as briefly as can be.

A draft is taken while they serve. Once the sink has restored it, they are frozen, and only what has changed is read.
"""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import socket
import time
from collections.abc import Iterator

from seamless.guest_agent import graft, priority, readiness, room, socket_table
from seamless.guest_agent.freezer import Original
from seamless.guest_agent.groups import Connection, Group
from seamless.guest_agent.injection import Site
from seamless.guest_agent.likeness import Likeness
from seamless.guest_agent.vitals import read_vitals
from seamless.linux import procfs, sockets
from seamless.linux.libc import PAGE_BYTES
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.guest import UPDATE_LIMIT_BYTES, Checkpoint
from seamless.protocol.state import BlankSocket, Descriptor, ProcessUpdate, Snapshot, SocketState, Update, Vitals

_READINGS, _FREEZES = 3, 5  # that are tried
_PAUSE_SECONDS = 0.03


class Checkpointing:
    """Of one group: `draft` and then `catch_up`, or else `whole`. If any of them fails, the originals run on."""

    def __init__(self, request: Checkpoint) -> None:
        graft.finish(request.pids)  # The guest may have been reverted to an earlier park.
        sizes = (room.private_bytes(procfs.fields(f"/proc/{pid}/status")) for pid in request.pids)
        if shortage := room.shortage(sum(sizes)):
            raise Refused(shortage)
        self.token, self._pids, self._inodes = request.token, request.pids, request.inodes
        self._deadline = time.monotonic() + request.deadline_seconds
        self._likenesses: list[Likeness] = []
        stalled = socket_table.loopback_connections() if request.stall_loopback else ()
        self._group = Group(request.token, tuple(map(Original.of, self._pids)), stalled=stalled, reading=self._inodes)
        self._group.save()
        with self._or_else_thaw():
            self._group.images.mkdir()
            for original in self._group.originals:
                original.enclose()
            self._bystanders = set(procfs.pids()) - set(self._pids)
            self._holders = self._find_holders(None)
            self._ignored = self._pending()
            self._polls = {pid: readiness.current_poll(pid) for pid in self._pids}

    @contextlib.contextmanager
    def _or_else_thaw(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            graft.rescue(self._group)
            self.remove_images()
            raise

    def remove_images(self) -> None:
        shutil.rmtree(self._group.images, ignore_errors=True)

    def draft(self) -> Snapshot:
        with self._or_else_thaw():
            for _ in range(_READINGS):
                with contextlib.suppress(OSError):  # Something went away while it was being read.
                    snapshot = self._draft()
                    if all(each.still_fits(self._descriptors(each.pid)) for each in self._likenesses):
                        return snapshot
            raise Refused("its mappings, threads or descriptors keep changing")

    def _draft(self) -> Snapshot:
        self._likenesses = [Likeness(self._group, pid, table) for pid, table in self._waiting().items()]
        images = tuple(each.image(None, self._deadline) for each in self._likenesses)
        self._ignored &= self._pending()
        blanks = []
        for inode, holder in self._holders.items():
            with sockets.borrow(*holder) as link:
                blanks.append(BlankSocket(inode, link.family == socket.AF_INET6, link.type == socket.SOCK_STREAM))
        return Snapshot(images, (), *_clocks(), tuple(blanks))

    def catch_up(self, seconds: float) -> Update:
        deadline, updates, room_bytes = time.monotonic() + seconds, [], UPDATE_LIMIT_BYTES
        if self._group.reached("thawed") or self._group.sites or not self._group.reached("images"):
            raise Refused("copying it was called off")
        with self._or_else_thaw(), priority.hurrying():
            self._freeze()
            clocks, tables = _clocks(), {each.pid: self._descriptors(each.pid) for each in self._likenesses}
            fits = all(each.still_fits(tables[each.pid]) for each in self._likenesses)
            if not fits or any(self._waits(pid, self._descriptors(pid)) for pid in self._pids if pid not in tables):
                raise Refused("its mappings, threads or descriptors changed while it was being copied")
            states = self._read_sockets()
            for each in self._likenesses:
                pages, vitals = each.changed_pages(room_bytes, deadline), self._vitals(each)
                if -vitals.brk // PAGE_BYTES != -each.brk // PAGE_BYTES:
                    raise Refused("its heap changed size while it was being copied")
                updates.append(ProcessUpdate(vitals, tables[each.pid], tuple(pages), b"".join(pages.values())))
                room_bytes -= len(updates[-1].pages)
            return Update(tuple(updates), states, *clocks)

    def whole(self) -> Snapshot:
        """In one freeze, for a process that outdates every draft and for a sink that takes none."""
        with self._or_else_thaw(), priority.hurrying():
            self._freeze()
            clocks = _clocks()
            self._ignored &= self._pending()
            self._likenesses = [Likeness(self._group, pid, table) for pid, table in self._waiting().items()]
            states = self._read_sockets()
            images = tuple(each.image(self._vitals(each), self._deadline) for each in self._likenesses)
            return Snapshot(images, states, *clocks)

    def _pending(self) -> set[str]:
        """What is pending at two looks, the originals leave alone."""
        return {phrase for pid in self._pids for phrase in readiness.pending(pid, self._inodes)}

    def _find_holders(self, pids: set[int] | None) -> dict[int, tuple[int, int]]:
        """A process and its descriptor for each socket."""
        found = socket_table.holders(pids)
        if not all(found.get(inode) and set(found[inode]) <= set(self._pids) for inode in self._inodes):
            raise SeamlessError("its sockets changed hands while it was being copied")
        return {inode: min(found[inode].items()) for inode in self._inodes}

    def _freeze(self) -> None:
        for original in self._group.originals:
            if procfs.text(f"{original.cgroup}/cgroup.procs").split() != [str(original.pid)]:
                raise Refused("it has ended, been moved or started another process")
            _freeze_in_calls(original)

    def _read_sockets(self) -> tuple[SocketState, ...]:
        """And put all on record that a graft needs."""
        states, connections = [], []
        for inode, holder in self._find_holders(set(procfs.pids()) - self._bystanders).items():
            with sockets.borrow(*holder) as link:
                states.append(state := sockets.read_socket(link))
            if state.tcp and state.peer:
                connections.append(Connection(inode, *holder, state.local, state.peer))
        sites = tuple(Site.of(each.pid, each.space.areas) for each in self._likenesses)
        self._group = dataclasses.replace(
            self._group, connections=tuple(connections), pending=tuple(self._ignored), sites=sites
        )
        self._group.save()
        return tuple(states)

    def _vitals(self, likeness: Likeness) -> Vitals:
        original = self._group.originals[self._pids.index(likeness.pid)]
        return read_vitals(self._group, original, self._group.sites[self._likenesses.index(likeness)], likeness.status)

    def _descriptors(self, pid: int) -> tuple[Descriptor, ...]:
        found = []
        for number, link in sorted(procfs.descriptors(pid).items()):
            inode = procfs.socket_inode(link)
            watches = procfs.watches(pid, number) if link == procfs.EPOLL else None
            found.append(Descriptor(number, inode * (inode in self._holders), watches, inode in self._group.stalled))
        return tuple(found)

    def _waits(self, pid: int, descriptors: tuple[Descriptor, ...]) -> bool:
        return readiness.may_wait_for(pid, [each.number for each in descriptors if each.socket], self._polls[pid])

    def _waiting(self) -> dict[int, tuple[Descriptor, ...]]:
        """The processes that need a copy, with their descriptors."""
        tables = {pid: self._descriptors(pid) for pid in self._pids}
        return {pid: table for pid, table in tables.items() if self._waits(pid, table)} or tables


def _clocks() -> tuple[int, int]:
    return time.monotonic_ns(), time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def _freeze_in_calls(original: Original) -> None:
    """A thread that is in a system call is in neither the vDSO nor a restartable sequence, and so can be moved."""
    for _ in range(_FREEZES):
        original.freeze()
        if all(readiness.current_call(tid) for tid in procfs.threads(original.pid)):
            return
        original.thaw()
        time.sleep(_PAUSE_SECONDS)
    raise SeamlessError("it is busy computing")
