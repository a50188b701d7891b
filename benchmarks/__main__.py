"""Measure wakes and memory against the targets. Each suite brings up a lab of its own."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    bare,
    bridges,
    crowd,
    density,
    disk,
    history,
    large,
    release,
    servers,
    silence,
    sinks,
    squeeze,
    wake,
)
from benchmarks.density_report import DensityReport
from benchmarks.plot import plot, plot_density
from benchmarks.report import Report, summarise
from seamless.lab import guests
from seamless.lab.take_down import take_down
from seamless.linux import procfs
from seamless.protocol.errors import SeamlessError

SUITES: dict[str, Callable[[int], Report]] = {
    "wake": wake.measure,
    "servers": servers.measure,
    "large": large.measure,
    "crowd": crowd.measure,
    "density": density.measure,
    "sinks": sinks.measure,
    "release": release.measure,
    "bridges": bridges.measure,
    "silence": silence.measure,
    "squeeze": squeeze.measure,
    "bare": bare.measure,
    "disk": disk.measure,
    "history": history.measure,
}


def publish(suite: str, report: Report, folder: Path) -> None:
    machine = f"{procfs.fields('/proc/cpuinfo')['model name']}, {guests.accelerator()}"
    summary = {name: summarise(samples) for name, samples in report.samples.items()}
    folder.mkdir(parents=True, exist_ok=True)
    whole = {"machine": machine, "summary": summary, **vars(report)}
    (folder / f"{suite}.json").write_text(json.dumps(whole, indent=1, default=vars))
    if suite == "wake":
        plot({name: report.samples[name] for name in wake.PLOTTED}, machine, folder / "wake.svg")
    if isinstance(report, DensityReport):
        plot_density(report, machine, folder / "density.svg")
    print(f"{suite}: {machine}")
    for name, figures in summary.items():
        print(f"  {name:32}", *(f"{key}={value:.1f}" for key, value in figures.items() if value))
    for name, fact in report.facts.items():
        print(f"  {name}: {fact}")
    for each in report.targets:
        verdict = "met" if each.measured <= each.most else "MISSED"
        print(f"  {verdict:7}{each.name}: {each.measured:.2f} against {each.most:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} or all; wake by default")
    parser.add_argument("--rounds", type=int, default=30, choices=range(1, 1001), metavar="N")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"), metavar="DIRECTORY")
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, "all"}:
        parser.error(f"there is no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    for suite in SUITES if "all" in options.suites else options.suites or ["wake"]:
        try:
            publish(suite, SUITES[suite](options.rounds), options.output)
        except SeamlessError as error:
            sys.exit(f"The suite {suite} failed: {error}")
        finally:
            take_down()


if __name__ == "__main__":
    main()
