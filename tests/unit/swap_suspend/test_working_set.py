"""Which of a paused VM's pages are kept, mapped and fetched at the wake."""

import itertools
import mmap

import pytest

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
        self.shared, self.left, self.written_anew = set(), set(), []
        monkeypatch.setattr(working_set, "shared_pages", lambda _: self.shared)
        monkeypatch.setattr(working_set, "page_out_together", self._page_out_together)

    def _page_out_together(self, _pid, _pages, anew, _proceed):
        self.written_anew += [anew] if anew else []

    def _empty(self, but):
        self.left, self.cached, self.mapped = set(but), set(but), set(but)

    def _read_back(self, _pid, vectors):
        numbers = itertools.chain(*vectors)
        for start, length in zip(numbers, numbers, strict=True):
            self.cached.update(range(start, start + length, PAGE))

    def park(self, rehearsed, blocks):
        if rehearsed:
            self.mapped = sorted(rehearsed)
            self.pages.remember_rehearsal(1)
        self.pages.keep(
            1,
            blocks * 256,
            self._empty,
            lambda share: len(self.cached - self.shared) < blocks * 256 * share,
            lambda: None,
        )

    def wake(self, port, used, servers=()):
        self.mapped |= used
        self.pages.remember_wake(1, port, self.mapped, servers)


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


def test_only_two_wakes_of_the_same_servers_make_a_rehearsal_needless(qemu):
    verdicts = []
    for servers in (["nginx"], ["nginx", (7, 8)], ["nginx", (7, 8)]):
        qemu.park(block(0), 3)
        qemu.wake(80, block(1), servers)
        verdicts.append([qemu.pages.is_taught(1, each) for each in (["nginx"], ["nginx", (7, 8)], [(9, 10)])])
    assert verdicts == [[False, False, False], [True, False, False], [True, True, False]]
    assert not qemu.pages.is_taught(2, ["nginx"])


def test_each_ports_pages_stay_in_ram_through_a_park_although_the_ports_take_turns(qemu):
    for _ in range(3):
        for port, used in ((22, block(1)), (80, block(2))):
            qemu.park(None, 3)
            qemu.wake(port, block(0) | used)
    qemu.park(None, 3)
    assert qemu.cached == block(0) | block(1) | block(2)
    assert 0.9 < len(qemu.left) / len(qemu.cached) < 1


def test_when_a_wake_uses_other_pages_than_ever_the_next_park_rehearses_again(qemu):
    for used in [block(1)] * 3:
        qemu.park(None, 3)
        qemu.wake(80, used)
    qemu.park(None, 3)
    assert qemu.pages.is_taught(1, ())
    qemu.wake(80, block(2))
    assert not qemu.pages.is_taught(1, ())


def test_pages_that_came_only_after_the_answer_do_not_fill_the_target(qemu):
    for _ in range(3):
        qemu.park(None, 6)
        qemu.wake(80, block(0))
        qemu.mapped |= set().union(*map(block, range(1, 9)))
        qemu.pages.remember_aftermath(1)
    qemu.park(None, 6)
    assert block(0) < qemu.cached
    assert len(qemu.cached) == 4 * 256


def test_files_that_all_vms_share_take_no_room_from_a_wakes_own_pages(qemu):
    qemu.shared = block(0) | block(1)
    for _ in range(3):
        qemu.park(None, 1)
        qemu.wake(80, qemu.shared | block(2))
    qemu.park(None, 1)
    assert qemu.cached >= block(2)
    assert len(qemu.left) > 0.9 * 256


def test_what_a_wake_must_fetch_is_written_out_in_one_piece_once(qemu):
    qemu.park(None, 1)
    qemu.wake(80, block(0))
    qemu.park(None, 1)
    qemu.wake(80, block(0) | block(1))
    for _ in range(2):
        qemu.park(None, 1)
    assert qemu.written_anew == [block(1)]


def test_a_daemon_that_has_taken_a_park_over_keeps_what_it_finds_mapped(qemu):
    qemu.mapped = block(3)
    qemu.park(None, 2)
    assert qemu.cached == block(3)


def test_when_two_kinds_of_wake_do_not_fit_the_smaller_is_kept_whole(qemu):
    for _ in range(3):
        for port, used in ((80, block(1)), (22, block(2) | block(3))):
            qemu.park(None, 3)
            qemu.wake(port, block(0) | used)
    qemu.park(None, 3)
    assert qemu.cached > block(0) | block(1)


def test_a_trim_that_is_repeated_for_a_caller_still_keeps_what_the_rehearsal_served_with(qemu):
    def empty_and_stop(but):
        qemu._empty(but)
        raise InterruptedError

    qemu.mapped = block(0)
    qemu.pages.remember_rehearsal(1)
    qemu.mapped = block(0) | block(1)
    with pytest.raises(InterruptedError):
        qemu.pages.keep(1, 3 * 256, empty_and_stop, bool, lambda: None)
    qemu.park(None, 3)
    assert qemu.cached == block(0) | block(1)


def test_what_a_trim_that_was_cut_short_left_mapped_is_not_taken_for_used(qemu):
    def stop(_but):
        raise InterruptedError

    for _ in range(2):
        qemu.park(None, 9)
        qemu.wake(80, block(0))
    qemu.mapped |= block(1) | block(2)
    with pytest.raises(InterruptedError):
        qemu.pages.keep(1, 9 * 256, stop, bool, lambda: None)
    qemu.wake(80, block(0))
    qemu.pages.remember_aftermath(1)
    qemu.park(None, 9)
    assert qemu.cached == block(0)
    qemu.wake(80, block(0) | block(3))
    qemu.park(None, 9)
    assert qemu.cached == block(0) | block(3)
