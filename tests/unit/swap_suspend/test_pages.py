"""Finding and moving the pages of a real process."""

import ctypes
import mmap
import os
import random

import pytest

from seamless.linux import procfs
from seamless.linux.memory import HUGE_PAGE_BYTES, RESIDENT, areas_of, page_runs
from seamless.swap_suspend import pages

PAGE = mmap.PAGESIZE


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@pytest.mark.parametrize("advice", [mmap.MADV_NOHUGEPAGE, mmap.MADV_HUGEPAGE])
def test_a_range_that_is_used_throughout_counts_unless_it_is_one_huge_page(advice):
    def huge_bytes():
        return procfs.size_bytes(procfs.fields("/proc/self/smaps_rollup")["AnonHugePages"])

    with mmap.mmap(-1, 2 * HUGE_PAGE_BYTES, mmap.MAP_PRIVATE) as memory:
        memory.madvise(advice)
        start = address_of(memory)
        offset, before = -start % HUGE_PAGE_BYTES, huge_bytes()
        for page in random.Random(0).sample(range(offset, offset + HUGE_PAGE_BYTES, PAGE), 512):
            memory[page] = 1
        is_huge = huge_bytes() > before  # The kernel may have none to give.
        found = [page for page in pages.mapped_pages(os.getpid()) if start <= page < start + len(memory)]
    assert len(found) == (0 if is_huge and not os.geteuid() else 512)


def test_the_pages_of_the_largest_area_are_listed_last(monkeypatch):
    monkeypatch.setattr(pages, "_MOST_PAGES", 1 << 30)
    with mmap.mmap(-1, 1 << 30) as ram:
        ram[0] = 1
        start = address_of(ram)
        touched = pages.mapped_pages(os.getpid())
    assert touched[-1] == start < max(touched)


def test_pages_are_mapped_in_a_real_process_and_holes_are_passed_over(tmp_path):
    (tmp_path / "memory").write_bytes(b"x" * PAGE)
    with (tmp_path / "memory").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        pid = os.getpid()
        maps = open(f"/proc/{pid}/maps").read().splitlines()  # noqa: SIM115
        start = int(next(line for line in maps if str(tmp_path) in line).partition("-")[0], 16)
        area = [each for each in areas_of(pid) if each.start == start]
        assert not list(page_runs(pid, area, RESIDENT))
        pages.map_pages(pid, [PAGE, start])
        assert list(page_runs(pid, area, RESIDENT)) == [(start, start + PAGE)]


def test_memory_that_has_only_been_read_is_not_worth_keeping():
    with mmap.mmap(-1, 4 * PAGE, mmap.MAP_PRIVATE) as memory:
        memory[PAGE] = memory[0] + 1
        start = address_of(memory)
        assert [page for page in pages.mapped_pages(os.getpid()) if start <= page < start + 4 * PAGE] == [start + PAGE]


def test_pages_that_are_written_out_anew_keep_every_byte():
    content = random.Random(0).randbytes(8 * PAGE)
    with mmap.mmap(-1, len(content), mmap.MAP_PRIVATE) as memory:
        memory[:] = content
        chosen = [address_of(memory) + number * PAGE for number in (0, 1, 2, 5)]
        pages.page_out_together(os.getpid(), chosen, [PAGE, *chosen], lambda: None)
        assert memory[:] == content


def test_all_writable_memory_but_the_kept_pages_is_paged_out_in_small_pieces(monkeypatch):
    calls, looks = [], []
    monkeypatch.setattr(pages, "read_back", lambda _pid, vectors, _advice: calls.extend(vectors))
    with mmap.mmap(-1, 100 << 20) as memory:
        start = address_of(memory)
        kept = {start + PAGE, start + 2 * PAGE, start + 9 * PAGE}
        pages.page_out_all_but(os.getpid(), kept, lambda: looks.append(len(calls)))
    runs = [run for call in calls for run in zip(call[::2], call[1::2], strict=True)]
    advised = {page for at, size in runs for page in range(max(at, start), min(at + size, start + (100 << 20)), PAGE)}
    assert advised == set(range(start, start + (100 << 20), PAGE)) - kept
    assert max(sum(call[1::2]) for call in calls) < 32 << 20
    assert looks == list(range(len(calls) - 1))
