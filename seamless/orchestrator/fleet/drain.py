"""Empty this host for maintenance."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from seamless.orchestrator.fleet.membership import Standing
from seamless.orchestrator.fleet.mover import Mover
from seamless.protocol.api import Move, Progress
from seamless.protocol.errors import SeamlessError, UnknownVm

if TYPE_CHECKING:
    from seamless.orchestrator.daemon import Daemon


def move_all(daemon: "Daemon", mover: Mover, standing: Standing, progress: Callable[[Progress], None]) -> list[Move]:
    """Running VMs go first, which makes room for the wakes of the parked ones. Stopped VMs stay."""
    parked = daemon.cycle_states()
    moves = []
    for name in sorted(daemon.names(), key=lambda name: name in parked):
        with mover.turn:
            if move := _move(daemon, mover, standing, name, progress):
                moves.append(move)
    return moves


def _move(
    daemon: "Daemon", mover: Mover, standing: Standing, name: str, progress: Callable[[Progress], None]
) -> Move | None:
    try:
        if daemon.status(name).state == "stopped":
            return None
        if not standing.draining:
            return Move(name, problem="the drain was undone")
        return Move(name, mover.move(name, "its host is drained", lambda text: progress(Progress(name, "move", text))))
    except UnknownVm:
        return None
    except SeamlessError as error:
        return Move(name, problem=str(error))
