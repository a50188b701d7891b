"""Checkpoint: freeze the processes that hold some sockets, and describe them for the sink."""

from __future__ import annotations

import dataclasses
import os
import time

from seamless.guest_agent import graft, readiness, room, socket_table
from seamless.guest_agent.dump import dump, ensure_session, mapped_files
from seamless.guest_agent.freezer import Original
from seamless.guest_agent.groups import Connection, Group
from seamless.guest_agent.injection import Site
from seamless.linux import procfs, sockets
from seamless.linux.memory import areas_of
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.guest import Checkpoint
from seamless.protocol.state import Descriptor, Identity, ProcessImage, Snapshot, Span

_FREEZE_ATTEMPTS = 5


def checkpoint(request: Checkpoint) -> Snapshot:
    graft.finish(request.pids)  # The guest may have been reverted to an earlier park.
    if shortage := room.shortage(sum(room.private_bytes(procfs.fields(f"/proc/{pid}/status")) for pid in request.pids)):
        raise Refused(shortage)
    stalled = socket_table.loopback_connections() if request.stall_loopback else ()
    group = Group(
        request.token, tuple(Original.of(pid) for pid in request.pids), stalled=stalled, reading=request.inodes
    )
    group.save()
    try:
        return _checkpoint(group, request.inodes, time.monotonic() + request.deadline_seconds)
    except BaseException:
        graft.thaw(group)
        raise


def _checkpoint(group: Group, inodes: tuple[int, ...], deadline: float) -> Snapshot:
    pids = [original.pid for original in group.originals]
    ignored = {phrase for pid in pids for phrase in readiness.pending(pid, ())}
    for original in group.originals:
        original.enclose()
        _freeze_in_calls(original)

    holders = socket_table.holders()
    states, connections = [], []
    for inode in inodes:
        if not holders.get(inode) or not set(holders[inode]) <= set(pids):
            raise SeamlessError("its sockets changed hands during the checkpoint")
        pid, descriptor = next(iter(holders[inode].items()))
        with sockets.borrow(pid, descriptor) as link:
            states.append(state := sockets.read_socket(link))
        if state.tcp and state.peer:
            connections.append(Connection(inode, pid, descriptor, state.local, state.peer))
    ignored &= {phrase for pid in pids for phrase in readiness.pending(pid, ())}
    ignored -= {phrase for phrase in ignored for inode in inodes if phrase.endswith(f"socket:[{inode}]")}
    sites = tuple(map(Site.of, pids))
    group = dataclasses.replace(group, connections=tuple(connections), pending=tuple(ignored), sites=sites, reading=())
    group.save()

    tables = {pid: _descriptors(pid, inodes, group.stalled) for pid in pids}
    waiting = [
        original
        for original in group.originals
        if readiness.may_wait_for(original.pid, [each.number for each in tables[original.pid] if each.socket])
    ]
    images = tuple(_image(group, original, tables[original.pid], deadline) for original in waiting or group.originals)
    return Snapshot(images, tuple(states), time.monotonic_ns(), time.clock_gettime_ns(time.CLOCK_BOOTTIME))


def _freeze_in_calls(original: Original) -> None:
    """A thread that is in a system call is in neither the vDSO nor a restartable sequence, and so can be moved."""
    for _ in range(_FREEZE_ATTEMPTS):
        original.freeze()
        if all(readiness.current_call(tid) for tid in procfs.threads(original.pid)):
            return
        original.thaw()
        time.sleep(0.03)
    raise SeamlessError("it is busy computing")


def _descriptors(pid: int, inodes: tuple[int, ...], stalled: tuple[int, ...]) -> tuple[Descriptor, ...]:
    found = []
    for number, link in sorted(procfs.descriptors(pid).items()):
        inode = procfs.socket_inode(link)
        watches = procfs.watches(pid, number) if link == procfs.EPOLL else None
        found.append(Descriptor(number, inode if inode in inodes else 0, watches, inode in stalled))
    return tuple(found)


def _image(group: Group, original: Original, descriptors: tuple[Descriptor, ...], deadline: float) -> ProcessImage:
    pid, folder = original.pid, group.images / str(original.pid)
    ensure_session(group, original)
    files, tids, status = mapped_files(pid), procfs.threads(pid), procfs.fields(f"/proc/{pid}/status")
    dump(original, files, folder, deadline - time.monotonic())

    own_tids = tuple(_innermost_ids(tid)[-1] for tid in tids)
    parent = _innermost_ids(int(status["PPid"]))
    uid, euid = map(int, status["Uid"].split()[:2])
    gid, egid = map(int, status["Gid"].split()[:2])
    same_namespace = len(parent) == len(status["NSpid"].split())
    (pages,) = folder.glob("pages-*.img")
    return ProcessImage(
        name=status["Name"],
        tids=tids,
        identity=Identity(own_tids, parent[-1] if same_namespace else 0, uid, euid, gid, egid),
        descriptors=descriptors,
        files=files,
        shared=tuple(Span(area.start, area.end) for area in areas_of(pid) if area.shared),
        cores=tuple((folder / f"core-{tid}.img").read_bytes() for tid in own_tids),
        mm=(folder / f"mm-{own_tids[0]}.img").read_bytes(),
        pagemap=(folder / f"pagemap-{own_tids[0]}.img").read_bytes(),
        pages=str(pages),
        pages_bytes=pages.stat().st_size,
        cpus=tuple(sorted({cpu for tid in tids for cpu in os.sched_getaffinity(tid)})),
    )


def _innermost_ids(tid: int) -> list[int]:
    """A thread's number in each PID namespace, its own last."""
    return [int(each) for each in procfs.fields(f"/proc/{tid}/status")["NSpid"].split()] if tid else []
