"""`seamless daemon` and `seamless sink-image`, which run on the host itself."""

from pathlib import Path
from typing import Annotated

import typer

from seamless.cli.on_host import ConfigOption
from seamless.cli.output import note, say


def daemon(config: ConfigOption = None) -> None:
    """Run the daemon that parks and wakes this host's VMs. Usually systemd does this."""
    from seamless.hypervisor.domain import Libvirt
    from seamless.orchestrator.serve import serve

    serve(config, Libvirt)


def sink_image(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A tar file. By default the packaged image, or else one is built."),
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Load the Docker image for sinks, the sandboxes that keep parked VMs' connections alive."""
    from seamless.config.file import load_config
    from seamless.sink.image import provide_sink_image

    settings = load_config(config).daemon
    provide_sink_image(settings.docker_host, settings.sink_image, file, note)
    say(f"Docker has the image {settings.sink_image}")
