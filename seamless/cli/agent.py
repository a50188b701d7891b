"""`seamless agent`: put the guest agent into a VM, and take it out."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from seamless.cli.context import Json, Vm, client
from seamless.cli.on_host import ConfigOption, host_config, refuse_remote
from seamless.cli.output import note, print_json, say
from seamless.client import Refused, UnknownVm, Unreachable

app = typer.Typer(help="Install or remove the guest agent.", no_args_is_help=True)

_Target = Annotated[
    str | None,
    typer.Option(
        "--ssh",
        metavar="[USER@]HOST[:PORT]",
        help="Where to log in to the guest, if it has no qemu-guest-agent.",
    ),
]


@app.command()
def install(
    context: typer.Context, vm: Vm, target: _Target = None, config: ConfigOption = None, as_json: Json = False
) -> None:
    """Install or upgrade the agent in a VM, and add the virtio channel through which it talks to the host."""
    from seamless.install import enrolment

    refuse_remote(context)
    settings = host_config(context, config).daemon
    with _awake(vm, "the installation of its agent"):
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
    """Wake a VM, and remove the agent and its virtio channel."""
    from seamless.install import enrolment

    refuse_remote(context)
    settings = host_config(context, config).daemon
    with _awake(vm, "the removal of its agent"):
        warnings = enrolment.uninstall(os.environ.get("LIBVIRT_DEFAULT_URI") or settings.libvirt_uri, vm, target, note)
    if as_json:
        print_json({"vm": vm, "warnings": warnings})
        return
    for warning in warnings:
        note(f"warning: {warning}")
    say(f"The agent is removed from {vm}.")


@app.command("cloud-init")
def cloud_init(
    key: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A key that may log in. By default ~/.ssh/id_*.pub."),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="Have the guest download the agent from here; see `agent file`."),
    ] = None,
) -> None:
    """Print cloud-init user data that installs the agent in a new VM, and lets you log in."""
    from seamless.install.guest_setup import cloud_init_user_data, read_public_keys

    if url is not None and not (url := url.strip()).lower().startswith(("http://", "https://")):
        raise typer.BadParameter("it must begin with http:// or https://", param_hint="--url")
    own_keys = (path for path in sorted(Path.home().glob(".ssh/id_*.pub")) if not path.stem.endswith("-cert"))
    if not (keys := read_public_keys(key or own_keys)):
        note("warning: nobody will be able to log in to the VM, as there is no ~/.ssh/id_*.pub; name a key with --key")
    typer.echo(user_data := cloud_init_user_data(keys, url), nl=False)
    if not url:
        note(f"The user data is {len(user_data) // 1000} KB. If your platform allows less, use --url.")


@app.command()
def file(path: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it.")]) -> None:
    """Write the agent to a file, for a web server or an image."""
    from seamless.install.agent_bundle import build_agent

    try:
        path.write_bytes(build_agent())
    except OSError as error:
        raise Refused(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _awake(vm: str, reason: str) -> Iterator[None]:
    """If a daemon runs, it wakes the VM and does not park it meanwhile."""
    with ExitStack() as held:
        with suppress(Unreachable, UnknownVm):
            daemon = client()
            if daemon.status(vm).state not in ("stopped", "paused"):
                held.enter_context(daemon.keep_awake(vm, reason))
        yield
