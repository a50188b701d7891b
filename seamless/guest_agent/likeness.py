"""One original's image, and what has changed since it was taken."""

from __future__ import annotations

import dataclasses
import os
import time

from seamless.guest_agent import images, room
from seamless.guest_agent.address_space import AddressSpace, mapped_files
from seamless.guest_agent.groups import Group
from seamless.linux import procfs
from seamless.linux.libc import PAGE_BYTES
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.state import Descriptor, Identity, ProcessImage, Span, Vitals

_IDENTITY = ("Name", "PPid", "Uid", "Gid")


class Likeness:
    def __init__(self, group: Group, pid: int, descriptors: tuple[Descriptor, ...]) -> None:
        self.pid, self.descriptors = pid, descriptors
        self.tids, self.status = procfs.threads(pid), procfs.fields(f"/proc/{pid}/status")
        self.space = AddressSpace(pid, group.images / str(pid))
        self.brk = 0

    def image(self, vitals: Vitals | None, deadline: float) -> ProcessImage:
        """Without vitals it is a draft."""
        pid, space, marks = self.pid, self.space, images.landmarks(self.pid)
        for _ in space.keep():
            _check_time(deadline)
            if room.is_running_out():
                raise SeamlessError("copying it was called off, as the guest ran short of memory")
        vitals = vitals or images.blank_vitals(self.tids, space, marks)
        self.brk = vitals.brk
        return ProcessImage(
            name=self.status["Name"],
            tids=self.tids,
            identity=self._identity(),
            descriptors=self.descriptors,
            files=mapped_files(pid, space.areas),
            shared=tuple(Span(area.start, area.end) for area in space.areas if area.shared),
            cores=images.cores(vitals),
            mm=images.mm(space, marks, vitals.brk),
            pagemap=images.pagemap(space),
            pages=str(space.file),
            pages_bytes=space.file.stat().st_size,
            cpus=tuple(sorted({cpu for tid in self.tids for cpu in os.sched_getaffinity(tid)})),
        )

    def _identity(self) -> Identity:
        status, own_tids = self.status, tuple(_innermost_ids(tid)[-1] for tid in self.tids)
        parent = _innermost_ids(int(status["PPid"]))
        uid, euid = map(int, status["Uid"].split()[:2])
        gid, egid = map(int, status["Gid"].split()[:2])
        same_namespace = len(parent) == len(status["NSpid"].split())
        return Identity(own_tids, parent[-1] if same_namespace else 0, uid, euid, gid, egid)

    def still_fits(self, descriptors: tuple[Descriptor, ...]) -> bool:
        """Whether all is as it was that a copy gets at its restore, and that no update can change."""
        before, self.status = self.status, procfs.fields(f"/proc/{self.pid}/status")
        return (
            procfs.threads(self.pid) == self.tids
            and all(before[name] == self.status[name] for name in _IDENTITY)
            and _without_watches(descriptors) == _without_watches(self.descriptors)
            and self.space.has_its_layout()
        )

    def changed_pages(self, most_bytes: int, deadline: float) -> dict[int, bytes]:
        pages: dict[int, bytes] = {}
        for address, page in self.space.changed_pages():
            pages[address] = page
            if len(pages) * PAGE_BYTES > most_bytes:
                raise Refused("too much of its memory changed while it was being copied")
        _check_time(deadline)
        return pages


def _check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise SeamlessError("copying it did not finish in time; raise hold_deadline, or lower copy_max")


def _without_watches(descriptors: tuple[Descriptor, ...]) -> list[Descriptor]:
    return [dataclasses.replace(each, watches=()) if each.watches else each for each in descriptors]


def _innermost_ids(tid: int) -> list[int]:
    """A thread's number in each PID namespace, its own last."""
    return [int(each) for each in procfs.fields(f"/proc/{tid}/status")["NSpid"].split()] if tid else []
