"""Empty this host for maintenance."""

from collections.abc import Callable

from seamless.orchestrator.fleet.membership import Membership
from seamless.orchestrator.fleet.mover import Mover
from seamless.orchestrator.vms.registry import Registry
from seamless.protocol.api import Move, Progress
from seamless.protocol.errors import SeamlessError, UnknownVm


def move_all(
    registry: Registry, mover: Mover, membership: Membership, progress: Callable[[Progress], None]
) -> list[Move]:
    """Running VMs go first, which makes room for the wakes of the parked ones. Stopped VMs stay."""
    moves = []
    for entry in sorted(registry.all(), key=lambda entry: bool(entry.lifecycle.cycle)):
        with mover.turn:
            if move := _move(registry, mover, membership, entry.vm.name, progress):
                moves.append(move)
    return moves


def _move(
    registry: Registry, mover: Mover, membership: Membership, name: str, progress: Callable[[Progress], None]
) -> Move | None:
    try:
        if registry.current(name).state == "stopped":
            return None
        if not membership.draining:
            return Move(name, problem="the drain was undone")
        return Move(name, mover.move(name, "its host is drained", lambda text: progress(Progress(name, "move", text))))
    except UnknownVm:
        return None
    except SeamlessError as error:
        return Move(name, problem=str(error))
