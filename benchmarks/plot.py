"""The pictures of the suites `wake` and `density`."""

import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.density_report import MOST_P95_MS, NOTHING, OVERCOMMIT, PARKING, SQUEEZE, DensityReport
from benchmarks.report import Sample

_STYLES = {
    NOTHING: ("black", "s"),
    OVERCOMMIT: ("tab:gray", "^"),
    SQUEEZE: ("tab:green", "D"),
    PARKING: ("tab:blue", "o"),
}


def plot(results: dict[str, list[Sample]], machine: str, target: Path) -> None:
    """Each wake's time beside the memory that was kept meanwhile."""
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    times, memory = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    for row, (name, samples) in enumerate(results.items()):
        colour = "tab:blue" if name.startswith("SEaMLESS") else "tab:gray"
        milliseconds = [sample.seconds * 1000 for sample in samples]
        median = statistics.median(milliseconds)
        times.scatter(milliseconds, [row] * len(samples), s=14, alpha=0.45, color=colour, linewidths=0)
        times.annotate(f"{median:.0f} ms", (median, row), (0, 6), textcoords="offset points", ha="center")
        megabytes = statistics.median(sample.resident_bytes for sample in samples) / 1e6
        memory.bar_label(memory.barh(row, megabytes, 0.5, color=colour), fmt="%.0f", padding=3)
    times.set(xscale="log", xlabel="First packet to first byte of the reply (ms)", ylim=(len(results) - 0.5, -0.7))
    times.set_yticks(range(len(results)), list(results))
    memory.set(xlabel="Host memory kept (MB)")
    memory.margins(x=0.2)
    figure.suptitle(f"1 GiB guest; {machine}", fontsize="medium")
    _save(figure, target)


def plot_density(report: DensityReport, machine: str, target: Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for contender, (colour, marker) in _STYLES.items():
        steps = [step for step in report.steps if step.contender == contender]
        label = f"{contender}: {sum(step.failures for step in steps)} of {sum(len(s.replies) for s in steps)} failed"
        axes.plot([s.vms for s in steps], [s.p95_ms for s in steps], color=colour, marker=marker, label=label)
        for step in (step for step in steps if step.failures):
            place = (step.vms, step.p95_ms)
            axes.annotate(f"{step.failures} failed", place, (0, 7), textcoords="offset points", ha="center", c=colour)
    axes.axhline(MOST_P95_MS, color="tab:red", linestyle=":", label=f"the limit, {MOST_P95_MS} ms")
    axes.set(yscale="log", xlabel="VMs", ylabel="95th percentile of a visit's first reply (ms)")
    axes.set_xticks(sorted({0, *(step.vms for step in report.steps)}))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(y=0.12)
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(f"1 GiB guests in {report.budget_bytes / (1 << 30):.1f} GiB; {machine}", fontsize="medium")
    _save(figure, target)


def _save(figure: Figure, target: Path) -> None:
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(target, metadata={"Date": None})
