"""The settings in effect, as the rest of the daemon sees them."""

from dataclasses import dataclass
from datetime import time
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from seamless.protocol.api import DEFAULT_SOCKET

KIB = 1 << 10
MIB = 1 << 20
HOUSEKEEPING = "@housekeeping"  # in skip_timers, stands for the patterns in idle/housekeeping.toml
BACKGROUND = "@background"  # in ignore_processes, stands for those in idle/background.toml


@dataclass(frozen=True)
class DaemonSettings:
    socket: Path = Path(DEFAULT_SOCKET)
    state_dir: Path = Path("/var/lib/seamless")  # the journal and the cached files
    run_dir: Path = Path("/run/seamless")  # on tmpfs: checkpoints and the tracer's socket
    libvirt_uri: str = "qemu:///system"
    docker_host: str = "unix:///var/run/docker.sock"
    ovs_run_dir: Path = Path("/run/openvswitch")
    sink_image: str = "seamless-sink:1"
    cgroup_parent: str = ""  # of the sinks; empty for Docker's own choice
    metrics_listen: str | None = "127.0.0.1:9477"
    log_level: str = "info"
    log_format: str = "text"  # or "json"
    max_concurrent_parks: int = 1
    memory_reserve_bytes: int = 512 * MIB  # what a wake must leave available on the host
    sample_interval_seconds: float = 5.0
    openflow_socket: Path | None = None  # of the OpenFlow app, if it runs under the operator's ryu-manager
    ssh_key: Path = Path("/etc/seamless/id_ed25519")  # the daemon's identity towards sink servers and fleet peers
    known_hosts: Path = Path("/etc/seamless/known_hosts")  # their verified keys


@dataclass(frozen=True)
class SinkServerSettings:
    socket: Path = Path("/run/seamless-sink/control.sock")
    state_dir: Path = Path("/var/lib/seamless-sink")
    run_dir: Path = Path("/run/seamless-sink")
    vxlan_port: int = 14789
    max_sinks: int = 200


@dataclass(frozen=True)
class FleetSettings:
    etcd: tuple[str, ...]  # URLs
    name: str
    address: str  # "[user@]host[:port]", at which peers reach this host over SSH
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    prefix: str = "/seamless"
    migration_uri: str | None = None  # with which peers reach this host's libvirtd; without one it takes no VM
    migration_address: str | None = None  # for the migration stream; without one it goes inside libvirt's connection
    hot_spots: bool = True


@dataclass(frozen=True)
class ProbeReply:
    """What a parked VM says to an ignored source on this TCP port. Without `http_status` it only accepts."""

    port: int
    http_status: int | None = None
    http_body: str = ""


@dataclass(frozen=True)
class VmSettings:
    owners: tuple[str, ...] = ()  # user names, and group names after an "@"
    strategy: str = "swap"  # or "ram", "disk"
    copies: str = "auto"  # "on", "off", or "auto": on unless the VM has a non-root owner
    sink_servers: tuple[str, ...] = ()  # each "[user@]host[:port]"
    copy_max_bytes: int = 64 * MIB  # of one gateway's own memory
    guard_processes: tuple[str, ...] = ()  # patterns of process or unit names that are never copied
    ignore_processes: tuple[str, ...] = (BACKGROUND,)  # those that neither keep the VM awake nor wake it
    copy_processes: tuple[str, ...] = ()  # exceptions to both
    hold_deadline_seconds: float = 5.0  # how long the checkpoint of one gateway may hold its packets
    resident_target_bytes: int = 52 * MIB  # the most that the `swap` strategy keeps of the paused VM
    idle_after_seconds: float | None = None
    observe_only: bool = False
    ignore_sources: tuple[IPv4Network | IPv6Network, ...] = ()
    probe_replies: tuple[ProbeReply, ...] = ()
    max_park_seconds: float | None = None
    awake_hours: tuple[tuple[time, time], ...] = ()  # in the host's time zone
    update_window: tuple[time, time] | None = (time(2), time(5))  # within it, each VM wakes once for its updates
    busy_cpu_percent: float = 10.0  # of one core
    busy_disk_bytes_per_second: int = 64 * KIB
    ignore_ports: tuple[int, ...] = (53, 67, 123, 547)  # DNS, DHCP, NTP, DHCPv6: exchanges that the guest starts
    keepalive_ports: tuple[int, ...] = (22,)  # where keep-alives may have any period
    keepalive_min_interval_seconds: float = 10.0  # their shortest period on other ports
    keepalive_max_bytes: int = 128  # of one segment's payload
    heartbeat_max_bytes: int | None = None  # the same for an editor's heartbeats on keepalive_ports
    skip_timers: tuple[str, ...] = (HOUSEKEEPING,)  # patterns of cron jobs and timers that a VM may sleep through
    wake_for: tuple[str, ...] = ()  # exceptions to skip_timers
    wake_lead_seconds: float = 15.0  # how long before due work a VM wakes
    short_park_seconds: float = 60.0  # a wake sooner than this is a flap
    backoff_max_seconds: float = 3600.0  # the most that flaps and failures add to idle_after
