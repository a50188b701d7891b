"""Each wake's time beside the memory that was kept meanwhile."""

import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.report import Sample


def plot(results: dict[str, list[Sample]], machine: str, target: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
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
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(target, metadata={"Date": None})
