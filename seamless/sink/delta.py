"""Find what a copy changed, by comparing it with how it was restored. Only hashes of its pages are kept."""

import bisect
import contextlib
import hashlib
import mmap
import select
import struct
from collections.abc import Iterable, Iterator, Sequence

from seamless.linux import procfs
from seamless.linux.libc import PAGE_BYTES, Call
from seamless.linux.memory import PRIVATE, Area, ProcessMemory, page_runs, subtract
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import ReplayedCall, Span, Watch
from seamless.protocol.tracer import Restored

EPOLL_ADD, _EPOLL_DELETE = 1, 2
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_FIXED_ANONYMOUS = 0x10 | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_READ_AT_ONCE = 1 << 20
_MOST_WRITABLE_FILE_BYTES = 128 << 20
_NO_FILE = 2**64 - 1


def _digest(page: bytes | memoryview) -> bytes:
    return hashlib.sha256(page).digest()[:16]


_ZERO_PAGE = _digest(bytes(PAGE_BYTES))


def _area_at(areas: Sequence[Area], address: int) -> Area | None:
    index = bisect.bisect_right(areas, address, key=lambda area: area.start) - 1
    return areas[index] if index >= 0 and address < areas[index].end else None


def _spans(areas: Iterable[Area]) -> list[Span]:
    return [Span(area.start, area.end) for area in areas]


def _plain(area: Area) -> bool:
    return area.permissions == "rw-p" and not area.inode and area.name != "[stack]"


def epoll_call(epoll: int, operation: int, watch: Watch) -> ReplayedCall:
    event = struct.pack("=IQ", watch.events % 2**32, watch.data % 2**64)
    return ReplayedCall(Call.EPOLL_CTL, (epoll, operation, watch.descriptor), event, 3)


def initial_watches(copy: Restored) -> Iterator[ReplayedCall]:
    """The calls that fill the copy's empty epoll instances."""
    sockets = {each.number for each in copy.descriptors if each.socket}
    for each in copy.descriptors:
        for watch in each.watches or ():
            # A dummy is always writable, which would be an edge that the original never had.
            quiet = watch.descriptor not in sockets and watch.events & select.EPOLLET
            events = watch.events & ~select.EPOLLOUT if quiet else watch.events
            yield epoll_call(each.number, EPOLL_ADD, Watch(watch.descriptor, events, watch.data))


class Baseline:
    def __init__(self, copy: Restored, memory: ProcessMemory) -> None:
        self._copy = copy
        self._memory = memory
        areas = memory.areas()
        self._plain = _spans(filter(_plain, areas))
        self.fixed = _spans(area for area in areas if not _plain(area))
        inaccessible = _spans(area for area in areas if area.permissions == "---p" and not area.inode)
        self.reserved = subtract(inaccessible, copy.shared)
        self._hashes = {address: _digest(page) for address, page in self._private_pages(areas)}
        self._watches = self._current_watches()

    def _current_watches(self) -> dict[int, set[Watch]]:
        epolls = (each.number for each in self._copy.descriptors if each.watches is not None)
        return {number: set(procfs.watches(self._copy.pid, number)) for number in epolls}

    def _private_pages(self, areas: Sequence[Area]) -> Iterator[tuple[int, memoryview]]:
        """The vDSO, which CRIU patches for this kernel, is not writable and so is left out."""
        writable = [area for area in areas if area.permissions.startswith("rw")]
        for start, end in page_runs(self._copy.pid, writable, PRIVATE):
            for address in range(start, end, _READ_AT_ONCE):
                data = memoryview(self._memory.read(address, min(_READ_AT_ONCE, end - address)))
                for offset in range(0, len(data), PAGE_BYTES):
                    yield address + offset, data[offset : offset + PAGE_BYTES]

    def contents(self) -> dict[int, bytes]:
        """Of each page that the copy could change, unless that is all zeros."""
        areas = self._memory.areas()
        files = [area for area in areas if area.inode and area.permissions.startswith("rw")]
        if sum(area.end - area.start for area in files) > _MOST_WRITABLE_FILE_BYTES:
            raise SeamlessError(f"it maps more than {_MOST_WRITABLE_FILE_BYTES >> 20} MiB of files for writing")
        pages = {address: bytes(page) for address, page in self._private_pages(areas)}
        for address in {each for area in files for each in range(area.start, area.end, PAGE_BYTES)} - pages.keys():
            with contextlib.suppress(OSError):  # It lies beyond the end of its file.
                pages[address] = self._memory.read(address, PAGE_BYTES)
        return pages

    def put_back(self, contents: dict[int, bytes]) -> None:
        for address in self.changed_pages(self._memory.areas()):
            self._memory.write(address, contents.get(address, bytes(PAGE_BYTES)))

    def changed_pages(self, areas: Sequence[Area]) -> dict[int, bytes]:
        files = [area for area in areas if area.inode and area.permissions.startswith("rw")]
        changed, gone = {}, set(self._hashes)
        for address, page in self._private_pages(areas):
            gone.discard(address)
            before = self._hashes.get(address)
            if before is None and not _area_at(files, address):
                before = _ZERO_PAGE
            if _digest(page) != before:
                changed[address] = bytes(page)
        for address in gone:  # Given back to the kernel, and so zero now if it is still mapped.
            if _area_at(areas, address):
                changed[address] = bytes(PAGE_BYTES)
        return changed

    def layout_calls(self, areas: Sequence[Area], brk: int) -> list[ReplayedCall]:
        """What gives the original the copy's mappings, however many calls the copy took to get there."""
        low, high = sorted(-(-end // PAGE_BYTES) * PAGE_BYTES for end in (self._copy.brk, brk))
        heap, plain = Span(low, high), _spans(filter(_plain, areas))
        added = subtract(plain, [*self._plain, heap])
        fresh = subtract(added, self.reserved)

        def each(call: Call, spans: list[Span], *rest: int) -> list[ReplayedCall]:
            return [ReplayedCall(call, (span.start, span.end - span.start, *rest)) for span in spans]

        return [
            *each(Call.MUNMAP, subtract(self._plain, [*plain, heap])),
            *([ReplayedCall(Call.BRK, (brk,))] if brk != self._copy.brk else []),
            *each(Call.MPROTECT, subtract(added, fresh), _READ_WRITE),
            *each(Call.MMAP, fresh, _READ_WRITE, _FIXED_ANONYMOUS, _NO_FILE),
        ]

    def watch_calls(self) -> Iterator[ReplayedCall]:
        for epoll, now in self._current_watches().items():
            before = self._watches[epoll]
            # Deleting first lets the same calls be made twice.
            yield from (epoll_call(epoll, _EPOLL_DELETE, watch) for watch in before ^ now)
            yield from (epoll_call(epoll, EPOLL_ADD, watch) for watch in now - before)
