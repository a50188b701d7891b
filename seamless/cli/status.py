"""`seamless status`."""

import enum
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from seamless.cli.context import Json, client, complete_vm
from seamless.cli.fleet import show_fleet
from seamless.cli.output import print_json, print_table, say
from seamless.cli.selection import is_pattern, matching
from seamless.cli.wording import (
    NO_VMS,
    caveat_lines,
    duration,
    gateway_lines,
    moment,
    shown_state,
    size,
    total_saved,
    vm_table,
)
from seamless.client import VmStatus

_STATES = ("running", "parking", "parked", "squeezed", "waking", "failed", "stopped", "paused")
_ORDERS: dict[str, Callable[[VmStatus], tuple[int, str]]] = {
    "name": lambda vm: (0, vm.name),
    "state": lambda vm: (0, shown_state(vm)),
    "memory": lambda vm: (-vm.memory_bytes, vm.name),
    "resident": lambda vm: (-vm.resident_bytes, vm.name),
    "saved": lambda vm: (-vm.freed_bytes, vm.name),
    "wakes": lambda vm: (-vm.wakes, vm.name),
}
Order = enum.StrEnum("Order", tuple(_ORDERS))  # type: ignore[misc]


def status(
    vm: Annotated[
        str | None,
        typer.Argument(
            metavar="[VM]", help="One VM in detail, or a quoted pattern such as 'web-*'.", autocompletion=complete_vm
        ),
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(
            "--state",
            metavar="STATE",
            help=f"Only VMs in this state, or in one of several with commas: {', '.join(_STATES)}. "
            "A squeezed VM also counts as parked.",
        ),
    ] = None,
    observed: Annotated[bool, typer.Option("--observed", help="Only VMs whose policy is observe-only.")] = False,
    cannot_park: Annotated[bool, typer.Option("--cannot-park", help="Only VMs that cannot be parked.")] = False,
    sort: Annotated[
        Order | None,
        typer.Option(metavar="COLUMN", help=f"Sort by one of {', '.join(_ORDERS)}. The largest number comes first."),
    ] = None,
    fleet: Annotated[bool, typer.Option("--fleet", help="Show the hosts and VMs of the whole fleet.")] = False,
    as_json: Json = False,
) -> None:
    """Show the VMs, and the memory that parking saves."""
    states = _states(state or ())
    if fleet and vm is not None:
        raise typer.BadParameter("--fleet lists all VMs; `seamless status VM` finds one on any host")
    is_list = not fleet and (vm is None or is_pattern(vm))
    if not is_list and (states or observed or cannot_park or sort):
        other = "--fleet" if fleet else "one VM's name"
        raise typer.BadParameter(f"--state, --observed, --cannot-park and --sort do not go with {other}")
    if fleet:
        show_fleet(as_json)
        return
    if vm is not None and not is_list:
        (print_json if as_json else _show_one)(client().status(vm))
        return
    listed = client().statuses() if vm is None else matching(vm)
    chosen = [
        each
        for each in listed
        if (not states or states & {each.state, shown_state(each)})
        and (each.observed or not observed)
        and (each.obstacle or not cannot_park)
    ]
    if sort:
        chosen.sort(key=_ORDERS[sort.value])
    if as_json:
        print_json(chosen)
    elif listed and not chosen and cannot_park and not (states or observed):
        every = "Every VM" if vm is None else "Every VM that matches"
        say(f"{every} can park, as far as is known. `seamless park VM --dry-run` checks one now.")
    elif listed and not chosen:
        say("No VM passes these filters.")
    else:
        show_all(chosen)


def _states(options: Sequence[str]) -> set[str]:
    states = {each.strip().lower() for listed in options for each in listed.split(",")}
    if unknown := states.difference(_STATES):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(_STATES)}", param_hint="--state")
    return states


def show_all(statuses: Sequence[VmStatus]) -> None:
    if not statuses:
        say(NO_VMS)
        return
    print_table(vm_table(statuses))
    say(total_saved(statuses))
    _show_problems(statuses)
    if shortfall_bytes := statuses[0].shortfall_bytes:
        say(f"If all woke, the host would be {size(shortfall_bytes)} short of memory.")


def _show_problems(statuses: Sequence[VmStatus]) -> None:
    hindered = defaultdict(list)
    for vm in statuses:
        if vm.problem:
            say(f"{vm.name} is {vm.state}: {vm.problem}")
        if vm.obstacle:
            hindered[vm.obstacle].append(vm.name)
    for obstacle, names in hindered.items():
        say(f"{', '.join(names)} cannot park: {obstacle}")
    if outdated := [vm.name for vm in statuses if vm.outdated]:
        say(f"On an outdated QEMU, until `seamless upgrade`: {', '.join(outdated)}")


def _show_one(vm: VmStatus) -> None:
    print_table(vm_table([vm]))
    _show_problems([vm])
    if vm.observed:
        say("It is only observed: it is not parked when idle, and `seamless report` shows what that would save.")
    if vm.parked_at is not None:
        say(f"Parked at {moment(vm.parked_at)}, with the strategy {vm.strategy}.")
    if vm.park_phases:
        steps = ", ".join(f"{phase} {duration(seconds)}" for phase, seconds in vm.park_phases.items())
        say(f"Steps of the last park: {steps}")
    for line in (*gateway_lines(vm.gateways), *caveat_lines(vm)):
        say(line)
