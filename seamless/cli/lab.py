"""`seamless lab`: a one-machine data centre."""

import enum
import os
import shlex
import sys
from typing import Annotated

import typer

from seamless.config.quantities import parse_duration
from seamless.lab import layout
from seamless.protocol.errors import Refused

app = typer.Typer(help="Run VMs, a daemon and a client host on this machine, in namespaces.", no_args_is_help=True)
_SHORTEST_LEASE_SECONDS = 120


class Network(enum.StrEnum):
    OVS = "ovs"
    BRIDGE = "bridge"


def _require_root() -> None:
    if os.geteuid():
        raise Refused("the lab makes namespaces, cgroups and swap, which needs root; run it with sudo")


def _require_lab() -> None:
    if not layout.SUPERVISOR_PID.exists():
        raise Refused("the lab is not up; run `seamless lab up`")


def _lease_seconds(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--lease") from None
    if seconds < _SHORTEST_LEASE_SECONDS:
        raise typer.BadParameter("dnsmasq gives no lease of less than 2 minutes", param_hint="--lease")
    return seconds


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@app.command()
def up(
    vms: Annotated[int, typer.Option(min=0, max=layout.MAX_VMS, metavar="N", help="How many VMs.")] = 1,
    memory: Annotated[int, typer.Option(min=192, metavar="MIB", help="Each VM's memory.")] = 1024,
    package: Annotated[list[str] | None, typer.Option(metavar="DEB", help="Install this in the guests too.")] = None,
    network: Annotated[
        Network, typer.Option(metavar="ovs|bridge", help="Open vSwitch or a Linux bridge.")
    ] = Network.OVS,
    debian: Annotated[int, typer.Option(min=12, max=13, metavar="N", help="The guests' release of Debian.")] = 13,
    hosts: Annotated[
        int, typer.Option(min=1, max=layout.MAX_HOSTS, metavar="N", help="How many hosts. The VMs start on host1.")
    ] = 1,
    lease: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Give the guests their addresses by DHCP, for this long.")
    ] = None,
) -> None:
    """Start a daemon, and VMs named vm1, vm2 and so on."""
    from seamless.lab.bring_up import bring_up

    lease_seconds = None if lease is None else _lease_seconds(lease)
    _require_root()
    bring_up(
        vms, memory, package or [], network.value, _say, {12: "bookworm", 13: "trixie"}[debian], hosts, lease_seconds
    )
    _say('The lab is up. Next: eval "$(seamless lab env)"; seamless park vm1')


@app.command()
def env(host: Annotated[int, typer.Argument(min=1, metavar="[N]", help="Which host.")] = 1) -> None:
    """Print the shell commands that point seamless and virsh at the lab."""
    _require_lab()
    if not layout.Host(host).supervisor_pid.exists():
        raise Refused(f"the lab has no host{host}; bring it up with `--hosts {host}`")
    for name, value in layout.environment(layout.Host(host)).items():
        print(f"export {name}={shlex.quote(value)}")


@app.command(context_settings={"allow_interspersed_args": False})
def client(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")]) -> None:
    """Run a command on the client host, where `ssh vm1` logs in as root."""
    from seamless.lab.network import become_client

    _require_root()
    _require_lab()
    try:
        become_client(command)
    except OSError as error:
        raise Refused(f"cannot run {command[0]} on the lab's client: {error.strerror}") from error


@app.command()
def down() -> None:
    """Remove all that `up` made, apart from cached images."""
    from seamless.lab.take_down import take_down

    _require_root()
    take_down()
    _say(f"The lab is down. Its images stay in {layout.CACHE}.")
