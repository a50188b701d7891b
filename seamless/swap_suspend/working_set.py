"""The pages of QEMU that a wake needs: those that the rehearsal touched, and those that recent wakes used.

They are read back into the swap cache but not mapped. So after the next wake, the mapped pages are exactly those that
it used, and the set follows the VM's habits instead of growing.
"""

import contextlib
import ctypes
import itertools
import math
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterable

from seamless.linux import libc
from seamless.linux.libc import PAGE_BYTES
from seamless.linux.memory import RESIDENT, areas_of, page_runs

_REMEMBERED_LOOKS = 12
_FADING, _GUESS_WORTH = 0.85, 0.3
_HUGE_PAGE_BYTES = 2 << 20
_PAGES_AT_ONCE = 256
_MOST_PAGES = 1 << 16


def mapped_pages(pid: int) -> list[int]:
    pages: list[int] = []
    with contextlib.suppress(OSError):  # The VM has ended.
        for start, end in page_runs(pid, areas_of(pid), RESIDENT):
            # A whole huge page is new memory that one touch brought in, not something to fetch.
            huge_start, huge_end = -(-start // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES, end & -_HUGE_PAGE_BYTES
            spans = [(start, huge_start), (huge_end, end)] if huge_start < huge_end else [(start, end)]
            pages += (page for low, high in spans for page in range(low, high, PAGE_BYTES))
            if len(pages) > _MOST_PAGES:
                break
    return pages


class WorkingSet:
    def __init__(self) -> None:
        self._pid = 0
        self._wakes: deque[bytes] = deque(maxlen=_REMEMBERED_LOOKS)

    def remember_wake(self, pid: int) -> None:
        """A page that is mapped at several looks during one wake, and so was needed early, ranks higher."""
        if pid != self._pid:
            self._pid = pid
            self._wakes.clear()
        pages = mapped_pages(pid)
        self._wakes.appendleft(bytes((ctypes.c_ulong * len(pages))(*pages)))

    def ranked(self, pid: int, certain: Iterable[int], possible: Iterable[int]) -> list[int]:
        """First what every wake touches, then what recent wakes did, and last what only the rehearsal guessed at."""
        worth = dict.fromkeys(possible, _GUESS_WORTH)
        for age, wake in enumerate(self._wakes if pid == self._pid else ()):
            for page in memoryview(wake).cast("Q"):
                worth[page] = worth.get(page, 0) + _FADING**age
        worth.update(dict.fromkeys(certain, math.inf))
        return sorted(worth, key=worth.__getitem__, reverse=True)


def prefetch(pid: int, ranked: list[int], has_room: Callable[[], bool]) -> None:
    """Only the cgroup can tell what a page costs: many are QEMU's own files, which all VMs share."""
    for first in range(0, len(ranked), _PAGES_AT_ONCE):
        if not has_room():
            return
        _read_back(pid, sorted(ranked[first : first + _PAGES_AT_ONCE]))


def _read_back(pid: int, pages: list[int]) -> None:
    runs: list[list[int]] = []
    for page in pages:
        if runs and sum(runs[-1]) == page:
            runs[-1][1] += PAGE_BYTES
        else:
            runs.append([page, PAGE_BYTES])
    handle = libc.syscall(libc.Call.PIDFD_OPEN, pid, 0)
    try:
        while runs:
            vectors = (ctypes.c_ulong * (2 * len(runs)))(*itertools.chain(*runs))
            advised = 0
            with contextlib.suppress(OSError):
                advised = libc.syscall(libc.Call.PROCESS_MADVISE, handle, vectors, len(runs), mmap.MADV_WILLNEED, 0)
            done = sum(total <= advised for total in itertools.accumulate(length for _, length in runs))
            del runs[: done + (done < len(runs))]  # The call ends at a run that has been unmapped since.
    finally:
        os.close(handle)
