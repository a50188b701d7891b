"""The pages of QEMU that a wake needs: those that recent wakes used, and until they can tell, those of a rehearsal.

Those that are all but sure to be used stay mapped through the park, which spares the wake a fault for each. The rest
are only read back into the swap cache, so being mapped after the next wake shows that it used them. A share of the sure
ones is left unmapped each time too, so the set follows the VM's habits instead of growing.
"""

import contextlib
import math
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from seamless.linux.libc import PAGE_BYTES
from seamless.swap_suspend.pages import map_pages, mapped_pages, page_out_together, read_back, shared_pages, vectors

_REMEMBERED_WAKES, _TEACHING_WAKES = 6, 2
_FADING, _REHEARSED_WORTH, _LATE_WORTH, _GUESS_WORTH = 0.85, 0.3, 0.1, 0.2
_MOST_GUESSED_PAGES = 4096
_GUESSES_SHARE = 0.65  # Beyond this much of the target, only pages that wakes have used are kept.
_TESTED_ONE_IN = 13
_MOVED_SHARE, _MOST_UNUSED_SHARE, _OUTDATING_SHARE = 0.04, 0.3, 0.5
_PAGES_AT_ONCE = 256


@dataclass
class _Wake:
    port: int  # that its client wanted
    servers: frozenset[object]  # that the guest had
    early: Sequence[int]  # the pages that it had used when the client had its answer
    late: Sequence[int] = ()  # those that it used soon after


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
        self._possible: Sequence[int] = ()  # what was mapped after the rehearsal, until `keep` has got to its end
        self._premapped: Collection[int] = ()  # at the last park, so that its wake cannot tell whether it used them
        self._tested: Collection[int] = ()
        self._has_leftovers = False  # A trim was cut short, so being mapped shows nothing.
        self._lined_up = array("Q")
        self._spare: dict[int, list[array[int]]] = {}

    @property
    def is_rehearsed(self) -> bool:
        return bool(self._rehearsal)

    def has_served(self, pid: int, port: int) -> bool:
        return any(wake.port == port for wake in self._wakes_of(pid))

    def is_taught(self, pid: int, servers: Collection[object]) -> bool:
        """Whether real wakes of these very servers have shown more than a rehearsal could."""
        return sum(wake.servers.issuperset(servers) for wake in self._wakes_of(pid)) >= _TEACHING_WAKES

    def _wakes_of(self, pid: int) -> Sequence[_Wake]:
        return self._wakes if pid == self._pid else ()

    def remember_rehearsal(self, pid: int) -> None:
        """These are the pages that a wake touches whatever it is for."""
        self._rehearsal = array("Q", mapped_pages(pid))

    def drop_certainty(self) -> None:
        """The last rehearsal's pages must from now on earn their place."""
        self._certain = self._possible = ()

    def remember_wake(self, pid: int, port: int, mapped: Iterable[int], servers: Iterable[object] = ()) -> None:
        """A page that was mapped beforehand counts as used if it was last time, unless the tested ones were not."""
        if self._has_leftovers:
            return
        if pid != self._pid:
            self._pid = pid
            self._wakes.clear()
        used = set(mapped).difference(self._premapped)
        last = set(next((wake.early for wake in self._wakes if wake.port == port), ()))
        tested = last.intersection(self._tested)
        if len(tested - used) > len(tested) * _OUTDATING_SHARE:  # The next park rehearses again.
            self._wakes.clear()
        elif len(tested - used) <= len(tested) * _MOST_UNUSED_SHARE:
            used |= last.union(self._certain).intersection(self._premapped)
        self._wakes.appendleft(_Wake(port, frozenset(servers), array("Q", used)))

    def remember_aftermath(self, pid: int) -> None:
        """A slow server may have answered only by now."""
        if self._wakes_of(pid) and not self._has_leftovers:
            self._wakes[0].late = array("Q", set(mapped_pages(pid)).difference(self._premapped, self._wakes[0].early))

    def _ranked(self, pid: int, certain: set[int], free: set[int]) -> list[int]:
        """First what every wake touches, then what recent wakes did, and last what only a rehearsal points to.

        A page counts for more in a wake that needs fewer, so that one kind of wake is kept whole rather than none.
        """
        worth = dict.fromkeys(self._possible, _GUESS_WORTH) | dict.fromkeys(self._rehearsal, _REHEARSED_WORTH)
        sizes = [max(1, len(wake.early) - len(free.intersection(wake.early))) for wake in self._wakes_of(pid)]
        for age, (wake, size) in enumerate(zip(self._wakes_of(pid), sizes, strict=True)):
            recency = _FADING**age
            for pages, weight in ((wake.early, recency * max(sizes) / size), (wake.late, recency * _LATE_WORTH)):
                for page in pages:
                    worth[page] = worth.get(page, 0) + weight
        worth.update(dict.fromkeys(certain, math.inf))
        return sorted(worth, key=worth.__getitem__, reverse=True)

    def keep(
        self,
        pid: int,
        most_pages: int,
        empty: Callable[[Collection[int]], None],
        has_room: Callable[[float], bool],
        proceed: Callable[[], None],
    ) -> None:
        """`empty` takes all but the given pages out of RAM, which are at most `most_pages`.

        Only the cgroup can tell what a page costs, so `has_room` says whether it is below a share of the target.
        """
        self._has_leftovers = True
        # A daemon that has taken the park over knows only what its predecessor left mapped.
        is_untaught = not (self._rehearsal or self._wakes_of(pid)) and not self._possible
        if is_untaught or self._rehearsal is not self._rehearsed:
            self._possible = array("Q", mapped_pages(pid))
        certain = self._certain_among(self._rehearsal)
        free, (sure, tested) = shared_pages(pid), self._habitual(pid)
        ranked = self._ranked(pid, certain, free)
        sure |= certain
        last_wakes = {each.port: each for each in reversed(self._wakes_of(pid))}
        used = set(ranked) if self._possible else sure.union(*(wake.early for wake in last_wakes.values()))
        costly = [page for page in ranked if page in used and page not in free]
        self.expect(costly[:most_pages])
        self._line_up(pid, set(costly[most_pages:]), last_wakes.values(), proceed)
        kept = sure.intersection(costly[:most_pages]) | sure & free
        self._premapped, self._tested = array("Q", kept), ()  # if a wake cuts this short
        empty(kept - free)
        self._has_leftovers = False
        kept.intersection_update(mapped_pages(pid))  # The kernel may have taken some.
        for share, pages in ((1, used - kept), (_GUESSES_SHARE, set(ranked) - used)):
            waiting = [page for page in ranked if page in pages]
            for first in range(0, len(waiting), _PAGES_AT_ONCE):
                if not has_room(share):
                    break
                proceed()
                read_back(pid, vectors(chosen := waiting[first : first + _PAGES_AT_ONCE]))
                kept.update(chosen)
        map_pages(pid, mapped := sorted(sure & kept))
        self._premapped, self._tested = array("Q", mapped), array("Q", tested - certain - free)
        left_out, self._possible = [page for page in ranked if page not in kept], ()
        self.expect(left_out[:_MOST_GUESSED_PAGES])
        for port, wake in last_wakes.items():
            self._spare[port] = vectors({*wake.early, *(self._rehearsal if certain else ())}.intersection(left_out))

    def _line_up(self, pid: int, left_out: set[int], wakes: Iterable[_Wake], proceed: Callable[[], None]) -> None:
        """What a wake will have to fetch goes into swap in one piece."""
        before, self._lined_up = set(self._lined_up), array("Q")
        for wake in wakes:
            left_out -= (pages := left_out.intersection(wake.early))
            page_out_together(pid, pages, pages - before, proceed)
            self._lined_up.extend(pages)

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

    def _habitual(self, pid: int) -> tuple[set[int], set[int]]:
        """The pages of both of the last two wakes for any one port, and apart from them the share that is tested."""
        self._parks += 1
        both: set[int] = set()
        for port in {wake.port for wake in self._wakes_of(pid)}:
            last, *earlier = (wake.early for wake in self._wakes if wake.port == port)
            both |= set(last).intersection(earlier[0] if earlier else ())
        tested = {page for page in both if not (page // PAGE_BYTES + self._parks) % _TESTED_ONE_IN}
        return both - tested, tested

    def expect(self, pages: Iterable[int]) -> None:
        """What `fetch_spare` reads, whatever the port."""
        self._spare = {0: vectors(pages)}

    def fetch_spare(self, pid: int, port: int) -> None:
        """Start reading what did not fit of the rehearsal and the last wake for this port, ahead of the guest."""
        spare, self._spare = self._spare, {}
        with contextlib.suppress(OSError):
            read_back(pid, spare.get(port, spare.get(0, [])))
