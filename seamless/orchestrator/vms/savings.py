"""`seamless report`, from the ledger."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from seamless.linux import procfs
from seamless.orchestrator.idle.visits import Monitor
from seamless.orchestrator.store.ledger import DAY, HOUR, SLOT, WAKE_TIMES, Ledger, Peak
from seamless.orchestrator.vms.advice import advise
from seamless.orchestrator.vms.bookkeeper import KEPT_AWAKE_BY, TIME_STEP, WOKEN_BY, Bookkeeper
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import Entry
from seamless.protocol.api import Period, Report, Tally, VmReport

_WIDTHS, _MOST_PERIODS = (SLOT, HOUR, 3 * HOUR, 12 * HOUR, DAY), 72
_MOST_PERIODS_OF_ALL, _MOST_TALLIES = 10_000, 5
_GONE = "(VMs that have gone)"
_SUMMED = (
    *("parked_seconds", "squeezed_seconds", "awake_seconds", "saved_byte_seconds"),
    *("would_park_seconds", "would_save_byte_seconds", "wakes"),
)


def _width(seconds: float, vms: int) -> int:
    """Many VMs get fewer periods each."""
    most = min(_MOST_PERIODS, _MOST_PERIODS_OF_ALL / max(1, vms))
    return next((each for each in _WIDTHS if seconds <= each * most), DAY)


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
        present = {each.vm.uuid for each in entries}
        gone = self.ledger.uuids() - present if of_host else set()
        since = max(asked, min(filter(None, map(self.ledger.first_at, present | gone)), default=until))
        width = max(step if until - since > DAY else SLOT, _width(until - since, len(entries)))

        def periods(uuid: str) -> tuple[Period, ...]:
            rows = self.ledger.sums(uuid, asked, width)
            spans = ((max(row[0], since), min(row[0] + width, until)) for row in rows)
            return tuple(
                Period(start, end - start, *row[1:-1], round(row[-1]))  # type: ignore[arg-type,call-arg]
                for (start, end), row in zip(spans, rows, strict=True)
            )

        vms = [self._of(each, periods(each.vm.uuid), since) for each in entries]
        if past := _summed([period for uuid in gone for period in periods(uuid)], since, until):
            vms.append(VmReport(_GONE, self.host_name, "gone", **_totals(past), periods=past))  # type: ignore[arg-type]
        report, peak = combined(since, until, vms), self.ledger.peak(since)
        if not of_host:
            return report
        more_vms = self._more_vms(entries, peak) if until - since >= DAY - HOUR else 0
        return replace(report, most_awake=peak.awake, most_awake_bytes=peak.needed_bytes, more_vms=more_vms)

    def _more_vms(self, entries: Sequence[Entry], peak: Peak) -> int:
        """Each needs its share of the peak in RAM, and its share of the swap that the VMs have now."""
        if not (peak.awake and peak.needed_bytes):
            return 0
        cycles = [each.lifecycle.away for each in entries]
        now_bytes = sum(sum(c.resident_bytes()) if c else e.awake_bytes() for e, c in zip(entries, cycles, strict=True))
        count = max(0, self.room_bytes() + now_bytes - peak.needed_bytes) * peak.vms // peak.needed_bytes
        swap_bytes = sum(each.saved_bytes() for each in cycles if each and not each.strategy.ends_qemu)
        return min(count, procfs.meminfo_bytes("SwapFree") * peak.vms // swap_bytes) if swap_bytes else count

    def _of(self, entry: Entry, periods: tuple[Period, ...], since: float) -> VmReport:
        vm, cycle, settings = entry.vm, entry.lifecycle.away, self.policies.settings(entry.vm)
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


def _summed(periods: Iterable[Period], since: float, until: float, width: int = 0) -> tuple[Period, ...]:
    """With a width they are cut anew, as hosts with longer histories have longer ones."""
    alike: dict[tuple[float, float], list[Period]] = defaultdict(list)
    for period in periods:
        start = period.start // width * width if width else period.start
        end = min(start + width, until) if width else start + period.seconds
        alike[max(start, since), end].append(period)
    return tuple(Period(start, end - start, **_totals(alike[start, end])) for start, end in sorted(alike))  # type: ignore[arg-type]


def combined(since: float, until: float, vms: Iterable[VmReport], width: int = 0) -> Report:
    ranked = tuple(sorted(vms, key=lambda vm: (-vm.saved_byte_seconds - vm.would_save_byte_seconds, vm.name)))
    periods = _summed((each for vm in ranked for each in vm.periods), since, until, width)
    totals, seconds = _totals(periods), max(until - since, 1e-3)
    averages = (round(totals[name] / seconds) for name in ("saved_byte_seconds", "would_save_byte_seconds"))
    return Report(since, until, ranked, periods, *averages)  # type: ignore[arg-type]


def of_fleet(reports: Sequence[Report], problems: Sequence[str]) -> Report:
    """Each host's peak is added up, since a VM wakes on its own host."""
    since, until = min(each.since for each in reports), max(each.until for each in reports)
    most_vms = max(len(each.vms) for each in reports)
    return replace(
        combined(since, until, (vm for each in reports for vm in each.vms), _width(until - since, most_vms)),
        most_awake=sum(each.most_awake for each in reports),
        most_awake_bytes=sum(each.most_awake_bytes for each in reports),
        more_vms=sum(each.more_vms for each in reports),
        problems=tuple(problems),
    )
