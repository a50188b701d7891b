"""`seamless status`, `why`, `events` and `top`."""

import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from seamless.cli.context import Json, OptionalVm, Vm, client
from seamless.cli.fleet import show_fleet
from seamless.cli.output import print_json, print_table, say
from seamless.cli.wording import (
    caveat_lines,
    duration,
    gateway_lines,
    moment,
    size,
    total_saved,
    vm_table,
    wake_summary,
)
from seamless.client import VmStatus


def status(
    vm: OptionalVm = None,
    fleet: Annotated[bool, typer.Option("--fleet", help="Show the hosts and VMs of the whole fleet.")] = False,
    as_json: Json = False,
) -> None:
    """Show the VMs, and the memory that parking saves."""
    if fleet and vm is not None:
        raise typer.BadParameter("--fleet lists all VMs; `seamless status VM` finds one on any host")
    if fleet:
        show_fleet(as_json)
    elif as_json:
        print_json(client().statuses() if vm is None else client().status(vm))
    elif vm is None:
        _show_all(client().statuses())
    else:
        _show_one(client().status(vm))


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


def events(
    vm: OptionalVm = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on with new events until interrupted.")] = False,
    as_json: Json = False,
) -> None:
    """List the parks, wakes and failures, oldest first."""
    with suppress(KeyboardInterrupt):
        for event in client().events(vm, follow=follow):
            if as_json:
                print_json(event)
            else:
                say(f"{moment(event.at)}  {event.vm or '-'}  {event.kind}  {event.message}")


def top(
    interval: Annotated[float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="Between updates.")] = 1.0,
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
            _show_all(client().statuses())


def _show_all(statuses: list[VmStatus]) -> None:
    if not statuses:
        say("There is no VM that you may see.")
        return
    print_table(vm_table(statuses))
    say(total_saved(statuses))
    _show_problems(statuses)
    if shortfall_bytes := statuses[0].shortfall_bytes:
        say(f"If all woke, the host would be {size(shortfall_bytes)} short of memory.")


def _show_problems(statuses: list[VmStatus]) -> None:
    for vm in statuses:
        if vm.problem:
            say(f"{vm.name} is {vm.state}: {vm.problem}")
    if outdated := [vm.name for vm in statuses if vm.outdated]:
        say(f"On an outdated QEMU, until `seamless upgrade`: {', '.join(outdated)}")


def _show_one(vm: VmStatus) -> None:
    print_table(vm_table([vm]))
    _show_problems([vm])
    if vm.parked_at is not None:
        say(f"Parked at {moment(vm.parked_at)}, with the strategy {vm.strategy}.")
    if vm.park_phases:
        say("Last park: " + ", ".join(f"{phase} {duration(seconds)}" for phase, seconds in vm.park_phases.items()))
    if vm.gateways:
        say("Gateways:")
    for line in (*gateway_lines(vm.gateways), *caveat_lines(vm)):
        say(line)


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
