"""What the journal keeps. These are a stored format: a new field needs a default, and none may change its meaning."""

from dataclasses import dataclass, field, replace

from seamless.hypervisor.machine import Hardware
from seamless.linux import procfs
from seamless.network.conversations import QuietConnection
from seamless.network.dhcp import Lease
from seamless.network.lore import Lessons
from seamless.network.plan import Plan
from seamless.protocol.api import GatewayStatus, WakeReport
from seamless.protocol.inventory import Interface, Socket
from seamless.protocol.peers import Terms
from seamless.sink.container import Sink
from seamless.swap_suspend.cap import Cap
from seamless.swap_suspend.cpu_weight import CpuWeight

_EARLIER_BOOT = "earlier"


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
    swapped_bytes: int = 0  # and what was still in swap, or in the file that it woke from
    parked_at: float | None = None
    alarm_at: float | None = None
    alarm_cause: str = ""
    sink_server: str = ""  # empty for this host
    cpu_weight: CpuWeight | None = None
    quiet: tuple[QuietConnection, ...] = ()
    trimmed_bytes: int = 0  # what its cgroup was charged at the end of the park
    keeps_least: bool = False  # It has been trimmed as a VM that has slept for long.
    problem: str = ""  # why its wake waits for the operator
    boot_id: str = ""  # of the host when the park began
    alarm_for_work: bool = False  # It parks again when that is over.
    rest_since: float | None = None  # when the first of the parks began that only rounds have come between
    guest: str = "agent"  # the kind
    leases: tuple[Lease, ...] = ()  # that the gate renews
    lessons: Lessons = field(default_factory=Lessons)
    others_swapped_bytes: int = 0  # the part of `swapped_bytes` that no park put there
    autostarts: bool = False  # libvirt's setting, which is withheld for a reboot

    @property
    def used_bytes(self) -> int:
        """An estimate of its saved state's size."""
        return min(self.awake_bytes + self.swapped_bytes, self.hardware.memory_bytes)

    @property
    def is_from_earlier_boot(self) -> bool:
        return self.boot_id == _EARLIER_BOOT

    def as_of_now(self) -> "ParkRecord":
        """Without what has ended with the host's last boot: processes and cgroups, whose numbers are used again."""
        if self.boot_id in ("", procfs.boot_id()):
            return self
        sink = self.sink if self.sink_server else None
        hardware = replace(self.hardware, pid=0)
        return replace(self, hardware=hardware, cap=None, cpu_weight=None, sink=sink, boot_id=_EARLIER_BOOT)

    @property
    def servers(self) -> list[object]:
        """What tells whether the pages of an earlier wake are still those that the next one needs."""
        return [each.pids if each.mode == "copy" else each.name for each in self.gateways]

    @property
    def sink_name(self) -> str:
        return f"seamless-{self.token}"


@dataclass(frozen=True)
class History:
    wakes: int = 0
    last_wake: WakeReport | None = None
    gateways: tuple[GatewayStatus, ...] = ()  # at the last park
    park_phases: dict[str, float] = field(default_factory=dict)
    guest: str = ""  # the kind, at the last park
    clock_lag_seconds: float = 0.0
    parked_pid: int = 0  # of its QEMU, at the last park
    others_swapped_bytes: int = 0  # as in that park's record
    terms: Terms = field(default_factory=Terms)


@dataclass(frozen=True)
class StoredEvent:
    at: float
    vm: str  # its name at the time; empty for the host
    kind: str
    message: str
    uuid: str = ""


@dataclass(frozen=True)
class Identity:
    name: str  # under which the VM's rows are stored
    later_settings: dict[str, str] = field(
        default_factory=dict
    )  # the part of its policy that would stop the first release


# These never change. A setting that is not among them is stored where the first release does not look.
_FIRST_STRATEGIES = ("swap", "ram", "disk")
_FIRST_KEYS = """
    owners strategy copies sink_servers copy_max guard_processes ignore_processes copy_processes hold_deadline
    resident_target idle_after observe_only ignore_sources probe_replies max_park awake_hours update_window busy_cpu
    busy_disk ignore_ports keepalive_ports keepalive_min_interval keepalive_max heartbeat_max skip_timers wake_for
    wake_lead short_park backoff_max
"""


def first_release_reads(key: str, value: str) -> bool:
    return key in _FIRST_KEYS.split() and (key != "strategy" or value.strip().lower() in _FIRST_STRATEGIES)
