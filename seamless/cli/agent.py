"""`seamless agent`: put the guest agent into a VM, and take it out."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated

import typer

from seamless.cli.context import Json, Vm, client
from seamless.cli.on_host import ConfigOption, host_config, refuse_remote
from seamless.cli.output import note, print_json, say
from seamless.client import UnknownVm, Unreachable

app = typer.Typer(help="Install or remove the guest agent.", no_args_is_help=True)

_Target = Annotated[
    str | None,
    typer.Option("--ssh", metavar="[USER@]HOST[:PORT]", help="Where to log in. By default the VM's name or address."),
]


@app.command()
def install(
    context: typer.Context, vm: Vm, target: _Target = None, config: ConfigOption = None, as_json: Json = False
) -> None:
    """Add the channel to a VM, and install or upgrade the agent in it over SSH."""
    from seamless.install import enrolment

    refuse_remote(context)
    settings = host_config(context, config).daemon
    with _awake(vm, "the agent is being installed"):
        result = enrolment.install(os.environ.get("LIBVIRT_DEFAULT_URI") or settings.libvirt_uri, vm, target, note)
    if as_json:
        print_json(result)
        return
    for warning in result.warnings:
        note(f"warning: {warning}")
    outcome = "The agent is installed" if result.changed else "The agent was already up to date"
    when = "After the restart" if result.restart_needed else "Next"
    say(f"{outcome} in {vm}. {when}, run `seamless doctor {vm}`.")


@app.command()
def uninstall(
    context: typer.Context, vm: Vm, target: _Target = None, config: ConfigOption = None, as_json: Json = False
) -> None:
    """Wake a VM, and remove the agent and its channel."""
    from seamless.install import enrolment

    refuse_remote(context)
    settings = host_config(context, config).daemon
    with _awake(vm, "the agent is being removed"):
        warnings = enrolment.uninstall(os.environ.get("LIBVIRT_DEFAULT_URI") or settings.libvirt_uri, vm, target, note)
    if as_json:
        print_json({"vm": vm, "warnings": warnings})
        return
    for warning in warnings:
        note(f"warning: {warning}")
    say(f"The agent is removed from {vm}.")


@app.command("cloud-init")
def cloud_init() -> None:
    """Print cloud-init user data that installs the agent in a new VM."""
    from seamless.install.guest_setup import cloud_init_user_data

    typer.echo(cloud_init_user_data(), nl=False)


@contextmanager
def _awake(vm: str, reason: str) -> Iterator[None]:
    """If a daemon runs, it wakes the VM and does not park it meanwhile."""
    with ExitStack() as held:
        with suppress(Unreachable, UnknownVm):
            daemon = client()
            if daemon.status(vm).state not in ("stopped", "paused"):
                held.enter_context(daemon.keep_awake(vm, reason))
        yield
