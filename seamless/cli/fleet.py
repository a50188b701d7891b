"""`seamless status --fleet` and `seamless drain`."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import typer

from seamless.cli.context import Json, client
from seamless.cli.output import print_error, print_json, say, show_progress
from seamless.cli.wording import NO_VMS, size
from seamless.client import FleetHost, SeamlessError
from seamless.protocol.text import printable


def show_fleet(as_json: bool) -> None:
    fleet = client().fleet()
    if as_json:
        print_json(fleet)
        return
    if fleet.hosts:
        counts = Counter(vm.host for vm in fleet.vms)
        hosts = [
            (host.name, _role(host), size(host.memory_bytes), size(host.room_bytes), str(counts[host.name]))
            for host in fleet.hosts
        ]
        _print_columns(("HOST", "STATE", "MEMORY", "ROOM", "VMS"), hosts, words=2)
        say("")
    if not fleet.vms:
        say(NO_VMS)
        return
    vms = [
        (vm.name, vm.host, vm.state, size(vm.memory_bytes), size(vm.resident_bytes), size(vm.freed_bytes))
        for vm in fleet.vms
    ]
    _print_columns(("VM", "HOST", "STATE", "MEMORY", "RESIDENT", "SAVED"), vms, words=3)
    parked = sum(vm.state == "parked" for vm in fleet.vms)
    say(f"{parked} of {len(fleet.vms)} parked, {size(sum(vm.freed_bytes for vm in fleet.vms))} saved")


def drain(
    host: Annotated[str, typer.Argument(metavar="HOST", help="Its name in `seamless status --fleet`.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let the host take VMs again.")] = False,
    as_json: Json = False,
) -> None:
    """Live-migrate a host's VMs to the rest of the fleet, and keep others from coming."""
    drained = client().drain(host, undo=undo, progress=None if as_json else show_progress)
    stayed = [move for move in drained.moves if move.destination is None]
    if as_json:
        print_json(drained)
    else:
        for move in drained.moves:
            if move.destination:
                say(f"{move.name} moved to {move.destination}.")
            else:
                print_error(SeamlessError(f"{move.name} stays on {host}: {move.problem}"), as_json=False)
        if drained.draining:
            left = f"still runs {len(stayed)} of its VMs" if stayed else "runs no VM"
            say(f"{host} {left}, and takes no new ones until `seamless drain {host} --undo`.")
        else:
            say(f"{host} is no longer draining.")
    if stayed:
        raise typer.Exit(1)


def _role(host: FleetHost) -> str:
    return "draining" if host.draining else "open" if host.takes_vms else "closed"


def _print_columns(headers: Sequence[str], rows: Sequence[Sequence[str]], words: int) -> None:
    """Padded by hand, as rich is too slow for a fleet's rows. The first `words` columns are text, the rest numbers."""
    lines = [headers, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(f"{{:{'<' if at < words else '>'}{width}}}" for at, width in enumerate(widths))
    print("\n".join(layout.format(*line) for line in lines), flush=True)
