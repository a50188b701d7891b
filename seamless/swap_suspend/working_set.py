"""The pages of QEMU that a wake needs: those that the rehearsal touched, and those that recent wakes used.

They are read back into the swap cache but not mapped. So after the next wake, the mapped pages are exactly those that
it used, and the set follows the VM's habits instead of growing.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
from collections import Counter, deque
from collections.abc import Iterable

from seamless.linux import libc
from seamless.linux.libc import PAGE_BYTES
from seamless.linux.memory import RESIDENT, areas_of, page_runs

_REMEMBERED_WAKES = 6
_HUGE_PAGE_BYTES = 2 << 20
_MOST_VECTORS = 1024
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
        self._wakes: deque[bytes] = deque(maxlen=_REMEMBERED_WAKES)

    def remember_wake(self, pid: int) -> None:
        if pid != self._pid:
            self._pid = pid
            self._wakes.clear()
        pages = mapped_pages(pid)
        self._wakes.appendleft(bytes((ctypes.c_ulong * len(pages))(*pages)))

    def choose(self, pid: int, rehearsed: Iterable[int], budget_bytes: int) -> list[int]:
        """The pages that most wakes needed come first, and the rehearsal counts as the latest wake."""
        wakes = [memoryview(wake).cast("Q") for wake in self._wakes] if pid == self._pid else []
        uses = Counter(itertools.chain(rehearsed, *wakes))
        return sorted(page for page, _ in uses.most_common(max(0, budget_bytes) // PAGE_BYTES))


def prefetch(pid: int, pages: list[int]) -> None:
    runs: list[list[int]] = []
    for page in pages:
        if runs and sum(runs[-1]) == page:
            runs[-1][1] += PAGE_BYTES
        else:
            runs.append([page, PAGE_BYTES])
    handle = os.pidfd_open(pid)
    try:
        while runs:
            batch = runs[:_MOST_VECTORS]
            vectors = (ctypes.c_ulong * (2 * len(batch)))(*itertools.chain(*batch))
            advised = 0
            with contextlib.suppress(OSError):
                advised = libc.syscall(libc.Call.PROCESS_MADVISE, handle, vectors, len(batch), mmap.MADV_WILLNEED, 0)
            done = sum(total <= advised for total in itertools.accumulate(length for _, length in batch))
            del runs[: done + (done < len(batch))]  # The call ends at a run that has been unmapped since.
    finally:
        os.close(handle)
