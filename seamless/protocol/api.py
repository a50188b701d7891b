"""What the daemon's API returns, version 1. `seamless.client` exports these types."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional

API_VERSION = 1
_AS_SAVED = -1
DEFAULT_SOCKET = "/run/seamless/api.sock"
STRATEGIES = ("swap", "ram", "disk", "squeeze")
TENANT_POLICY_KEYS = (
    "idle_after",
    "observe_only",
    "max_park",
    "awake_hours",
    "ignore_sources",
    "strategy",
    "wake_for",
    "max_clock_lag",
)


def _settle_freed_bytes(vm: VmStatus | FleetVm) -> None:
    """The first release sends only `saved_bytes`."""
    if vm.freed_bytes == _AS_SAVED:
        object.__setattr__(vm, "freed_bytes", vm.saved_bytes)


@dataclass(frozen=True)
class GatewayStatus:
    name: str
    mode: str  # "copy" or "guard"
    reason: str
    pids: tuple[int, ...] = ()
    ports: tuple[str, ...] = ()  # such as "tcp/22"


@dataclass(frozen=True)
class WakeReport:
    cause: str  # a sentence that names the peer, port or call
    seconds: float  # from the trigger until what it was meant for could answer
    kind: str = "request"  # "request", "traffic", "copy", "timer", "upkeep", "failure" or "outside"
    at: float = 0.0  # Unix time
    phases: dict[str, float] = field(default_factory=dict)  # seconds


@dataclass(frozen=True)
class VmStatus:
    name: str
    state: str  # "running", "parking", "parked", "waking", "failed", or libvirt's own "stopped" and "paused"
    resident_bytes: int = 0  # the VM's cgroup plus its sink's
    wakes: int = 0
    last_wake: Optional[WakeReport] = None
    gateways: tuple[GatewayStatus, ...] = ()
    memory_bytes: int = 0  # the size of the VM
    saved_bytes: int = 0  # what it would cost with all its memory in RAM, less what it costs now
    sink_bytes: int = 0  # the sink's part of resident_bytes
    shared_bytes: int = 0  # the tracer, the sinks' container and the cached files, which serve all parked VMs
    strategy: Optional[str] = None  # With "squeeze", a parked VM runs on.
    parked_at: Optional[float] = None  # Unix time
    park_phases: dict[str, float] = field(default_factory=dict)  # seconds that each step of the last park took
    idle_after_seconds: Optional[float] = None
    shortfall_bytes: int = 0  # what the host would lack if all its VMs woke; only in the operator's list of all VMs
    sink_server: Optional[str] = None  # where its sink runs, if not on its host; only for the operator
    problem: str = ""  # what keeps its wake from ending, and what the daemon still tries or you can do
    guest: str = ""  # what ran in it at its last park: "agent", "qemu-guest-agent" or "none"
    caveats: tuple[str, ...] = ()  # what a park cannot do for such a guest, and what covers that
    outdated: bool = False  # Its QEMU's program has been replaced since it started.
    freed_bytes: int = _AS_SAVED  # the saving: `saved_bytes`, less what was in swap before any park
    observed: bool = False  # It has `observe_only`.
    obstacle: str = ""  # why it could not be parked when that was last checked

    def __post_init__(self) -> None:
        _settle_freed_bytes(self)

    @property
    def is_squeezed(self) -> bool:
        return self.state == "parked" and self.strategy == "squeeze"


@dataclass(frozen=True)
class Progress:
    vm: str
    step: str
    message: str


@dataclass(frozen=True)
class Event:
    at: float  # Unix time
    vm: str
    kind: str  # "parked", "woke", "turned_round", "park_failed", "guarded", "connections_lost", "would_park", ...
    message: str


@dataclass(frozen=True)
class Explanation:
    name: str
    state: str
    reason: str  # why the VM is in this state now
    last_wake: Optional[WakeReport] = None
    advice: tuple[str, ...] = ()  # sentences that end in the configuration that would keep it parked


@dataclass(frozen=True)
class Finding:
    """One of `seamless doctor`'s checks."""

    check: str
    level: str  # "ok", "warning" or "problem"
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class Policy:
    name: str
    overrides: dict[str, str]  # set with `seamless policy`
    effective: dict[str, str]  # the configuration, with the overrides applied
    warnings: tuple[Finding, ...] = ()
    sources: dict[str, str] = field(default_factory=dict)  # the table of each configured key, such as "[defaults]"


@dataclass(frozen=True)
class Unparked:
    """What `seamless wake --all --save` or `prepare-reboot` did with one VM."""

    name: str
    state: str  # "running", "saved" or "parked", unless there is a problem
    problem: str = ""


@dataclass(frozen=True)
class Upgraded:
    name: str
    message: str  # what was done
    moved: bool = False  # to the installed QEMU
    pause_seconds: float = 0.0  # of a VM that was running


@dataclass(frozen=True)
class Period:
    """What one VM, or all of a report's VMs together, did in a stretch of time. The rest of it they were stopped."""

    start: float  # Unix time
    seconds: float  # its length
    parked_seconds: float = 0.0  # paused, or on disk
    squeezed_seconds: float = 0.0
    awake_seconds: float = 0.0
    saved_byte_seconds: float = 0.0  # divided by `seconds`, the memory given back on average
    would_park_seconds: float = 0.0  # those of `awake_seconds` in which only `observe_only` kept it from parking
    would_save_byte_seconds: float = 0.0
    wakes: int = 0


@dataclass(frozen=True)
class Tally:
    what: str
    amount: float


@dataclass(frozen=True)
class VmReport:
    """The sums are those of its periods."""

    name: str
    host: str
    state: str  # now: as in `VmStatus`, or "squeezed"; "gone" for the sum of those that the host no longer has
    memory_bytes: int = 0
    observed: bool = False
    parked_seconds: float = 0.0
    squeezed_seconds: float = 0.0
    awake_seconds: float = 0.0
    saved_byte_seconds: float = 0.0
    would_park_seconds: float = 0.0
    would_save_byte_seconds: float = 0.0
    wakes: int = 0
    median_wake_seconds: float = 0.0  # to within a tenth
    slowest_wake_seconds: float = 0.0  # likewise
    woken_by: tuple[Tally, ...] = ()  # numbers of wakes, the most first, in whole days of UTC
    kept_awake_by: tuple[Tally, ...] = ()  # seconds, likewise
    advice: str = ""  # the one change that would help most, as a shell command; empty if there is none
    advice_reason: str = ""
    periods: tuple[Period, ...] = ()  # oldest first. Those with nothing on record are left out.


@dataclass(frozen=True)
class Report:
    since: float  # Unix time, of the first record if that is later than was asked for
    until: float
    vms: tuple[VmReport, ...]  # those that saved, or would have saved, the most first
    periods: tuple[Period, ...] = ()
    saved_bytes: int = 0  # on average
    would_save_bytes: int = 0  # on average, on top of that
    most_awake: int = 0  # the most VMs that were awake together; this and the next two only for the operator
    most_awake_bytes: int = 0  # the most memory that the VMs needed together
    more_vms: int = 0  # like these, that would fit beside that; 0 with less than a day on record
    problems: tuple[str, ...] = ()  # hosts of the fleet that did not answer


@dataclass(frozen=True)
class FleetHost:
    name: str
    address: str  # for SSH
    memory_bytes: int = 0
    room_bytes: int = 0  # available memory, less the reserve and what is promised; negative on a host that is short
    takes_vms: bool = False
    draining: bool = False


@dataclass(frozen=True)
class FleetVm:
    name: str
    host: str
    state: str
    memory_bytes: int = 0
    resident_bytes: int = 0
    saved_bytes: int = 0
    owners: tuple[str, ...] = ()
    freed_bytes: int = _AS_SAVED

    def __post_init__(self) -> None:
        _settle_freed_bytes(self)


@dataclass(frozen=True)
class FleetStatus:
    hosts: tuple[FleetHost, ...]  # none for a tenant
    vms: tuple[FleetVm, ...]


@dataclass(frozen=True)
class Move:
    name: str
    destination: Optional[str] = None
    problem: str = ""  # why it stayed


@dataclass(frozen=True)
class Drained:
    host: str
    draining: bool
    moves: tuple[Move, ...] = ()
