"""`seamless report`."""

import csv
import sys
from pathlib import Path
from typing import Annotated

import typer

from seamless.cli.context import Json, OptionalVm, client
from seamless.cli.output import note, print_json, print_table, say, table
from seamless.cli.wording import NO_VMS, duration, moment, size
from seamless.client import Refused, Report, VmReport
from seamless.config.quantities import parse_duration
from seamless.protocol.text import printable

_COLUMNS = (
    *("host", "name", "state", "memory_bytes", "parked_seconds", "squeezed_seconds", "awake_seconds"),
    *("saved_byte_seconds", "would_park_seconds", "would_save_byte_seconds", "wakes", "median_wake_seconds"),
    *("slowest_wake_seconds", "woken_by", "kept_awake_by", "advice", "advice_reason"),
)
_BAR_COLUMNS, _MOST_BARS = 30, 14


def report(
    vm: OptionalVm = None,
    since: Annotated[str, typer.Option(metavar="DURATION", help="How far back, up to 35d.")] = "7d",
    fleet: Annotated[bool, typer.Option("--fleet", help="Of all the fleet's hosts.")] = False,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row for each VM, for a spreadsheet.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one page with charts.")] = None,
) -> None:
    """Show what parking has saved, what it could save, and what stands in the way."""
    if as_json + as_csv + bool(html) > 1:
        raise typer.BadParameter("give only one of --json, --csv and --html")
    if fleet and vm is not None:
        raise typer.BadParameter("--fleet reports on all VMs; `seamless report VM` finds one on any host")
    try:
        seconds = parse_duration(since)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--since") from None
    found = client().report(vm, seconds=seconds, fleet=fleet)
    if as_json:
        print_json(found)
    elif as_csv:
        csv.writer(sys.stdout).writerows(
            [_COLUMNS, *([_cell(getattr(vm, key)) for key in _COLUMNS] for vm in found.vms)]
        )
    elif html:
        _write_page(found, html)
    else:
        _show(found, fleet)
    for problem in found.problems:
        note(f"warning: {problem}")


def _cell(value: object) -> object:
    """Of a list of causes, the first. A spreadsheet would run text that begins as a formula does."""
    if isinstance(value, tuple):
        value = value[0].what if value else ""
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return round(value, 3) if isinstance(value, float) else value


def _write_page(found: Report, path: Path) -> None:
    from seamless.cli.report_page import page

    try:
        path.write_text(page(found), encoding="utf-8")
    except OSError as error:
        raise Refused(f"cannot write {path}: {error.strerror}") from error
    say(f"The report is in {path}.")


def _show(found: Report, with_hosts: bool) -> None:
    if not found.vms:
        say(NO_VMS)
        return
    seconds = found.until - found.since
    say(f"Since {moment(found.since)} ({duration(seconds)}), parking gave back {size(found.saved_bytes)} on average.")
    if found.would_save_bytes:
        say(f"The VMs that are only observed would have given back another {size(found.would_save_bytes)}.")
    if found.most_awake_bytes:
        peak = f"At the peak, the VMs needed {size(found.most_awake_bytes)}, with {found.most_awake} awake together"
        say(f"{peak}." + (f" About {found.more_vms} more like them would fit." if found.more_vms else ""))
    _show_bars(found)
    say("")
    headers = ("VM", "STATE", "PARKED", "MEAN SAVED", "COULD SAVE", "WAKES", "MEDIAN WAKE", "MOSTLY WOKEN BY")
    print_table(table(headers, (_row(vm, seconds, with_hosts) for vm in found.vms), numeric=headers[2:7]))
    for vm in (each for each in found.vms if each.advice):
        say("")
        say(f"{vm.name}{f' on {vm.host}' * with_hosts}: {vm.advice_reason}")
        say(f"    {vm.advice}")


def _show_bars(found: Report) -> None:
    count = -(-len(found.periods) // _MOST_BARS) or 1
    bars = []
    for some in (found.periods[first : first + count] for first in range(0, len(found.periods), count)):
        seconds = max(sum(each.seconds for each in some), 1e-3)
        saved, could = (
            sum(getattr(each, key) for each in some) for key in ("saved_byte_seconds", "would_save_byte_seconds")
        )
        bars.append((some[0].start, saved / seconds, could / seconds))
    if len(bars) > 1 and (most := max(saved + could for _, saved, could in bars)):
        say("")
        for start, saved, could in bars:
            bar = "#" * round(saved / most * _BAR_COLUMNS) + "." * round(could / most * _BAR_COLUMNS)
            more = f", and {size(round(could))} if parked" if could else ""
            say(f"{moment(start)[:-3]}  {bar:{_BAR_COLUMNS + 1}} {size(round(saved))}{more}")


def _row(vm: VmReport, seconds: float, with_host: bool) -> tuple[str, ...]:
    def average(byte_seconds: float) -> str:
        return size(round(byte_seconds / seconds)) if byte_seconds and seconds > 0 else "-"

    resting_seconds = vm.parked_seconds + vm.squeezed_seconds
    return (
        f"{vm.host}/{vm.name}" if with_host else vm.name,
        "observed" if vm.observed and vm.state == "running" else vm.state,
        f"{resting_seconds / (resting_seconds + vm.awake_seconds):.0%}" if resting_seconds else "-",
        average(vm.saved_byte_seconds),
        average(vm.would_save_byte_seconds),
        str(vm.wakes),
        duration(vm.median_wake_seconds) if vm.wakes else "-",
        vm.woken_by[0].what if vm.woken_by else "-",
    )
