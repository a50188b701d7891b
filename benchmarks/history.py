"""`status` and `report` through the API of a real daemon, whose VMs are fakes, with a full history for each."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from benchmarks.report import Report, Sample, Target, median_ms
from seamless.orchestrator.store.ledger import DAY, KEPT_SECONDS, WAKE_TIMES, Ledger, Rates
from seamless.orchestrator.vms.bookkeeper import KEPT_AWAKE_BY, WOKEN_BY
from tests.unit.fake_fleet import fleet_world

_FEW, _MANY = 50, 500


def _fill(path: Path, uuids: list[str]) -> None:
    """Every day has all the causes that are kept, at their greatest length, and 25 kinds of wake time."""
    ledger, now, (first, *others) = Ledger(path), time.time(), uuids
    for days in reversed(range(KEPT_SECONDS // DAY)):
        end = now - days * DAY
        ledger.add_time(first, end - DAY, end, Rates(parked=True, saved_bytes=500_000_001))
        for number in range(10):
            ledger.tally(first, end, WOKEN_BY, f"{number:x<100}", 1)
            ledger.tally(first, end, KEPT_AWAKE_BY, f"{number:x<100}", 1.5)
        for step in range(15, 40):
            ledger.tally(first, end, WAKE_TIMES, str(step), 1)
        ledger.flush()
    ledger.trim(now)
    with closing(sqlite3.connect(path)) as database, database:
        rows = {table: database.execute(f"SELECT * FROM {table}").fetchall() for table in ("slots", "tallies")}
        for uuid in others:
            vm = database.execute(
                "INSERT INTO vms (uuid, first_at) VALUES (?, ?)", (uuid, now - KEPT_SECONDS)
            ).lastrowid
            for table, alike in rows.items():
                insert = f"INSERT INTO {table} VALUES (?{', ?' * (len(alike[0]) - 1)})"
                database.executemany(insert, ((vm, *row[1:]) for row in alike))


def _timed(call: Callable[[], object]) -> Sample:
    started = time.monotonic()
    call()
    return Sample(time.monotonic() - started)


def measure(rounds: int) -> Report:
    samples: dict[str, list[Sample]] = defaultdict(list)
    facts: dict[str, object] = {}
    with pytest.MonkeyPatch.context() as patch, fleet_world(patch) as world:
        hosts = {count: world.host(f"host{count}", fleet=None) for count in (_FEW, _MANY)}
        for count, host in hosts.items():
            names = [f"vm{number}" for number in range(count)]
            _fill(path := host.daemon.config.daemon.state_dir / "history.db", names)
            for name in names:
                host.define(name, memory_bytes=1 << 20)
            host.client.report()
            facts[f"MB of the history of {count} VMs"] = (
                sum(each.stat().st_size for each in path.parent.glob("history*")) // 10**6
            )
        for _ in range(rounds):
            for count, host in hosts.items():
                samples[f"status, {count}"].append(_timed(host.client.statuses))
                samples[f"report, {count}"].append(_timed(partial(host.client.report, seconds=30 * DAY)))
    ratios = {
        name: median_ms(samples[f"{name}, {_MANY}"]) / median_ms(samples[f"{name}, {_FEW}"])
        for name in ("status", "report")
    }
    return Report(
        samples, [Target(f"{name} of {_MANY} VMs against {_FEW}", ratio, 10) for name, ratio in ratios.items()], facts
    )
