"""`seamless why` and `top`."""

import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from seamless.cli.context import Json, Vm, client
from seamless.cli.output import print_json, say
from seamless.cli.status import show_all
from seamless.cli.wording import moment, total_saved, vm_table, wake_summary


def why(vm: Vm, as_json: Json = False) -> None:
    """Explain why a VM is awake or parked, and what last woke it."""
    explanation = client().why(vm)
    if as_json:
        print_json(explanation)
        return
    say(f"{explanation.name} is {explanation.state}: {explanation.reason}")
    if wake := explanation.last_wake:
        say(f"Last wake, at {moment(wake.at)}: {wake_summary(wake)}")
    for advice in explanation.advice:
        say(advice)


def top(
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="The time between updates.")
    ] = 1.0,
    as_json: Json = False,
) -> None:
    """Watch the VMs until interrupted. Into a pipe it prints once, or with --json one line for each update."""
    with suppress(KeyboardInterrupt):
        while as_json:
            print_json(client().statuses())
            time.sleep(interval)
        if sys.stdout.isatty():
            _show_live(interval)
        else:
            show_all(client().statuses())


def _show_live(interval_seconds: float) -> None:
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    def screen() -> Group:
        statuses = sorted(client().statuses(), key=lambda vm: (-vm.resident_bytes, vm.name))
        heading = f"{time.strftime('%H:%M:%S')}  {total_saved(statuses)}  (Ctrl-C ends)\n"
        return Group(Text(heading), vm_table(statuses))

    with Live(screen(), screen=True, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(interval_seconds)
            live.update(screen())
