"""Which of a paused VM's pages are kept, mapped and fetched at the wake."""

import ctypes
import itertools
import mmap
import os
import random

import pytest

from seamless.linux import procfs
from seamless.linux.memory import HUGE_PAGE_BYTES, RESIDENT, areas_of, page_runs
from seamless.swap_suspend import working_set
from seamless.swap_suspend.working_set import WorkingSet

PAGE = mmap.PAGESIZE


def block(number):
    return {(number * 256 + page) * PAGE for page in range(256)}


class Qemu:
    def __init__(self, monkeypatch):
        self.pages, self.cached, self.mapped = WorkingSet(), set(), set()
        monkeypatch.setattr(working_set, "mapped_pages", lambda _: list(self.mapped))
        monkeypatch.setattr(working_set, "map_pages", lambda _, pages: self.mapped.update(pages))
        monkeypatch.setattr(working_set, "read_back", self._read_back)

    def _read_back(self, _pid, vectors):
        numbers = itertools.chain(*vectors)
        for start, length in zip(numbers, numbers, strict=True):
            self.cached.update(range(start, start + length, PAGE))

    def park(self, rehearsed, blocks):
        self.mapped = sorted(rehearsed)
        self.pages.remember_rehearsal(1)
        self.cached, self.mapped = set(), set()
        self.pages.keep(1, (), lambda: len(self.cached) < blocks * 256)

    def wake(self, port, used):
        self.mapped |= used
        self.pages.remember_wake(1, port)


@pytest.fixture
def qemu(monkeypatch):
    return Qemu(monkeypatch)


def test_what_one_rehearsal_happened_to_touch_does_not_displace_what_wakes_use(qemu):
    qemu.park(block(0), 2)
    qemu.wake(80, block(0) | block(9))
    qemu.park(block(0) | block(1), 2)
    assert qemu.cached == block(0) | block(9)


def test_what_one_rehearsal_touched_and_did_not_fit_is_fetched_at_the_wake(qemu):
    qemu.park(block(0), 2)
    qemu.wake(80, block(0) | block(9))
    qemu.park(block(0) | block(1), 2)
    qemu.pages.fetch_spare(1, 80)
    assert qemu.cached == block(0) | block(9) | block(1)


def test_when_the_rehearsals_pages_move_their_new_places_are_kept_at_once(qemu):
    qemu.park(block(0) | block(1), 3)
    qemu.wake(80, block(8) | block(9))
    qemu.park(block(0) | block(2), 3)
    assert qemu.mapped == block(0) | block(2)


def test_pages_that_wakes_stop_using_are_dropped_although_they_were_mapped(qemu):
    for used in [block(1)] * 3:
        qemu.park(block(0), 3)
        qemu.wake(80, used)
    qemu.park(block(0), 3)
    assert 0.8 < len(qemu.mapped & block(1)) / 256 < 1
    for used in [block(2)] * 12:
        qemu.wake(80, used)
        qemu.park(block(0), 3)
    assert qemu.cached == block(0) | block(2)


def test_what_did_not_fit_is_fetched_when_its_port_is_wanted(qemu):
    for port, used in ((22, block(1)), (443, block(2)), (80, block(3))):
        qemu.park(block(0), 2)
        qemu.wake(port, used)
    qemu.park(block(0), 2)
    assert qemu.cached == block(0) | block(3)
    qemu.pages.fetch_spare(1, 22)
    assert qemu.cached == block(0) | block(3) | block(1)


@pytest.mark.parametrize("advice", [mmap.MADV_NOHUGEPAGE, mmap.MADV_HUGEPAGE])
def test_a_range_that_is_used_throughout_counts_unless_it_is_one_huge_page(advice):
    def huge_bytes():
        return procfs.size_bytes(procfs.fields("/proc/self/smaps_rollup")["AnonHugePages"])

    with mmap.mmap(-1, 2 * HUGE_PAGE_BYTES, mmap.MAP_PRIVATE) as memory:
        memory.madvise(advice)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        offset, before = -start % HUGE_PAGE_BYTES, huge_bytes()
        for page in random.Random(0).sample(range(offset, offset + HUGE_PAGE_BYTES, PAGE), 512):
            memory[page] = 1
        is_huge = huge_bytes() > before  # The kernel may have none to give.
        found = [page for page in working_set.mapped_pages(os.getpid()) if start <= page < start + len(memory)]
    assert len(found) == (0 if is_huge and not os.geteuid() else 512)


def test_the_pages_of_the_largest_area_are_listed_last(monkeypatch):
    monkeypatch.setattr(working_set, "_MOST_PAGES", 1 << 30)
    with mmap.mmap(-1, 1 << 30) as ram:
        ram[0] = 1
        start = ctypes.addressof(ctypes.c_char.from_buffer(ram))
        touched = working_set.mapped_pages(os.getpid())
    assert touched[-1] == start < max(touched)


def test_pages_are_mapped_in_a_real_process_and_holes_are_passed_over(tmp_path):
    (tmp_path / "memory").write_bytes(b"x" * PAGE)
    with (tmp_path / "memory").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        pid = os.getpid()
        maps = open(f"/proc/{pid}/maps").read().splitlines()  # noqa: SIM115
        start = int(next(line for line in maps if str(tmp_path) in line).partition("-")[0], 16)
        area = [each for each in areas_of(pid) if each.start == start]
        assert not list(page_runs(pid, area, RESIDENT))
        working_set.map_pages(pid, [PAGE, start])
        assert list(page_runs(pid, area, RESIDENT)) == [(start, start + PAGE)]
