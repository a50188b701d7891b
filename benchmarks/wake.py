"""Time wakes at the client, with the contenders interleaved, and compare them with the targets."""

import argparse
import contextlib
import dataclasses
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.contenders import Guest, Sample, http
from benchmarks.plot import plot
from seamless.lab import guests, layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import KEEPALIVES, Login
from seamless.lab.take_down import take_down
from seamless.linux import procfs
from seamless.protocol.errors import SeamlessError

Results = dict[str, list[Sample]]
MANAGED_SAVE, PAUSE, HTTP, KEYSTROKE, FIRST = (
    *("virsh managedsave", "pause only", "SEaMLESS: HTTP", "SEaMLESS: keystroke", "SEaMLESS: first wake ever"),
)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def measure(rounds: int) -> tuple[Results, dict[str, int]]:
    """A restore ends QEMU, and with it all that was learned, so managedsave has a VM of its own from the same image."""
    ours, twin = Guest(layout.VMS[0]), Guest(layout.VMS[1])
    results: Results = defaultdict(list)
    with contextlib.ExitStack() as opened:
        login, _ = (
            opened.enter_context(contextlib.closing(Login(each.station.name, *options)))
            for each, options in ((ours, KEEPALIVES), (twin, ()))
        )
        web, twin_web = http(ours.station), http(twin.station)
        web(), twin_web()

        before = (procfs.meminfo_bytes("MemAvailable"), ours.charged_bytes())
        ours.park()
        memory = {
            "MemAvailable rose": procfs.meminfo_bytes("MemAvailable") - before[0],
            "the cgroups fell": before[1] - ours.api.status(ours.station.name).resident_bytes,
        }
        results[FIRST].append(ours.seamless(web))
        for number in range(rounds):
            _say(f"Round {number + 1} of {rounds}")
            results["awake"].append(twin.awake(twin_web))
            results[PAUSE].append(twin.pause_only(twin_web))
            results[HTTP].append(ours.seamless(web))
            results["swap, unrehearsed"].append(twin.swap_unrehearsed(twin_web))
            results[KEYSTROKE].append(ours.seamless(login.keystroke_seconds))
            results[MANAGED_SAVE].append(twin.managed_save(twin_web))
    return results, memory


def summarise(samples: list[Sample]) -> dict[str, float]:
    seconds = sorted(sample.seconds for sample in samples)
    phases = {name for sample in samples for name in sample.phases}
    return {
        "median_ms": statistics.median(seconds) * 1000,
        "p95_ms": seconds[-(-len(seconds) * 95 // 100) - 1] * 1000,
        "resident_mb": statistics.median(sample.resident_bytes for sample in samples) / 1e6,
        "sink_mb": statistics.median(sample.sink_bytes for sample in samples) / 1e6,
        "park_s": statistics.median(sample.park_seconds for sample in samples),
        **{
            f"{name}_ms": statistics.median(each.phases.get(name, 0) for each in samples) * 1000
            for name in sorted(phases)
        },
    }


def targets(summary: dict[str, dict[str, float]]) -> list[tuple[str, float, float]]:
    """Each with what was measured and the most that it may be."""
    saved_ms, web = summary[MANAGED_SAVE]["median_ms"], summary[HTTP]
    return [
        ("HTTP median at most M/8, ms", web["median_ms"], saved_ms / 8),
        ("HTTP median at most M/25, ms", web["median_ms"], saved_ms / 25),
        ("HTTP 95th percentile at most M/10, ms", web["p95_ms"], saved_ms / 10),
        ("HTTP median against pause only, ratio", web["median_ms"] / summary[PAUSE]["median_ms"], 2),
        ("keystroke median at most M/15, ms", summary[KEYSTROKE]["median_ms"], saved_ms / 15),
        ("first wake at most M/8, ms", summary[FIRST]["median_ms"], saved_ms / 8),
        ("resident with nginx and a login, MB", web["resident_mb"], 64),
        ("the sink with its shim, MB", web["sink_mb"], 8),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, choices=range(1, 1001), metavar="N")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"), metavar="DIRECTORY")
    options = parser.parse_args()
    try:
        bring_up(2, 1024, (), "ovs", _say)
        results, memory = measure(options.rounds)
    except SeamlessError as error:
        sys.exit(f"The benchmark failed: {error}")
    finally:
        take_down()

    summary = {name: summarise(samples) for name, samples in results.items()}
    machine = f"{procfs.fields('/proc/cpuinfo')['model name']}, {guests.accelerator()}"
    raw = {name: [dataclasses.asdict(sample) for sample in samples] for name, samples in results.items()}
    report = {"machine": machine, "summary": summary, "targets": targets(summary), "first_park": memory, "samples": raw}
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "wake.json").write_text(json.dumps(report, indent=1))
    plot({name: samples for name, samples in results.items() if name != FIRST}, machine, options.output / "wake.svg")

    print(machine)
    for name, figures in summary.items():
        print(f"{name:28}", *(f"{key}={value:.1f}" for key, value in figures.items() if value))
    print("At the first park,", " and ".join(f"{what} by {size >> 20} MiB" for what, size in memory.items()))
    for what, measured, most in targets(summary):
        print(f"{'met' if measured <= most else 'MISSED':7}{what}: {measured:.1f} against {most:.1f}")


if __name__ == "__main__":
    main()
