"""What a suite of the benchmark returns."""

import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Sample:
    seconds: float
    resident_bytes: int = 0
    phases: dict[str, float] = field(default_factory=dict)
    park_seconds: float = 0.0
    sink_bytes: int = 0
    major_faults: int = 0  # of QEMU, until the reply


@dataclass(frozen=True)
class Target:
    name: str
    measured: float
    most: float


@dataclass(frozen=True)
class Report:
    samples: dict[str, list[Sample]]
    targets: list[Target]
    facts: dict[str, object] = field(default_factory=dict)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def median_ms(samples: Iterable[Sample]) -> float:
    return statistics.median(sample.seconds for sample in samples) * 1000


def summarise(samples: Sequence[Sample]) -> dict[str, float]:
    seconds = sorted(sample.seconds for sample in samples)
    phases = sorted({name for sample in samples for name in sample.phases})
    return {
        "count": len(samples),
        "median_ms": median_ms(samples),
        "p95_ms": seconds[-(-len(seconds) * 95 // 100) - 1] * 1000,
        "resident_mb": statistics.median(sample.resident_bytes for sample in samples) / 1e6,
        "sink_mb": statistics.median(sample.sink_bytes for sample in samples) / 1e6,
        "park_s": statistics.median(sample.park_seconds for sample in samples),
        "major_faults": statistics.median(sample.major_faults for sample in samples),
        **{f"{name}_ms": statistics.median(each.phases.get(name, 0) for each in samples) * 1000 for name in phases},
    }
