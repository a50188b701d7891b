"""Another process's address space."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import itertools
import os
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from seamless.linux.libc import PAGE_BYTES, Call, syscall
from seamless.protocol.state import Span

# The top byte of a /proc/PID/pagemap entry holds: present, swapped, file-backed, a guard (which counts as swapped),
# mapped nowhere else.
_PRESENT, _SWAPPED, _FILE, _GUARD, _EXCLUSIVE = 0x80, 0x40, 0x20, 0x04, 0x01
RESIDENT = bytes(bool(top & _PRESENT) for top in range(256))
PRIVATE = bytes(bool(top & (_PRESENT | _SWAPPED)) and not top & (_FILE | _GUARD) for top in range(256))
EXCLUSIVE = bytes(bool(top & (_EXCLUSIVE | _SWAPPED)) for top in range(256))
# Without the page of zeros, which costs nothing and stays mapped for good.
BACKED = bytes(bool(top & _PRESENT and top & (_FILE | _EXCLUSIVE)) for top in range(256))
_RUN = re.compile(b"\x01+")
_PAGES_AT_ONCE = 1 << 18
_FRAME_MASK = (1 << 55) - 1
HUGE_PAGE_BYTES = 2 << 20


@dataclass(frozen=True)
class Area:
    start: int
    end: int
    permissions: str
    device: str
    inode: int
    name: str
    offset: int = 0  # in its file

    @property
    def shared(self) -> bool:
        return self.permissions[3] == "s"

    @property
    def accessible(self) -> bool:
        return not self.permissions.startswith("---")

    @property
    def from_kernel(self) -> bool:
        return self.name.startswith(("[vdso", "[vvar", "[vsyscall", "[uprobes"))

    def file_in(self, pid: int) -> str:
        """A path to its file, which serves even if that has no name."""
        return f"/proc/{pid}/map_files/{self.start:x}-{self.end:x}"


@functools.lru_cache(maxsize=1024)  # A park reads the same mappings several times, and so does the next.
def parse_area(line: str) -> Area:
    span, permissions, offset, device, inode, *name = line.split(None, 5)
    start, end = span.split("-")
    return Area(int(start, 16), int(end, 16), permissions, device, int(inode), "".join(name), int(offset, 16))


def areas_of(pid: int) -> list[Area]:
    return [parse_area(line) for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).split("\n") if line]


class Batch:
    """Spans that are made ready to be read in one call."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans, self.size_bytes = spans, sum(span.end - span.start for span in spans)
        self.vector = b"".join(struct.pack("2Q", span.start, span.end - span.start) for span in spans)


class ProcessMemory:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)

    def __enter__(self) -> ProcessMemory:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._memory)

    def areas(self) -> list[Area]:
        return areas_of(self._pid)

    def read(self, address: int, length: int) -> bytes:
        data = os.pread(self._memory, length, address) if 0 <= address < 2**63 else b""
        if len(data) != length:
            raise OSError(f"cannot read {length} bytes at {address:#x}")
        return data

    def gather(self, batch: Batch) -> bytearray:
        """Its spans, one after the other."""
        data = bytearray(batch.size_bytes)
        ours = struct.pack("2Q", ctypes.addressof(ctypes.c_char.from_buffer(data)), len(data))
        with contextlib.suppress(OSError):  # The process itself may not read there.
            if syscall(Call.PROCESS_VM_READV, self._pid, ours, 1, batch.vector, len(batch.spans), 0) == len(data):
                return data
        return bytearray().join(self.read(span.start, span.end - span.start) for span in batch.spans)

    def write(self, address: int, data: bytes) -> None:
        if not 0 <= address < 2**63 or os.pwrite(self._memory, data, address) != len(data):
            raise OSError(f"cannot write {len(data)} bytes at {address:#x}")


def page_runs(pid: int, areas: list[Area], which: bytes) -> Iterator[tuple[int, int]]:
    """Start and end of each run of pages that are of a kind above, such as `RESIDENT`."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for area in areas:
            if area.from_kernel:
                continue
            for start in range(area.start, area.end, _PAGES_AT_ONCE * PAGE_BYTES):
                count = min(_PAGES_AT_ONCE, (area.end - start) // PAGE_BYTES)
                entries = os.pread(pagemap.fileno(), count * 8, start // PAGE_BYTES * 8)
                for run in _RUN.finditer(entries[7::8].translate(which)):
                    yield start + run.start() * PAGE_BYTES, start + run.end() * PAGE_BYTES


def subtract(spans: Iterable[Span], holes: Iterable[Span]) -> list[Span]:
    ordered, rest = sorted((hole for hole in holes if hole.start < hole.end), key=lambda hole: hole.start), []
    reach = list(itertools.accumulate((hole.end for hole in ordered), max))
    for span in spans:
        start, index = span.start, bisect.bisect_right(reach, span.start)
        while index < len(ordered) and ordered[index].start < span.end:
            if start < ordered[index].start:
                rest.append(Span(start, ordered[index].start))
            start = max(start, ordered[index].end)
            index += 1
        if start < span.end:
            rest.append(Span(start, span.end))
    return rest


def is_huge_page(pid: int, address: int) -> bool:
    """Whether one huge page backs the aligned range, going by its page frames. Only root is shown those."""
    count = HUGE_PAGE_BYTES // PAGE_BYTES
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        entries = memoryview(os.pread(pagemap.fileno(), count * 8, address // PAGE_BYTES * 8)).cast("Q")
    frames = [entry & _FRAME_MASK for entry in entries[:: count - 1]]
    return len(frames) == 2 and not frames[0] % count and frames[1] - frames[0] == count - 1
