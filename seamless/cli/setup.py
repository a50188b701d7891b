"""`seamless setup`: what a host needs besides our package."""

import os
from typing import Annotated

import typer

from seamless.cli.on_host import ConfigOption, host_config, refuse_remote
from seamless.cli.output import note, say
from seamless.protocol.errors import Refused


def setup(
    context: typer.Context,
    swap: Annotated[str | None, typer.Option(metavar="SIZE", help="Add a swap file of this size, such as 16G.")] = None,
    docker: Annotated[
        bool, typer.Option("--docker", help="Install Docker, set to leave the firewall alone, and load our image.")
    ] = False,
    config: ConfigOption = None,
) -> None:
    """Set up swap for parked VMs' memory, or Docker to keep their connections alive. It is safe to repeat."""
    from seamless.config.quantities import parse_size
    from seamless.install import host_docker, swap_file
    from seamless.sink.image import provide_sink_image

    refuse_remote(context)
    if swap is None and not docker:
        raise typer.BadParameter("give --swap SIZE, --docker or both")
    try:
        swap_bytes = parse_size(swap) if swap is not None else None
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--swap") from None
    if os.geteuid() != 0:
        raise Refused("only root can set the host up; run this with sudo")
    settings = host_config(context, config).daemon
    if swap_bytes is not None:
        swap_file.provide(swap_bytes, note)
    if docker:
        host_docker.provide(settings.docker_host, note)
        provide_sink_image(settings.docker_host, settings.sink_image, None, note)
    say("The host is set up. Next, run `seamless doctor`.")
