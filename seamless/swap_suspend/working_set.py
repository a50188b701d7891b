"""The pages of QEMU that a wake needs: those that the rehearsal touched, and those that recent wakes used.

They are read back into the swap cache. Those that are all but sure to be used are also mapped, which spares the wake a
fault for each. The rest are not, so being mapped after the next wake shows that it used them. A share of the sure ones
is left unmapped each time too, so the set follows the VM's habits instead of growing.
"""

import bisect
import contextlib
import itertools
import math
import mmap
import os
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from seamless.linux import libc
from seamless.linux.libc import PAGE_BYTES
from seamless.linux.memory import HUGE_PAGE_BYTES, RESIDENT, ProcessMemory, areas_of, is_huge_page, page_runs

_REMEMBERED_WAKES = 6
_FADING, _REHEARSED_WORTH, _LATE_WORTH, _GUESS_WORTH = 0.8, 0.3, 0.1, 0.2
_MOST_GUESSED_PAGES = 4096
_TESTED_ONE_IN = 6
_MOVED_SHARE = 0.04
_PAGES_AT_ONCE = 256
_MOST_PAGES = 1 << 16
_RUN_BYTES = 64 << 20
_HUGE_PAGES, _MADV_COLLAPSE = Path("/sys/kernel/mm/transparent_hugepage/enabled"), 25


def mapped_pages(pid: int) -> list[int]:
    """The guest's RAM comes last, and so loses a tie: QEMU needs its own small areas first, to resume at all."""
    pages: list[int] = []
    with contextlib.suppress(OSError):  # The VM has ended.
        areas = (area for area in areas_of(pid) if area.accessible)
        for start, end in page_runs(pid, sorted(areas, key=lambda area: area.end - area.start), RESIDENT):
            for aligned in range(start & -HUGE_PAGE_BYTES, end, HUGE_PAGE_BYTES):
                low, high = max(start, aligned), min(end, aligned + HUGE_PAGE_BYTES)
                # A huge page is new memory that one touch brought in, not something to fetch.
                if high - low < HUGE_PAGE_BYTES or not is_huge_page(pid, low):
                    pages += range(low, high, PAGE_BYTES)
            if len(pages) > _MOST_PAGES:
                break
    return pages


@dataclass
class _Wake:
    port: int  # that its client wanted
    early: Sequence[int]  # the pages that were mapped when the client had its answer
    late: Sequence[int] = ()


class WorkingSet:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Another QEMU has its pages elsewhere."""
        self._pid = 0
        self._wakes: deque[_Wake] = deque(maxlen=_REMEMBERED_WAKES)
        self._parks = 0
        self._rehearsal: Sequence[int] = ()  # the latest
        self._rehearsed: Sequence[int] = ()  # the one that was last kept
        self._certain: Sequence[int] = ()
        self._presumed: Collection[int] = ()  # mapped at the park for the rehearsal's sake alone
        self._spare: dict[int, list[array[int]]] = {}

    @property
    def is_rehearsed(self) -> bool:
        return bool(self._rehearsal)

    def remember_rehearsal(self, pid: int) -> None:
        """These are the pages that a wake touches whatever it is for."""
        self._rehearsal = array("Q", mapped_pages(pid))

    def remember_wake(self, pid: int, port: int) -> None:
        if pid != self._pid:
            self._pid = pid
            self._wakes.clear()
        self._wakes.appendleft(_Wake(port, self._used(pid)))

    def remember_aftermath(self, pid: int) -> None:
        """A slow server may have answered only by now."""
        if self._wakes and pid == self._pid:
            self._wakes[0].late = self._used(pid)

    def _used(self, pid: int) -> Sequence[int]:
        return array("Q", set(mapped_pages(pid)).difference(self._presumed))

    def _ranked(self, pid: int, certain: set[int], rehearsed: Iterable[int], possible: Iterable[int]) -> list[int]:
        """First what every wake touches, then what recent wakes did, and last what only a rehearsal points to."""
        worth = dict.fromkeys(possible, _GUESS_WORTH) | dict.fromkeys(rehearsed, _REHEARSED_WORTH)
        for age, wake in enumerate(self._wakes if pid == self._pid else ()):
            for pages, weight in ((wake.early, _FADING**age), (wake.late, _LATE_WORTH * _FADING**age)):
                for page in pages:
                    worth[page] = worth.get(page, 0) + weight
        worth.update(dict.fromkeys(certain, math.inf))
        return sorted(worth, key=worth.__getitem__, reverse=True)

    def keep(self, pid: int, possible: Iterable[int], has_room: Callable[[], bool]) -> None:
        """Only the cgroup can tell what a page costs: many are QEMU's own files, which all VMs share."""
        certain = self._certain_among(rehearsed := self._rehearsal)
        ranked, kept = self._ranked(pid, certain, rehearsed, possible), 0
        while kept < len(ranked) and has_room():
            read_back(pid, _vectors(ranked[kept : kept + _PAGES_AT_ONCE]))
            kept += _PAGES_AT_ONCE
        left_out, habitual = ranked[kept:], self._habitual(pid)
        self._presumed = array("Q", certain - habitual)
        map_pages(pid, sorted(habitual.union(certain).intersection(ranked[:kept])))
        self._spare = {0: _vectors(left_out[:_MOST_GUESSED_PAGES])}
        for port, wake in {each.port: each for each in reversed(self._wakes) if pid == self._pid}.items():
            self._spare[port] = _vectors({*wake.early, *rehearsed}.intersection(left_out))

    def _certain_among(self, rehearsed: Sequence[int]) -> set[int]:
        """Those of the last rehearsal too, as one alone also has whatever else the guest happened to do meanwhile."""
        if rehearsed is self._rehearsed:  # This park had none of its own.
            return set(self._certain)
        pages = set(rehearsed)
        certain = pages.intersection(self._rehearsed or pages)
        # An emulator moves what every wake touches when it flushes its translations, or resizes their index.
        if len(set(self._certain) - pages) > len(self._certain) * _MOVED_SHARE:
            certain |= pages.difference(*(wake.early for wake in self._wakes))
        self._rehearsed, self._certain = rehearsed, array("Q", certain)
        return certain

    def _habitual(self, pid: int) -> set[int]:
        """The pages of both of the last two wakes, less the share whose turn it is to be put to the test."""
        if pid != self._pid or len(self._wakes) < 2:
            return set()
        self._parks += 1
        both = set(self._wakes[0].early).intersection(self._wakes[1].early)
        return {page for page in both if (page // PAGE_BYTES + self._parks) % _TESTED_ONE_IN}

    def fetch_spare(self, pid: int, port: int) -> None:
        """Start reading what did not fit of the rehearsal and the last wake for this port, ahead of the guest."""
        spare, self._spare = self._spare, {}
        with contextlib.suppress(OSError):
            read_back(pid, spare.get(port, spare.get(0, [])))


def map_pages(pid: int, pages: Iterable[int]) -> None:
    with contextlib.suppress(OSError), ProcessMemory(pid) as memory:
        for page in pages:
            with contextlib.suppress(OSError):
                memory.read(page, 1)


def _vectors(pages: Iterable[int]) -> "list[array[int]]":
    """Runs of pages, as the kernel's iovecs."""
    runs = array("Q")
    for page in sorted(pages):
        if runs and runs[-2] + runs[-1] == page:
            runs[-1] += PAGE_BYTES
        else:
            runs.extend((page, PAGE_BYTES))
    return [runs[first : first + 2 * _PAGES_AT_ONCE] for first in range(0, len(runs), 2 * _PAGES_AT_ONCE)]


def read_all_back(pid: int) -> None:
    """In long runs, which is far quicker than a fault for each page. Swap has split the huge pages, too."""
    areas = [area for area in areas_of(pid) if area.accessible]
    runs = [(at, min(_RUN_BYTES, area.end - at)) for area in areas for at in range(area.start, area.end, _RUN_BYTES)]
    read_back(pid, (array("Q", run) for run in runs))
    if _HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text():
        read_back(pid, (array("Q", run) for run in runs if run[1] == _RUN_BYTES), _MADV_COLLAPSE)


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
