"""Find out which of a process's pages are in RAM, and move chosen ones into swap and out of it."""

import bisect
import contextlib
import itertools
import mmap
import os
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from seamless.linux import libc
from seamless.linux.libc import PAGE_BYTES
from seamless.linux.memory import BACKED, HUGE_PAGE_BYTES, areas_of, is_huge_page, page_runs, subtract
from seamless.protocol.state import Span

_COLD, PAGE_OUT, _COLLAPSE = 20, 21, 25  # advice for madvise(2)
_RUNS_AT_ONCE, _MOST_RUNS = 256, 1024
_NOWHERE = 0  # No process has a page there: the kernel's mmap_min_addr sees to that, and we ask for none.
_MOST_PAGES = 1 << 16
_READ_BYTES, _WRITTEN_BYTES = 64 << 20, 16 << 20  # in one call
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def mapped_pages(pid: int) -> list[int]:
    """The guest's RAM comes last, and so loses a tie: QEMU needs its own small areas first, to resume at all."""
    pages: list[int] = []
    with contextlib.suppress(OSError):  # The VM has ended.
        areas = sorted((area for area in areas_of(pid) if area.accessible), key=lambda area: area.start - area.end)
        # A running guest goes on touching pages, so its RAM is looked at first and nothing is worked out meanwhile.
        found = [list(page_runs(pid, [area], BACKED)) for area in areas[:2]]
        found.append(list(page_runs(pid, areas[:1:-1], BACKED)))
        for start, end in itertools.chain(*reversed(found)):
            for aligned in range(start & -HUGE_PAGE_BYTES, end, HUGE_PAGE_BYTES):
                low, high = max(start, aligned), min(end, aligned + HUGE_PAGE_BYTES)
                # A huge page is new memory that one touch brought in, not something to fetch.
                if high - low < HUGE_PAGE_BYTES or not is_huge_page(pid, low):
                    pages += range(low, high, PAGE_BYTES)
            if len(pages) > _MOST_PAGES:
                break
    return pages


def shared_pages(pid: int) -> set[int]:
    """Of its program and libraries, which all VMs share. At most one of them is charged for a page."""
    with contextlib.suppress(OSError):  # The VM has ended.
        runs = page_runs(pid, [area for area in areas_of(pid) if area.inode and area.permissions[:2] == "r-"], BACKED)
        return {page for start, end in runs for page in range(start, end, PAGE_BYTES)}
    return set()


def map_pages(pid: int, pages: Iterable[int]) -> None:
    """By reading a byte of each. A call ends at a page that has been unmapped since."""
    theirs = array("Q", itertools.chain.from_iterable((page, 1) for page in pages))
    buffer = array("B", bytes(_MOST_RUNS))
    ours, done = array("Q", buffer.buffer_info()).tobytes(), 0
    while count := min(_MOST_RUNS, len(theirs) // 2 - done):
        read = 0
        with contextlib.suppress(OSError):
            read = libc.syscall(libc.Call.PROCESS_VM_READV, pid, ours, 1, theirs.buffer_info()[0] + 16 * done, count, 0)
        done += min(count, read + 1)


def shield(pid: int, pages: Collection[int]) -> None:
    """Make them the last that the kernel would take: it puts an inactive page there once that is touched twice."""
    with contextlib.suppress(OSError):  # The VM has ended.
        read_back(pid, runs := vectors(pages))
        read_back(pid, runs, _COLD)
        for _ in range(2):
            map_pages(pid, pages)


def page_out_together(pid: int, pages: Collection[int], anew: Iterable[int], proceed: Callable[[], None]) -> None:
    """So that they lie side by side in swap, and can be read in one run.

    A page that is unchanged since it came from swap would keep its old place. Those that are to be written `anew` are
    marked as changed by a write from an address that cannot be read, which fails before it has moved a byte.
    """
    nowhere, runs = array("Q", (_NOWHERE, 1)).tobytes(), _runs(anew)
    for start, size in zip(runs[::2], runs[1::2], strict=True):
        proceed()
        with contextlib.suppress(OSError):
            libc.syscall(libc.Call.PROCESS_VM_WRITEV, pid, nowhere, 1, array("Q", (start, size)).tobytes(), 1, 0)
    with contextlib.suppress(OSError):  # The VM has ended.
        read_back(pid, vectors(pages), PAGE_OUT)


def _runs(pages: Iterable[int]) -> "array[int]":
    runs = array("Q")
    for page in sorted(pages):
        if runs and runs[-2] + runs[-1] == page:
            runs[-1] += PAGE_BYTES
        else:
            runs.extend((page, PAGE_BYTES))
    return runs


def vectors(pages: Iterable[int]) -> "list[array[int]]":
    """Runs of pages, as the kernel's iovecs."""
    runs = _runs(pages)
    return [runs[first : first + 2 * _RUNS_AT_ONCE] for first in range(0, len(runs), 2 * _RUNS_AT_ONCE)]


def page_out_all_but(pid: int, pages: Iterable[int], proceed: Callable[[], None]) -> None:
    """Unmap the rest of its writable memory, and begin to write that out. `proceed` may raise."""

    def pieces(spans: Iterable[Span]) -> "Iterator[array[int]]":
        runs, size_bytes = array("Q"), 0
        for span in spans:
            for start in range(span.start, span.end, _WRITTEN_BYTES):
                runs.extend((start, min(_WRITTEN_BYTES, span.end - start)))
                if (size_bytes := size_bytes + runs[-1]) >= _WRITTEN_BYTES or len(runs) == 2 * _RUNS_AT_ONCE:
                    proceed()
                    yield runs
                    runs, size_bytes = array("Q"), 0
        yield runs

    kept = _runs(pages)
    with contextlib.suppress(OSError):  # The VM has ended.
        writable = (Span(area.start, area.end) for area in areas_of(pid) if area.permissions[1] == "w")
        holes = (Span(start, start + size) for start, size in zip(kept[::2], kept[1::2], strict=True))
        read_back(pid, pieces(subtract(writable, holes)), PAGE_OUT)


def read_all_back(pid: int) -> None:
    """In long runs, which is far quicker than a fault for each page. Swap has split the huge pages, too."""
    areas = [area for area in areas_of(pid) if area.accessible]
    runs = [(at, min(_READ_BYTES, area.end - at)) for area in areas for at in range(area.start, area.end, _READ_BYTES)]
    read_back(pid, (array("Q", run) for run in runs))
    if _HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text():
        read_back(pid, (array("Q", run) for run in runs if run[1] == _READ_BYTES), _COLLAPSE)


def read_back(pid: int, vectors: "Iterable[array[int]]", advice: int = mmap.MADV_WILLNEED) -> None:
    handle = libc.syscall(libc.Call.PIDFD_OPEN, pid, 0)
    try:
        for runs in vectors:
            while runs:
                advised, count = 0, len(runs) // 2
                with contextlib.suppress(OSError):
                    address = runs.buffer_info()[0]
                    advised = libc.syscall(libc.Call.PROCESS_MADVISE, handle, address, count, advice, 0)
                done = bisect.bisect(list(itertools.accumulate(runs[1::2])), advised)
                runs = runs[2 * (done + 1) :]  # The call ends at a run that has been unmapped since.
    finally:
        os.close(handle)
