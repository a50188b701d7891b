"""What a daemon asks of a sink server, beside the tracer's `Start`, `Export` and `Discard`.

A request whose answer is not named gets `Done`. The server itself sends `Pull`, `PullUpdate` and the tracer's `Notice`.
"""

from dataclasses import dataclass

from seamless.protocol.inventory import Interface
from seamless.protocol.state import MappedFile
from seamless.protocol.tracer import Notice
from seamless.sink.container import Sink
from seamless.sink.host import Restoration

SINK_SERVER_PROTOCOL = 1
LIMIT_BYTES = 256 << 20
# A sink that no daemon has claimed for this long is removed. It has been cut off from the network since its link ended.
LEASE_SECONDS = 600


@dataclass(frozen=True)
class Hello:
    """Answered by `Greeting`."""


@dataclass(frozen=True)
class Greeting:
    protocol: int
    vxlan_port: int
    cpu_flags: tuple[str, ...]
    takes_drafts: bool = False


@dataclass(frozen=True)
class Claim:
    """Renew the leases of a daemon's sinks and groups of copies. Answered by `Standing`."""

    sinks: tuple[Sink, ...]
    tokens: tuple[str, ...]


@dataclass(frozen=True)
class Standing:
    free_bytes: int
    free_places: int
    obstacle: str  # why every VM that has a sink here must wake
    gone: tuple[str, ...]  # the names and tokens that were claimed and do not exist
    notices: tuple[Notice, ...]


@dataclass(frozen=True)
class StartSink:
    """Answered by `Sink`."""

    name: str
    memory_bytes: int


@dataclass(frozen=True)
class OpenTunnel:
    sink: Sink
    interface: Interface
    vni: int
    server_address: str
    gate_address: str
    gate_port: int


@dataclass(frozen=True)
class TakeFile:
    errand: str
    vm_uuid: str
    file: MappedFile


@dataclass(frozen=True)
class Restore:
    errand: str
    job: Restoration


@dataclass(frozen=True)
class Pull:
    """Bytes that an errand needs from the guest. Answered by `Chunk`."""

    errand: str
    source: str
    offset: int
    length: int


@dataclass(frozen=True)
class PullUpdate:
    """The copies of an errand's draft are restored. Answered by `Update`."""

    errand: str


@dataclass(frozen=True)
class RemoveSink:
    name: str
