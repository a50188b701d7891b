"""What the daemon asks of the agent. A request whose answer is not named gets `Done`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seamless.protocol.state import Delta, Endpoint

AGENT_PROTOCOL = 1
CHANNEL_NAME = "org.seamless.agent.0"
READ_LIMIT_BYTES = 2 << 20
# A guest that runs this long with frozen gateways and no word from the daemon may thaw them. Since the release after
# the first, it does so only once the daemon has hung up, or has shown that it knows of no park.
ABANDONED_SECONDS = 60
UPDATE_LIMIT_BYTES = 4 << 20  # of the pages in an `Update`


@dataclass(frozen=True)
class Done:
    pass


def done(action: Callable[[Any], object]) -> Callable[[Any], Done]:
    """The handler of a request that has nothing to answer."""

    def handle(request: Any) -> Done:
        action(request)
        return Done()

    return handle


@dataclass(frozen=True)
class Hello:
    """Answered by `Greeting`."""


@dataclass(frozen=True)
class Greeting:
    protocol: int
    release: str


@dataclass(frozen=True)
class Discover:
    """Answered by `Inventory`."""


@dataclass(frozen=True)
class BeforePark:
    """Run the guest's hooks."""

    tsc_runs_on: bool = False  # through a pause, so that the guest must keep time with another clock until the wake


@dataclass(frozen=True)
class GetMemory:
    """Answered by `Memory`."""


@dataclass(frozen=True)
class Memory:
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class Read:
    """Answered by `Chunk`."""

    source: str
    offset: int
    length: int


@dataclass(frozen=True)
class Chunk:
    data: bytes


@dataclass(frozen=True)
class WarmUp:
    """Only for an agent that makes no drafts. It dumps with CRIU, which must first come back from the host's swap."""


@dataclass(frozen=True)
class Checkpoint:
    """Freeze the processes that hold these sockets, and describe them. Answered by `Snapshot`."""

    token: str
    pids: tuple[int, ...]
    inodes: tuple[int, ...]
    deadline_seconds: float
    stall_loopback: bool = False  # their connections to the guest's own servers carry heartbeats, which can wait


@dataclass(frozen=True)
class Draft(Checkpoint):
    """The same while the processes run on, and so without their vitals or their sockets' state."""


@dataclass(frozen=True)
class CatchUp:
    """Freeze the processes of the last draft. Answered by `Update`, or refused if they have changed too much."""

    token: str
    deadline_seconds: float


@dataclass(frozen=True)
class HandOver:
    """From now on the copies may speak, so the originals may not run without a graft."""

    token: str


@dataclass(frozen=True)
class ProbePeers:
    """Have each connection that is not frozen send a keep-alive probe, from which the gate learns its numbers."""


@dataclass(frozen=True)
class PrepareRehearsal:
    """Freeze a scratch process. Answered by a `Delta` that can be grafted into it."""

    token: str


@dataclass(frozen=True)
class Rehearse:
    """Touch the pages that the gateways and the kernel will need to serve a request."""


@dataclass(frozen=True)
class Confirm:
    """Answered by `Confirmation`."""


@dataclass(frozen=True)
class Keepalive:
    """The guest probes its connections to this peer. NAT in the guest may hide their own end from the gate."""

    peer: Endpoint
    idle_seconds: int


@dataclass(frozen=True)
class Confirmation:
    activity: str  # what happened since the checkpoint that the sink cannot see; empty if nothing did
    keepalives: tuple[Keepalive, ...] = ()  # of the connections that `ProbePeers` last found


@dataclass(frozen=True)
class SetClock:
    unix_ns: int


@dataclass(frozen=True)
class Graft:
    """Apply the delta and thaw. A token that is not frozen, after a reboot or a repeat, changes nothing."""

    token: str
    delta: Delta


@dataclass(frozen=True)
class Finish:
    """Tidy up after a wake, and run the guest's hooks."""

    slept_seconds: float
    for_work: bool = False  # It was woken for work of its own, which need not give way to a client.
