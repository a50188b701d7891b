"""`seamless report --html`: one page that needs no script and no other file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from html import escape

from seamless.cli.wording import duration, size
from seamless.protocol.api import Period, Report, Tally, VmReport

_WIDTH, _HEIGHT = 1000, 100  # of every chart, which the style sheet then stretches
_TALLIES_SHOWN = 3
_STATES = {"parked": "Parked", "squeezed": "Squeezed", "would": "Would have been parked", "awake": "Awake"}
_GAP = {"gap": "Stopped, or not on record"}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: #fff; max-width: 62rem; margin: 0 auto;
  padding: 1.5rem 1rem; overflow-wrap: anywhere; print-color-adjust: exact }
h1 { font-size: 1.7rem; margin: 0 } h2 { font-size: 1.2rem; margin: 2rem 0 1rem } h3 { font-size: 1rem; margin: 0 }
p { margin: .3rem 0 } small, dt, .axis, .legend, .quiet { color: #57606a }
.problem { border-left: 4px solid #b35900; background: #fff4e5; padding: .5rem .8rem }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(9.5rem, 1fr)); gap: .7rem; margin: 1.2rem 0 }
.figures p { border: 1px solid #d0d7de; border-radius: 6px; padding: .7rem .9rem; margin: 0 }
.figures b { display: block; font-size: 1.7rem }
svg { display: block; width: 100%; height: 1.1rem }
.chart { display: grid; grid-template-columns: auto 1fr; gap: .2rem .5rem }
.chart svg { height: 12rem; border-bottom: 1px solid #8c959f }
.chart path.grid { stroke: #d0d7de; vector-effect: non-scaling-stroke }
.axis { display: flex; justify-content: space-between; gap: 1rem; font-size: .8rem; grid-column: 2 }
.axis.up { flex-direction: column; grid-column: 1; text-align: right; white-space: nowrap; line-height: 0 }
.legend { font-size: .85rem } .legend span { display: inline-block; margin-right: 1rem }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .35em }
.parked { fill: #0b62b0; background: #0b62b0 } .squeezed { fill: #2a9d8f; background: #2a9d8f }
.would { fill: #e9a23b; background: #e9a23b } .awake { fill: #c4ccd4; background: #c4ccd4 }
section { border-top: 1px solid #d0d7de; padding: .8rem 0; break-inside: avoid }
section header { display: flex; flex-wrap: wrap; justify-content: space-between; gap: 0 1rem; margin-bottom: .4rem }
section svg, .gap { outline: 1px solid #d0d7de } small { font-weight: normal }
dl { display: grid; grid-template-columns: 7.5rem 1fr; gap: .1rem .6rem; margin: .5rem 0 0 } dd { margin: 0 }
code { display: block; background: #f3f5f7; padding: .3rem .5rem; margin-top: .2rem; user-select: all }
"""


def page(report: Report) -> str:
    problems = "".join(f'<p class="problem">Incomplete: {escape(problem)}</p>' for problem in report.problems)
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>SEaMLESS report</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>Memory given back by idle VMs</h1>{_scope(report)}{problems}\n"
        f"{_findings(report) if report.vms else '<p>No VM is on record for this time.</p>'}</body></html>\n"
    )


def _scope(report: Report) -> str:
    hosts = sorted({vm.host for vm in report.vms if vm.host})
    where = f" on {escape(hosts[0])}" if len(hosts) == 1 else f" on {len(hosts)} hosts" if hosts else ""
    zone = datetime.fromtimestamp(report.until).astimezone().strftime("%Z")
    return (
        f'<p class="quiet">{_count(len(report.vms), "VM")}{where}, '
        f"from {_minute(report.since)} to {_minute(report.until)} {escape(zone)}</p>"
    )


def _findings(report: Report) -> str:
    several_hosts = len({vm.host for vm in report.vms}) > 1
    seen = {name: label for name, label in _STATES.items() if any(_seconds(vm)[name] for vm in report.vms)}
    return (
        f'<div class="figures">{"".join(f"<p><b>{value}</b> {label}</p>" for value, label in _figures(report))}</div>'
        '<p class="quiet">SEaMLESS parks a VM that nobody uses, and wakes it when somebody does. '
        "A squeezed VM runs on with less memory. "
        "Only memory that a VM really had in use counts as given back.</p>\n"
        f"<h2>Over time</h2>{_memory_chart(report)}\n"
        f"<h2>Each VM, the largest saving first</h2>{_legend(seen | _GAP)}\n"
        + "\n".join(_vm_section(vm, report, several_hosts) for vm in report.vms)
    )


def _figures(report: Report) -> Iterator[tuple[str, str]]:
    if report.saved_bytes or not report.would_save_bytes:
        yield size(report.saved_bytes), "given back on average"
    if report.would_save_bytes:
        more = "more " if report.saved_bytes else ""
        yield size(report.would_save_bytes), f"{more}would be given back if the observed VMs were parked"
    if report.most_awake_bytes:
        yield _count(report.most_awake, "VM"), f"awake together at most; the peak was {size(report.most_awake_bytes)}"
        yield f"{report.more_vms:,}", "more of these VMs would fit beside that peak"
    yield _count(sum(vm.wakes for vm in report.vms), "wake"), f"in {duration(report.until - report.since)}"


def _memory_chart(report: Report) -> str:
    columns = [
        (each, {"parked": each.saved_byte_seconds / each.seconds, "would": each.would_save_byte_seconds / each.seconds})
        for each in report.periods
        if each.seconds > 0
    ]
    peak_bytes = round(max((sum(amounts.values()) for _, amounts in columns), default=0))
    if peak_bytes <= 0:
        return "<p>No memory was given back in this time.</p>"
    top_bytes = _round_up(peak_bytes)
    grid = f'<path class="grid" d="M0 0H{_WIDTH}M0 {_HEIGHT // 2}H{_WIDTH}"/>'
    labels = {"parked": "Given back"} | ({"would": "Would have been given back"} if report.would_save_bytes else {})
    return (
        f'<div class="chart">{_axis("axis up", map(size, (top_bytes, top_bytes // 2, 0)))}'
        f"{_svg(f'Memory given back over time, at most {size(peak_bytes)}', grid + _stack(columns, top_bytes, report))}"
        f"{_axis('axis', map(_minute, (report.since, report.until)))}</div>{_legend(labels)}"
    )


def _round_up(count_bytes: int) -> int:
    """To a number of MiB that is round, as its half is, and not much larger."""
    step = max(2 << 20, 1 << max(count_bytes.bit_length() - 3, 0))
    return -(-count_bytes // step) * step


def _vm_section(vm: VmReport, report: Report, name_host: bool) -> str:
    span = report.until - report.since
    notes = [*([vm.host] if name_host else []), size(vm.memory_bytes), f"now {vm.state}"]
    notes += ["observed only"] if vm.observed else []
    savings = [
        f"<b>{size(round(amount / span))}</b> {label}"
        for amount, label in ((vm.saved_byte_seconds, "given back"), (vm.would_save_byte_seconds, "possible"))
        if amount > 0 and span > 0
    ]
    times = ", ".join(f"{_STATES[name].lower()} {duration(each)}" for name, each in _seconds(vm).items() if each > 0)
    columns = [
        (period, {name: each / period.seconds for name, each in _seconds(period).items()})
        for period in vm.periods
        if period.seconds > 0
    ]
    speed = f"; typically {duration(vm.median_wake_seconds)}, at worst {duration(vm.slowest_wake_seconds)}"
    facts = {
        "Time": times,
        "Wakes": f"{vm.wakes}{speed if vm.slowest_wake_seconds else ''}" if vm.wakes else "",
        "Woken by": "<br>".join(f"{what} ({_count(round(amount), 'time')})" for what, amount in _top(vm.woken_by)),
        "Kept awake by": "<br>".join(f"{what} ({duration(amount)})" for what, amount in _top(vm.kept_awake_by)),
        "To save more": escape(vm.advice_reason) + (f"<code>{escape(vm.advice)}</code>" if vm.advice else ""),
    }
    return (
        f"<section><header><h3>{escape(vm.name)} <small>{escape(', '.join(notes))}</small></h3>"
        f"<span>{', '.join(savings) + ' on average' if savings else 'nothing given back'}</span></header>"
        f"{_svg(f'Timeline of {vm.name}', _stack(columns, 1, report))}"
        f"<dl>{''.join(f'<dt>{term}</dt><dd>{markup}</dd>' for term, markup in facts.items() if markup)}</dl></section>"
    )


def _top(tallies: Sequence[Tally]) -> list[tuple[str, float]]:
    return [(escape(tally.what), tally.amount) for tally in tallies[:_TALLIES_SHOWN]]


def _seconds(sums: Period | VmReport) -> dict[str, float]:
    return {
        "parked": sums.parked_seconds,
        "squeezed": sums.squeezed_seconds,
        "would": sums.would_park_seconds,
        "awake": max(sums.awake_seconds - sums.would_park_seconds, 0),
    }


def _stack(columns: Sequence[tuple[Period, Mapping[str, float]]], top: float, report: Report) -> str:
    """A column for each period, with its amounts one on another. Each name has one path, which keeps the page small."""
    span = report.until - report.since
    if span <= 0:
        return ""
    outlines: dict[str, list[str]] = {}
    for period, amounts in columns:
        edges = (period.start, period.start + period.seconds)
        left, right = (min(max((edge - report.since) / span, 0), 1) * _WIDTH for edge in edges)
        floor = float(_HEIGHT)
        for name, amount in amounts.items():
            if amount > 0:
                roof = max(floor - amount / top * _HEIGHT, 0)
                outlines.setdefault(name, []).append(f"M{left:.4g} {floor:.3g}V{roof:.3g}H{right:.4g}V{floor:.3g}z")
                floor = roof
    return "".join(f'<path class="{name}" d="{"".join(parts)}"/>' for name, parts in outlines.items())


def _svg(label: str, shapes: str) -> str:
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" role="img" aria-label="{escape(label)}">'
        f"{shapes}</svg>"
    )


def _axis(classes: str, labels: Iterable[str]) -> str:
    return f'<div class="{classes}">{"".join(f"<span>{label}</span>" for label in labels)}</div>'


def _legend(labels: Mapping[str, str]) -> str:
    keys = "".join(f'<span><i class="{name}"></i>{label}</span>' for name, label in labels.items())
    return f'<p class="legend">{keys}</p>'


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _minute(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).strftime("%Y-%m-%d %H:%M")
