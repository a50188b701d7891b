"""A process's mappings and the pages that are its own, read through /proc. The process need not be stopped."""

from __future__ import annotations

import bisect
import mmap
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from seamless.linux import procfs
from seamless.linux.libc import PAGE_BYTES
from seamless.linux.memory import EXCLUSIVE, PRIVATE, Area, Batch, ProcessMemory, page_runs, parse_area, subtract
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import MappedFile, Span

_PIECE_BYTES, _BATCH = 16 * PAGE_BYTES, 32
_STEP_BYTES = 1 << 20
_POPULATE = 0x8000
_MOST_SCANNED_BYTES = 16 << 30
_OWN_SIZES = re.compile(r"\n(?:Anonymous|Swap): .*")
_UNCOUNTED = {"ht", "io", "pf"}  # Reserved huge pages and a device's memory are in neither of those sizes.
_NOTHING_ANONYMOUS, _NOTHING_SWAPPED = b"\nAnonymous:             0 kB", b"\nSwap:                  0 kB"


def mapped_files(pid: int, areas: list[Area]) -> tuple[MappedFile, ...]:
    """Read through map_files, so that deleted files and those of other mount namespaces can be sent too."""
    by_file: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for area in areas:
        if area.inode and not area.shared:
            by_file.setdefault((area.device, area.inode), []).append((area.start, area.end))
    files = []
    for spans in by_file.values():
        source = f"/proc/{pid}/map_files/{spans[0][0]:x}-{spans[0][1]:x}"
        facts = os.stat(source)
        key = f"{facts.st_dev:x}-{facts.st_ino:x}-{facts.st_size:x}-{facts.st_mtime_ns:x}-{facts.st_ctime_ns:x}"
        files.append(MappedFile(key, facts.st_size, source, tuple(start for start, _ in spans)))
    return tuple(files)


def _survey(pid: int) -> tuple[list[tuple[bytes, bytes]], list[int]]:
    """Each mapping's heading and flags, and the places of those that have pages of their own."""
    with open(f"/proc/{pid}/smaps", "rb") as smaps:
        first, *rest = smaps.read().split(b"\nVmFlags: ")
    entries = [(b"", b"", first), *(each.partition(b"\n") for each in rest)]
    layout = [(entry[: entry.find(b"\n")], after[0]) for (_, _, entry), after in zip(entries, entries[1:])]
    used = (_NOTHING_ANONYMOUS not in entry or _NOTHING_SWAPPED not in entry for _, _, entry in entries[:-1])
    return layout, [index for index, is_used in enumerate(used) if is_used]


def _paging(pid: int) -> list[str]:
    """Its page faults, and the size of its own pages. While those stay the same, it has no new page."""
    faults = procfs.text(f"/proc/{pid}/stat").rpartition(")")[2].split()[7:10:2]
    return [*faults, *_OWN_SIZES.findall(procfs.text(f"/proc/{pid}/smaps_rollup"))]


class AddressSpace:
    def __init__(self, pid: int, file: Path) -> None:
        """`file` is where its pages are to be kept."""
        self._pid, self.file = pid, file
        self._paging, self._may_have_grown = _paging(pid), True
        self._layout, self._used = _survey(pid)
        self._maps = b"".join(heading + b"\n" for heading, _ in self._layout)
        self.areas = [parse_area(os.fsdecode(heading)) for heading, _ in self._layout]
        self._starts = [area.start for area in self.areas]
        self.flags = [flags.decode().split() for _, flags in self._layout]
        self.kept: list[Span] = []  # what the file has, in its order
        self._kept_pages = memoryview(b"")
        self._batches: list[Batch] = []

    def has_its_layout(self) -> bool:
        self._may_have_grown = _paging(self._pid) != self._paging
        if not self._may_have_grown:  # The survey would take a good part of the freeze.
            with open(f"/proc/{self._pid}/maps", "rb") as maps:
                return maps.read() == self._maps
        layout, self._used = _survey(self._pid)
        return layout == self._layout

    def _pieces(self, memory: ProcessMemory) -> Iterator[tuple[Span, bytes]]:
        """Those that are not kept yet. Anonymous memory that has only been read is left out."""
        areas = [area for area in map(self.areas.__getitem__, self._used) if not area.shared]
        if sum(area.end - area.start for area in areas) > _MOST_SCANNED_BYTES:
            raise SeamlessError(f"its memory is spread over more than {_MOST_SCANNED_BYTES >> 30} GiB")
        # CRIU finds the functions of the guest's vDSO in its pages, and makes them jump into the host's.
        vdso = ((area.start, area.end) for area in self.areas if area.name == "[vdso]")
        runs = [Span(*run) for run in sorted((*page_runs(self._pid, areas, PRIVATE), *vdso))]
        for run in subtract(runs, self.kept):
            area = self.areas[bisect.bisect_right(self._starts, run.start) - 1]
            for start in range(run.start, run.end, _PIECE_BYTES):
                data = memory.read(start, min(_PIECE_BYTES, run.end - start))
                end = start + len(data)
                if (
                    area.inode
                    or data != bytes(len(data))
                    or self._is_writable_unseen(replace(area, start=start, end=end))
                ):
                    yield Span(start, end), data

    def _is_writable_unseen(self, part: Area) -> bool:
        """Whether it could be written without a page fault."""
        return any(page_runs(self._pid, [part], EXCLUSIVE))

    def keep(self) -> Iterator[None]:
        """Write its pages to the file, about a megabyte at each step."""
        private = (flags for area, flags in zip(self.areas, self.flags) if not (area.shared or area.from_kernel))
        if any(map(_UNCOUNTED.intersection, private)):
            raise SeamlessError("it has reserved huge pages, or a device's memory")
        with ProcessMemory(self._pid) as memory, self.file.open("w+b") as file:
            step_end = 0
            for span, data in self._pieces(memory):
                file.write(data)
                self.kept.append(span)
                if (size_bytes := file.tell()) > step_end:
                    step_end = size_bytes + _STEP_BYTES
                    yield
            file.flush()
            self._kept_pages = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | _POPULATE, mmap.PROT_READ))
        self._batches = [Batch(self.kept[at : at + _BATCH]) for at in range(0, len(self.kept), _BATCH)]

    def changed_pages(self) -> Iterator[tuple[int, bytes]]:
        """Since they were kept. The process must be frozen, and `has_its_layout` must have been asked since."""
        before = self._kept_pages
        with ProcessMemory(self._pid) as memory:
            for batch in self._batches:
                now, done = memory.gather(batch), 0
                for span in batch.spans if now != before[: len(now)] else ():
                    piece = slice(done, done := done + span.end - span.start)
                    for at in range(piece.start, done, PAGE_BYTES) if now[piece] != before[piece] else ():
                        if (page := now[at : at + PAGE_BYTES]) != before[at : at + PAGE_BYTES]:
                            yield span.start + at - piece.start, bytes(page)
                before = before[len(now) :]
            for span, data in self._pieces(memory) if self._may_have_grown else ():
                yield from ((span.start + at, data[at : at + PAGE_BYTES]) for at in range(0, len(data), PAGE_BYTES))
