"""What the journal keeps. These are a stored format: a new field needs a default, and none may change its meaning."""

from dataclasses import dataclass, field

from seamless.hypervisor.machine import Hardware
from seamless.network.plan import Plan
from seamless.protocol.api import GatewayStatus, WakeReport
from seamless.protocol.inventory import Interface, Socket
from seamless.sink.container import Sink
from seamless.swap_suspend.cap import Cap
from seamless.swap_suspend.cpu_weight import CpuWeight


@dataclass(frozen=True)
class CopyGroup:
    """Processes that share sockets, and so are copied together."""

    token: str
    name: str
    pids: tuple[int, ...]
    sockets: tuple[Socket, ...]
    live: bool = False  # the copies may have spoken


@dataclass(frozen=True)
class ParkRecord:
    token: str
    strategy: str
    hardware: Hardware
    plan: Plan
    state: str = "parking"
    steps: tuple[str, ...] = ()  # begun, and not yet undone
    interfaces: tuple[Interface, ...] = ()  # of the guest, for the NICs that have addresses
    gateways: tuple[GatewayStatus, ...] = ()
    copy_obstacle: str = ""  # why the guest has no copies at all
    groups: tuple[CopyGroup, ...] = ()
    cap: Cap | None = None
    sink: Sink | None = None
    balloon_bytes: int = 0  # what it left to the guest before the park
    awake_bytes: int = 0  # what its cgroup was charged before the park
    swapped_bytes: int = 0  # and what was still in swap from earlier parks
    parked_at: float | None = None
    alarm_at: float | None = None
    alarm_cause: str = ""
    sink_server: str = ""  # empty for this host
    cpu_weight: CpuWeight | None = None

    @property
    def sink_name(self) -> str:
        return f"seamless-{self.token}"


@dataclass(frozen=True)
class History:
    wakes: int = 0
    last_wake: WakeReport | None = None
    gateways: tuple[GatewayStatus, ...] = ()  # at the last park
    park_phases: dict[str, float] = field(default_factory=dict)
