"""`seamless park`, `wake`, `shutdown` and `keep-awake`."""

import enum
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from seamless.cli import wake_all
from seamless.cli.context import Json, Vm, client, complete_vm
from seamless.cli.on_host import ConfigOption, follow_config, refuse_remote
from seamless.cli.output import print_error, print_json, say, show_progress
from seamless.cli.wording import caveat_lines, duration, gateway_lines, size
from seamless.client import Refused, SeamlessError, Unreachable
from seamless.protocol.api import STRATEGIES
from seamless.protocol.text import printable

Strategy = enum.StrEnum("Strategy", STRATEGIES)  # type: ignore[misc]


def park(
    vms: Annotated[list[str], typer.Argument(metavar="VM...", help="Names in libvirt.", autocompletion=complete_vm)],
    strategy: Annotated[Strategy | None, typer.Option(help="Where the memory goes. By default the VM's own.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check, and show the gateways.")] = False,
    as_json: Json = False,
) -> None:
    """Give a VM's memory back to the host. Returns when the VM is parked."""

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
            memory = f"{size(status.saved_bytes)} saved, {size(status.resident_bytes)} resident"
            state = "squeezed" if status.is_squeezed else status.state
            say(f"{vm} is {state} ({duration(time.monotonic() - began)}): {memory}.")
        for line in (*gateway_lines(status.gateways), *caveat_lines(status)):
            say(line)

    for_each(vms, park_one, as_json)


def wake(
    context: typer.Context,
    vms: Annotated[
        list[str] | None, typer.Argument(metavar="[VM...]", help="Names in libvirt.", autocompletion=complete_vm)
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Wake every parked VM, or refuse if they do not fit in memory.")
    ] = False,
    save: Annotated[
        bool, typer.Option("--save", help="With --all: save VMs to disk as far as they do not fit.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="With --all: wake them although they do not fit.")] = False,
    rescue: Annotated[bool, typer.Option("--rescue", help="With --all: do without the daemon, as root.")] = False,
    config: ConfigOption = None,
    as_json: Json = False,
) -> None:
    """Wake a VM. Returns when it serves."""
    if bool(vms) == everything:
        raise typer.BadParameter("name the VMs to wake, or give --all, but not both")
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

    names = vms or wake_all.parked_names(client(), force)
    if not names and not as_json:
        say("No VM is parked.")
    for_each(names, wake_one, as_json)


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


def keep_awake(
    vm: Vm, command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")], as_json: Json = False
) -> None:
    """Wake a VM and keep it awake while a command runs here. Exits with the command's status."""
    with client().keep_awake(vm, printable(f"`seamless keep-awake`, which runs {shlex.quote(command[0])}")[:255]):
        status = _run(command)
    raise typer.Exit(status if status >= 0 else 128 - status)


def _run(command: Sequence[str]) -> int:
    """Outlive the command, whichever signal ends it."""
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        raise Refused(f"cannot run {command[0]!r}: {error.strerror}; check the command after `--`") from error
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command as well.
    terminate = signal.signal(signal.SIGTERM, lambda number, _frame: child.send_signal(number))
    try:
        return child.wait()
    finally:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)


def for_each(vms: Sequence[str], action: Callable[[str], None], as_json: bool) -> None:
    failed = False
    for vm in vms:
        try:
            action(vm)
        except Unreachable:
            raise  # It would be the same for every other VM.
        except SeamlessError as error:
            print_error(error, as_json, vm)
            failed = True
    if failed:
        raise typer.Exit(1)
