"""`seamless daemon` and `seamless sink-image`, which run on the host itself."""

import tempfile
from pathlib import Path

import typer

from seamless.cli.on_host import ConfigOption


def daemon(config: ConfigOption = None) -> None:
    """Run the host's service."""
    from seamless.hypervisor.domain import Libvirt
    from seamless.orchestrator.serve import serve

    serve(config, Libvirt)


def sink_image(config: ConfigOption = None) -> None:
    """Build the sink's image from Debian's packages, and give it to Docker."""
    from seamless.config.file import load_config
    from seamless.sink.image import build_sink_archive, import_sink_image

    settings = load_config(config).daemon
    typer.echo("Building the sink's image, which takes about a minute", err=True)
    with tempfile.TemporaryDirectory() as folder:
        build_sink_archive(archive := Path(folder, "sink.tar"))
        import_sink_image(settings.docker_host, archive, settings.sink_image)
    typer.echo(f"Docker has the image {settings.sink_image}")
