"""`seamless report`, from the ledger."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from seamless.orchestrator.idle.visits import Monitor
from seamless.orchestrator.store.ledger import DAY, HOUR, SLOT, Ledger
from seamless.orchestrator.vms.advice import advise
from seamless.orchestrator.vms.bookkeeper import KEPT_AWAKE_BY, TIME_STEP, WAKE_TIMES, WOKEN_BY, Bookkeeper
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import Entry
from seamless.protocol.api import Period, Report, Tally, VmReport

_WIDTHS, _MOST_PERIODS = (SLOT, HOUR, 3 * HOUR, 12 * HOUR, DAY), 72
_MOST_TALLIES = 5
_SUMMED = (
    *("parked_seconds", "squeezed_seconds", "awake_seconds", "saved_byte_seconds"),
    *("would_park_seconds", "would_save_byte_seconds", "wakes"),
)


def _width(seconds: float) -> int:
    return next((each for each in _WIDTHS if seconds <= each * _MOST_PERIODS), DAY)


@dataclass(frozen=True)
class Savings:
    ledger: Ledger
    bookkeeper: Bookkeeper
    policies: Policies
    monitors: Callable[[str], Sequence[Monitor]]
    room_bytes: Callable[[], int]
    host_name: str

    def report(self, entries: Sequence[Entry], seconds: float, of_host: bool) -> Report:
        """`of_host` adds what tells of VMs that are not among these."""
        self.bookkeeper.keep_up(flush=True)
        until, step = time.time(), SLOT if seconds < DAY - HOUR else HOUR
        asked = (until - seconds) // step * step
        since = max(asked, min(filter(None, (self.ledger.first_at(each.vm.uuid) for each in entries)), default=until))
        width = max(step if until - since > DAY else SLOT, _width(until - since))
        report = combined(since, until, [self._of(each, asked, since, until, width) for each in entries])
        if not of_host:
            return report
        peak = self.ledger.peak(since)
        now_bytes = sum(
            sum(c.resident_bytes()) if (c := each.lifecycle.away) else each.awake_bytes() for each in entries
        )
        spare_bytes = max(0, self.room_bytes() + now_bytes - peak.needed_bytes)
        more_vms = spare_bytes * peak.vms // peak.needed_bytes if peak.needed_bytes else 0
        return replace(report, most_awake=peak.awake, most_awake_bytes=peak.needed_bytes, more_vms=more_vms)

    def _of(self, entry: Entry, asked: float, since: float, until: float, width: int) -> VmReport:
        vm, cycle, settings = entry.vm, entry.lifecycle.away, self.policies.settings(entry.vm)
        periods = tuple(
            Period(max(at, since), min(at + width, until) - max(at, since), *sums[:-1], wakes=round(sums[-1]))  # type: ignore[misc,arg-type]
            for at, *sums in self.ledger.sums(vm.uuid, asked, width)
        )
        tallies = self.ledger.tallies(vm.uuid, since)
        median_seconds, slowest_seconds = _wake_times(tallies[WAKE_TIMES])
        report = VmReport(
            vm.name,
            self.host_name,
            "squeezed" if cycle and cycle.is_squeezed else entry.state,
            cycle.log.record.hardware.memory_bytes if cycle else entry.memory_bytes(),
            settings.observe_only,
            **_totals(periods),  # type: ignore[arg-type]
            median_wake_seconds=median_seconds,
            slowest_wake_seconds=slowest_seconds,
            woken_by=_first(tallies[WOKEN_BY]),
            kept_awake_by=_first(tallies[KEPT_AWAKE_BY]),
            periods=periods,
        )
        command, reason = advise(report, settings, entry.obstacle(settings), self.monitors(vm.name))
        return replace(report, advice=command, advice_reason=reason)


def _first(amounts: Mapping[str, float]) -> tuple[Tally, ...]:
    return tuple(itertools.starmap(Tally, itertools.islice(amounts.items(), _MOST_TALLIES)))


def _wake_times(counts: Mapping[str, float]) -> tuple[float, float]:
    steps = sorted(counts, key=int)
    reached = list(itertools.accumulate(counts[step] for step in steps))
    median = next((step for step, count in zip(steps, reached, strict=True) if count >= reached[-1] / 2), None)
    return (TIME_STEP ** int(median) / 1000, TIME_STEP ** int(steps[-1]) / 1000) if median else (0, 0)


def _totals(periods: Sequence[Period]) -> dict[str, float]:
    return {name: sum(getattr(each, name) for each in periods) for name in _SUMMED}


def combined(since: float, until: float, vms: Iterable[VmReport], width: int = 0) -> Report:
    """With a width, the periods of the whole are cut anew, as hosts with longer histories have longer ones."""
    ranked = tuple(sorted(vms, key=lambda vm: (-vm.saved_byte_seconds - vm.would_save_byte_seconds, vm.name)))
    alike: dict[tuple[float, float], list[Period]] = defaultdict(list)
    for period in (each for vm in ranked for each in vm.periods):
        start = period.start // width * width if width else period.start
        end = min(start + width, until) if width else start + period.seconds
        alike[max(start, since), end].append(period)
    periods = tuple(Period(start, end - start, **_totals(alike[start, end])) for start, end in sorted(alike))  # type: ignore[arg-type]
    totals, seconds = _totals(periods), max(until - since, 1e-3)
    averages = (round(totals[name] / seconds) for name in ("saved_byte_seconds", "would_save_byte_seconds"))
    return Report(since, until, ranked, periods, *averages)  # type: ignore[arg-type]


def of_fleet(reports: Sequence[Report], problems: Sequence[str]) -> Report:
    """Each host's peak is added up, since a VM wakes on its own host."""
    since, until = min(each.since for each in reports), max(each.until for each in reports)
    return replace(
        combined(since, until, (vm for each in reports for vm in each.vms), _width(until - since)),
        most_awake=sum(each.most_awake for each in reports),
        most_awake_bytes=sum(each.most_awake_bytes for each in reports),
        more_vms=sum(each.more_vms for each in reports),
        problems=tuple(problems),
    )
