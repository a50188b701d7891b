"""`seamless park`, `wake` and `shutdown`."""

import enum
import time
from typing import Annotated

import typer

from seamless.cli import wake_all
from seamless.cli.context import Json, client, complete_vm
from seamless.cli.on_host import ConfigOption, follow_config, refuse_remote
from seamless.cli.output import print_json, say, show_progress
from seamless.cli.selection import Vms, for_each, for_each_match, require_vms_or_all
from seamless.cli.wording import caveat_lines, duration, gateway_lines, shown_state, size
from seamless.protocol.api import STRATEGIES, VmStatus

Strategy = enum.StrEnum("Strategy", STRATEGIES)  # type: ignore[misc]


def park(
    vms: Vms = None,
    everything: Annotated[bool, typer.Option("--all", help="Park every VM on this host, busy or not.")] = False,
    strategy: Annotated[
        Strategy | None,
        typer.Option(
            "--strategy",
            metavar="STRATEGY",
            help="swap: pause it and swap its memory out. ram: only pause it. disk: save it and end its QEMU. "
            "squeeze: let it run on in less memory. By default its policy decides.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check that it can be parked, and show what would wake it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Give a VM's memory back to the host. Returns when the VM is parked.

    Patterns and --all leave out VMs that are stopped, or that somebody else has paused.
    """
    require_vms_or_all(vms, everything)

    def park_one(vm: str) -> None:
        began = time.monotonic()
        progress = None if as_json else show_progress
        status = client().park(vm, strategy=strategy.value if strategy else None, dry_run=dry_run, progress=progress)
        if as_json:
            print_json(status)
            return
        if dry_run:
            say(f"{vm} is already parked." if status.state == "parked" else f"{vm} can be parked. Nothing was changed.")
        else:
            memory = f"{size(status.freed_bytes)} saved, {size(status.resident_bytes)} still in RAM"
            say(f"{vm} is {shown_state(status)} ({duration(time.monotonic() - began)}): {memory}.")
        for line in (*gateway_lines(status.gateways), *caveat_lines(status)):
            say(line)

    if vms:
        count = for_each_match(vms, park_one, as_json, _is_live)
    else:
        count = for_each([vm.name for vm in client().statuses() if _is_live(vm)], park_one, as_json)
    if not count and not as_json:
        say("No VM that matches is running." if vms else "No VM is running.")


def _is_live(vm: VmStatus) -> bool:
    return vm.state not in ("stopped", "paused")


def wake(
    context: typer.Context,
    vms: Vms = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Wake every parked VM, or refuse if they do not fit in memory.")
    ] = False,
    save: Annotated[bool, typer.Option("--save", help="With --all: save those that do not fit to disk.")] = False,
    force: Annotated[bool, typer.Option("--force", help="With --all: wake them although they do not fit.")] = False,
    rescue: Annotated[
        bool, typer.Option("--rescue", help="With --all: wake them without the daemon, as root.")
    ] = False,
    config: ConfigOption = None,
    as_json: Json = False,
) -> None:
    """Wake a VM. Returns when it answers again.

    Patterns and --all take only VMs that are parked. Only --all first checks that they all fit in memory.
    """
    require_vms_or_all(vms, everything)
    if save + force + rescue > everything:
        raise typer.BadParameter("--save, --force and --rescue each go with --all, and not with each other")
    if rescue:
        refuse_remote(context)
        wake_all.rescue(config, as_json)
        return
    if everything:
        follow_config(context, config)
    if save:
        wake_all.wake_or_save(client().wake_or_save, as_json)
        return

    def wake_one(vm: str) -> None:
        began = time.monotonic()
        status = client().wake(vm)
        if as_json:
            print_json(status)
        else:
            say(f"{vm} is {status.state} ({duration(time.monotonic() - began)}).")

    if vms:
        count = for_each_match(vms, wake_one, as_json, wake_all.needs_waking)
    else:
        count = for_each(wake_all.parked_names(client(), force), wake_one, as_json)
    if not count and not as_json:
        say("No VM that matches is parked." if vms else "No VM is parked.")


def shutdown(
    vms: Annotated[list[str], typer.Argument(metavar="VM...", help="Names in libvirt.", autocompletion=complete_vm)],
    as_json: Json = False,
) -> None:
    """Ask a guest to shut down. Unlike `virsh shutdown`, this also works while the VM is parked."""

    def shut_down_one(vm: str) -> None:
        status = client().shutdown(vm)
        if as_json:
            print_json(status)
        else:
            say(f"{vm} was asked to shut down.")

    for_each(vms, shut_down_one, as_json)
