"""The parts of the suites `density` and `crowd` that need no lab."""

import json
import threading

import pytest

from benchmarks import budget, crowd, visits
from benchmarks.__main__ import publish
from benchmarks.clones import renamed
from benchmarks.density_report import NOTHING, OVERCOMMIT, PARKING, SQUEEZE, Step, judge
from benchmarks.release import RELEASE, TODAY
from benchmarks.report import Sample
from benchmarks.visits import Visit
from seamless.hypervisor.saved_image import Header
from seamless.lab import guests, layout
from seamless.protocol.errors import SeamlessError

GIB = 1 << 30
VM = layout.VMS[0]


def step(contender, vms, seconds=0.1, failures=0, cores=0.5):
    return Step(contender, vms, [seconds] * (vms - failures) + [None] * failures, cores=cores)


def test_each_vm_is_visited_once_in_every_period_and_in_order():
    plan = visits.schedule(layout.VMS[:5], 3, 100, step=1)
    assert [visit.at_seconds for visit in plan] == sorted({visit.at_seconds for visit in plan})
    for station in layout.VMS[:5]:
        assert [visit.at_seconds // visits.PERIOD_SECONDS for visit in plan if visit.station == station] == [0, 1, 2]
    assert {visit.piece for visit in plan} <= set(range(100))


def test_a_vms_visits_depend_on_the_step_and_not_on_the_other_vms():
    alone = visits.schedule([VM], 3, 6000, step=1)
    assert [visit for visit in visits.schedule(layout.VMS[::-1], 3, 6000, step=1) if visit.station == VM] == alone
    assert {visit.piece for visit in visits.schedule([VM], 3, 6000, step=2)}.isdisjoint(each.piece for each in alone)


def test_a_slow_reply_does_not_hold_up_the_next_visit():
    second_came = threading.Event()

    def request(visit):
        if visit.piece:
            second_came.set()
        return 1.0 + visit.piece if second_came.wait(30) else 0.0

    assert visits.pay([Visit(0, VM, 0), Visit(0.01, VM, 1)], request) == [1.0, 2.0]


@pytest.mark.parametrize("outcome", [TimeoutError(), SeamlessError("404"), visits.DEADLINE_SECONDS + 0.1])
def test_a_missing_wrong_or_late_reply_is_a_failure(outcome):
    def request(_visit):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    assert visits.pay([Visit(0, VM, 0)], request) == [None]


def test_one_failure_or_a_slow_percentile_ends_a_contender():
    assert step(PARKING, 40, seconds=2).passed
    assert not step(PARKING, 40, seconds=2.1).passed
    one = step(PARKING, 40, failures=1)
    assert (one.passed, one.p95_ms) == (False, 100)
    assert step(PARKING, 40, failures=3).p95_ms == visits.DEADLINE_SECONDS * 1000


@pytest.mark.parametrize(
    ("parking", "short_and_failed"),
    [
        ([step(PARKING, 15), step(PARKING, 30), step(PARKING, 36, failures=2)], [0, 0]),
        ([step(PARKING, 15), step(PARKING, 30, failures=1)], [15, 1]),
        ([step(PARKING, 15, seconds=3)], [30, 0]),
    ],
)
@pytest.mark.parametrize("nothing", [step(NOTHING, 3), step(NOTHING, 3, failures=1)])
def test_parking_must_hold_ten_times_what_fits(nothing, parking, short_and_failed):
    report = judge([nothing, *parking], int(3.15 * GIB), GIB)
    assert [target.measured for target in report.targets] == short_and_failed


def test_the_projection_scales_the_last_step_that_passed():
    steps = [step(NOTHING, 4, cores=0.125), step(PARKING, 20), step(PARKING, 40, cores=1), step(PARKING, 48, 9)]
    report = judge([*steps, step(SQUEEZE, 20, failures=1)], 4 * GIB, GIB)
    assert report.facts["a PROJECTION to 512 GiB, not measured"] == {
        NOTHING: {"VMs": 512, "cores": 16, "swap, GiB": 0},
        PARKING: {"VMs": 5120, "cores": 128, "swap, GiB": 5120},
    }
    assert report.facts["the most VMs that passed"] == {NOTHING: 4, PARKING: 40, SQUEEZE: 0}


def test_the_steps_are_written_and_plotted(tmp_path):
    steps = [step(NOTHING, 3), step(PARKING, 30), step(SQUEEZE, 15), step(OVERCOMMIT, 15, failures=2)]
    publish("density", judge(steps, 3 * GIB, GIB), tmp_path)
    written = json.loads((tmp_path / "density.json").read_text())
    assert written["summary"]["parking, 30 VMs"]["p95_ms"] == 100
    assert written["steps"][-1]["replies"].count(None) == 2
    assert f"{OVERCOMMIT}: 2 of 15 failed" in (tmp_path / "density.svg").read_text()


@pytest.mark.parametrize(
    ("memory", "swap", "no_swap", "lifted"),
    [
        ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "4096", "-1"),
        ("memory.max", "memory.swap.max", "0", "max"),
    ],
)
def test_the_budget_is_set_and_lifted_on_either_cgroup_version(tmp_path, memory, swap, no_swap, lifted):
    def settings():
        return {path.name: path.read_text() for path in tmp_path.iterdir()}

    for name in (memory, swap):
        (tmp_path / name).write_text(lifted)
    budget.limit(tmp_path, 8192, may_swap=True)
    assert settings() == {memory: "8192", swap: lifted}
    budget.limit(tmp_path, 4096, may_swap=False)
    assert settings() == {memory: "4096", swap: no_swap}
    budget.lift(tmp_path)
    assert settings() == {memory: lifted, swap: lifted}


def test_a_clone_has_its_own_name_uuid_and_mac_address(tmp_path):
    def identity(xml):
        return [line for line in xml.splitlines() if line.strip().startswith(("<name>", "<uuid>", "<mac "))]

    old, new = (guests.domain_xml(station, tmp_path, 256, "ovs") for station in (VM, layout.VMS[30]))
    assert identity(renamed(Header(old, b"", 8192, 1, 0), VM, layout.VMS[30]).xml) == identity(new) != identity(old)


def test_the_crowd_is_judged_by_the_median_of_its_last_replies():
    def repeats(*last_seconds):
        return [[Sample(0.01), Sample(seconds)] for seconds in last_seconds]

    targets = crowd.targets({RELEASE: repeats(0.5, 0.6, 2), TODAY: repeats(0.9, 0.1, 0.24)}, [Sample(0.02)])
    assert [(target.measured, target.most) for target in targets] == [
        (pytest.approx(0.4), 0.5),
        (pytest.approx(12), 12),
    ]
