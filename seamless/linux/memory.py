"""Another process's address space."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from seamless.linux.libc import PAGE_BYTES

# The top byte of a /proc/PID/pagemap entry holds: present, swapped, file-backed.
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
RESIDENT = bytes(bool(top & _PRESENT) for top in range(256))
PRIVATE = bytes(bool(top & (_PRESENT | _SWAPPED)) and not top & _FILE for top in range(256))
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

    @property
    def shared(self) -> bool:
        return self.permissions[3] == "s"

    @property
    def from_kernel(self) -> bool:
        return self.name.startswith(("[vdso", "[vvar", "[vsyscall", "[uprobes"))


def parse_area(line: str) -> Area:
    span, permissions, _, device, inode, *name = line.split(None, 5)
    start, end = span.split("-")
    return Area(int(start, 16), int(end, 16), permissions, device, int(inode), "".join(name))


def areas_of(pid: int) -> list[Area]:
    return [parse_area(line) for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).split("\n") if line]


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

    def write(self, address: int, data: bytes) -> None:
        if not 0 <= address < 2**63 or os.pwrite(self._memory, data, address) != len(data):
            raise OSError(f"cannot write {len(data)} bytes at {address:#x}")


def page_runs(pid: int, areas: list[Area], which: bytes) -> Iterator[tuple[int, int]]:
    """Start and end of each run of pages that are `RESIDENT`, or `PRIVATE` to the process."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for area in areas:
            if area.from_kernel or area.permissions.startswith("---"):
                continue
            for start in range(area.start, area.end, _PAGES_AT_ONCE * PAGE_BYTES):
                count = min(_PAGES_AT_ONCE, (area.end - start) // PAGE_BYTES)
                entries = os.pread(pagemap.fileno(), count * 8, start // PAGE_BYTES * 8)
                for run in _RUN.finditer(entries[7::8].translate(which)):
                    yield start + run.start() * PAGE_BYTES, start + run.end() * PAGE_BYTES


def is_huge_page(pid: int, address: int) -> bool:
    """Whether one huge page backs the aligned range, going by its page frames. Only root is shown those."""
    count = HUGE_PAGE_BYTES // PAGE_BYTES
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        entries = memoryview(os.pread(pagemap.fileno(), count * 8, address // PAGE_BYTES * 8)).cast("Q")
    frames = [entry & _FRAME_MASK for entry in entries[:: count - 1]]
    return len(frames) == 2 and not frames[0] % count and frames[1] - frames[0] == count - 1
