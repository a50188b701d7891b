"""`seamless upgrade` and `prepare-reboot`: new software for the host, under VMs that go on."""

from typing import Annotated

import typer

from seamless.cli import wake_all
from seamless.cli.context import Json, client, complete_vm
from seamless.cli.on_host import ConfigOption, follow_config
from seamless.cli.output import print_json, say, show_progress
from seamless.cli.selection import for_each


def upgrade(
    vms: Annotated[
        list[str] | None, typer.Argument(metavar="[VM...]", help="Names in libvirt.", autocompletion=complete_vm)
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every VM whose QEMU is outdated or, with --prepare, every VM.")
    ] = False,
    prepare: Annotated[
        bool,
        typer.Option(
            "--prepare", help="Only change its XML, so that after its next start upgrades need not copy its RAM."
        ),
    ] = False,
    copy: Annotated[
        bool, typer.Option("--copy", help="Move it even if its RAM must be copied. With --prepare, do both.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Move running or parked VMs onto the installed QEMU, with their RAM and connections."""
    if bool(vms) == everything:
        raise typer.BadParameter("name the VMs to upgrade, or give --all, but not both")

    def upgrade_one(vm: str) -> None:
        outcome = client().upgrade(vm, prepare=prepare, copy=copy, progress=None if as_json else show_progress)
        if as_json:
            print_json(outcome)
        else:
            say(f"{vm}: {outcome.message}.")

    names = vms or [each.name for each in client().statuses() if each.outdated or prepare]
    if not names and not as_json:
        say("No VM runs on an outdated QEMU.")
    for_each(names, upgrade_one, as_json)


def prepare_reboot(context: typer.Context, config: ConfigOption = None, as_json: Json = False) -> None:
    """Take parked VMs to disk, so that they come back parked after a reboot. The host's shutdown runs this."""
    follow_config(context, config)
    wake_all.wake_or_save(client().prepare_reboot, as_json)
