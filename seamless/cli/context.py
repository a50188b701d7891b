"""What the commands share: the daemon that `--host` names, and the common arguments."""

from contextlib import suppress
from typing import Annotated

import typer

from seamless.client import Client, SeamlessError

_client: Client | None = None


def choose_host(context: typer.Context, host: str | None) -> None:
    global _client
    _client = Client(host=host)
    context.call_on_close(_client.close)


def client() -> Client:
    """The client for `--host`, or else for the local socket. It connects at its first call."""
    return _client or Client()


def complete_vm(ctx: typer.Context, incomplete: str) -> list[str]:
    # The shell completes without running the callback that calls `choose_host`.
    with suppress(SeamlessError), Client(host=ctx.find_root().params.get("host")) as daemon:
        return [name for name in daemon.names() if name.startswith(incomplete)]
    return []


Vm = Annotated[str, typer.Argument(metavar="VM", help="Its name in libvirt.", autocompletion=complete_vm)]
OptionalVm = Annotated[str | None, typer.Argument(metavar="[VM]", help="Only this VM.", autocompletion=complete_vm)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def known_vms() -> list[str] | None:
    """None if there is no daemon to ask."""
    with suppress(SeamlessError):
        return client().names()
    return None
