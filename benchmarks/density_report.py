"""What the steps of the suite `density` show: how many VMs each contender holds, here and on a large host."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.report import Report, Sample, Target, summarise
from benchmarks.visits import DEADLINE_SECONDS, PERIOD_SECONDS

NOTHING, OVERCOMMIT, SQUEEZE, PARKING = "nothing", "overcommit into swap", "squeeze", "parking"
MOST_P95_MS = 2000
_TIMES_AS_MANY = 10
_LARGE_HOST_BYTES = 512 << 30
_ASSUMPTIONS = (
    f"The guests are like these, and each is visited once in {PERIOD_SECONDS} s. The VMs, the services' memory and the "
    "CPU all grow in proportion to the budget, which is the whole host. The cores are like these, with the same "
    "accelerator. Swap has room for every guest and keeps up, and `max_concurrent_parks` grows with the cores. "
    "A contender that passed its last step may hold more."
)


@dataclass(frozen=True)
class Step:
    contender: str
    vms: int
    replies: list[float | None]  # seconds, or None for a visit that failed
    asleep: float = 0.0  # the mean number of VMs that were parked or squeezed
    peak_bytes: int = 0  # of the budget, with the services' part
    services_bytes: int = 0
    cores: float = 0.0  # that the whole lab used

    @property
    def samples(self) -> list[Sample]:
        """A failed visit counts as a reply at the deadline."""
        return [Sample(DEADLINE_SECONDS if seconds is None else seconds) for seconds in self.replies]

    @property
    def p95_ms(self) -> float:
        return summarise(self.samples)["p95_ms"]

    @property
    def failures(self) -> int:
        return self.replies.count(None)

    @property
    def passed(self) -> bool:
        return not self.failures and self.p95_ms <= MOST_P95_MS

    def __str__(self) -> str:
        return (
            f"{'passed' if self.passed else 'FAILED'}, 95th percentile {self.p95_ms:.0f} ms, "
            f"{self.failures} of {len(self.replies)} visits failed, {self.asleep:.1f} asleep, "
            f"at most {self.peak_bytes >> 20} MiB with {self.services_bytes >> 20} for services, {self.cores:.2f} cores"
        )

    @property
    def name(self) -> str:
        return f"{self.contender}, {self.vms} VMs"


@dataclass(frozen=True)
class DensityReport(Report):
    steps: Sequence[Step] = field(default_factory=list)
    budget_bytes: int = 0


def _projected(step: Step, budget_bytes: int, guest_bytes: int) -> dict[str, int]:
    scale = _LARGE_HOST_BYTES / budget_bytes
    vms = int(step.vms * scale)
    swap_bytes = 0 if step.contender == NOTHING else vms * guest_bytes
    return {"VMs": vms, "cores": round(step.cores * scale), "swap, GiB": swap_bytes >> 30}


def judge(steps: Sequence[Step], budget_bytes: int, guest_bytes: int) -> DensityReport:
    """Each contender's steps go up, and end at the first that does not pass."""
    best = {step.contender: step for step in steps if step.passed}
    held = {step.contender: best[step.contender].vms if step.contender in best else 0 for step in steps}
    fitting = budget_bytes // guest_bytes  # A bad step of `nothing` must not lower the target.
    wanted = _TIMES_AS_MANY * fitting
    failures = sum(step.failures for step in steps if step.contender == PARKING and step.vms <= wanted)
    targets = [
        Target(f"VMs that parking is short of {_TIMES_AS_MANY} times as many", max(0, wanted - held[PARKING]), 0),
        Target(f"failed visits with parking, up to {wanted} VMs", failures, 0),
    ]
    facts: dict[str, object] = {
        "the budget and an awake guest, MiB": [budget_bytes >> 20, guest_bytes >> 20],
        **{step.name: str(step) for step in steps},
        "the most VMs that passed": held,
        "parking against nothing, ratio": round(held[PARKING] / fitting, 1),
        "a PROJECTION to 512 GiB, not measured": {
            contender: _projected(step, budget_bytes, guest_bytes) for contender, step in best.items()
        },
        "the projection assumes": _ASSUMPTIONS,
    }
    samples = {step.name: step.samples for step in steps}
    return DensityReport(samples, targets, facts, steps=steps, budget_bytes=budget_bytes)
