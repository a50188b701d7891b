"""`seamless sink-server`, and `seamless sink-proxy`, through which other hosts' daemons reach it."""

from typing import Annotated

import typer

from seamless.cli.on_host import ConfigOption, refuse_remote
from seamless.cli.output import say


def sink_server(
    context: typer.Context,
    config: ConfigOption = None,
    check: Annotated[bool, typer.Option("--check", help="Only check that it runs and has room.")] = False,
) -> None:
    """Keep the connections of other hosts' parked VMs alive, in sandboxes (sinks) on this machine."""
    from seamless.sink_server import server

    refuse_remote(context)
    if check:
        standing = server.examine(config)
        say(f"The sink server has room for {standing.free_places} more VMs, and {standing.free_bytes >> 20} MiB free")
    else:
        server.serve(config)


def sink_proxy(config: ConfigOption = None) -> None:
    """Join stdin and stdout to the sink server's socket, until either side ends."""
    from seamless.config.file import load_config
    from seamless.sink_server import proxy

    proxy.join(load_config(config).sink_server.socket)
