"""For the commands that work on the host itself instead of through the daemon's API."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seamless.cli.context import choose_host
from seamless.protocol.errors import Refused, SeamlessError

if TYPE_CHECKING:
    from seamless.config.file import Config

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", envvar="SEAMLESS_CONFIG", help="The daemon's configuration."),
]


def is_remote(context: typer.Context) -> bool:
    return bool(context.find_root().params.get("host"))


def refuse_remote(context: typer.Context) -> None:
    if is_remote(context):
        raise Refused(f"`{context.command_path}` does not work through --host; log in to the host and run it there")


def host_config(context: typer.Context, path: Path | None) -> "Config":
    """Also points this process's client at that configuration's daemon, unless $SEAMLESS_SOCKET names one."""
    from seamless.config.file import load_config

    config = load_config(path)
    os.environ.setdefault("SEAMLESS_SOCKET", str(config.daemon.socket))
    choose_host(context, None)  # The client has already read the variable.
    return config


def follow_config(context: typer.Context, path: Path | None) -> None:
    """For the host's shutdown. Neither a broken file nor a client that cannot read it may stand in its way."""
    if not is_remote(context):
        with contextlib.suppress(SeamlessError, ImportError):
            host_config(context, path)
