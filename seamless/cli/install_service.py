"""`seamless install-service`: run the daemon under systemd."""

import os
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

from seamless.cli.context import client
from seamless.cli.on_host import ConfigOption, host_config, refuse_remote
from seamless.cli.wake_all import parked_names
from seamless.protocol.errors import Refused, SeamlessError


def install_service(
    context: typer.Context,
    remove: Annotated[bool, typer.Option("--remove", help="Wake every VM, and remove the systemd units.")] = False,
    config: ConfigOption = None,
) -> None:
    """Install, enable and start the daemon's systemd units."""
    from seamless.install import host_units

    refuse_remote(context)
    if os.geteuid() != 0:
        raise Refused("only root can change the host's services; run this with sudo")
    settings = host_config(context, config).daemon
    if not remove:
        host_units.install_units(_program(), config.absolute() if config else None, settings.socket)
        typer.echo(f"{host_units.DAEMON_UNIT} is enabled and running. Next, run `seamless doctor`.")
        return
    if host_units.DAEMON_UNIT in host_units.installed_units():
        try:
            host_units.start_daemon()  # Only the daemon knows which VMs are parked, and can wake them.
            _wake_all()
        except SeamlessError as error:
            raise Refused(f"the units stay, because VMs may still be parked: {error}") from None
    host_units.remove_units()
    typer.echo(f"The units are removed. {settings.state_dir} and the configuration are left as they were.")


def _wake_all() -> None:
    daemon = client()
    for name in parked_names(daemon):
        daemon.wake(name)


def _program() -> Path:
    for candidate in (Path(sys.argv[0]), Path(sysconfig.get_path("scripts"), "seamless")):
        if candidate.name == "seamless" and candidate.is_file():
            return candidate.absolute()
    raise Refused("cannot tell where the `seamless` program is; run this command through that program")
