"""Every key of the configuration, with its kind, its default and its description.

A key is its field's name without the unit, which the value carries instead.
A test checks the tables of docs/reference/configuration.md against these declarations.
"""

from dataclasses import dataclass
from datetime import time
from pathlib import Path

from seamless.config import values as kind
from seamless.config.hours import Hours
from seamless.config.values import BACKGROUND, HOUSEKEEPING, Many, OrOff, Patterns
from seamless.protocol.api import DEFAULT_SOCKET

KIB = 1 << 10
MIB = 1 << 20
NIGHT = Hours(time(2), time(5))
RELOADABLE = ("log_level", "log_format", "max_concurrent_parks", "memory_reserve_bytes", "sample_interval_seconds")


@dataclass(frozen=True)
class DaemonSettings(kind.Table):
    socket: kind.AbsolutePath = Path(DEFAULT_SOCKET)
    "The API's unix socket"
    state_dir: kind.AbsolutePath = Path("/var/lib/seamless")
    "The journal, the cached files, and the RAM of VMs on disk"
    run_dir: kind.AbsolutePath = Path("/run/seamless")
    "Checkpoints and the tracer's socket. Keep it on tmpfs: checkpoints hold private keys"
    libvirt_uri: kind.Uri = "qemu:///system"
    "Where libvirt listens"
    docker_host: kind.Uri = "unix:///var/run/docker.sock"
    "Where Docker listens"
    ovs_run_dir: kind.AbsolutePath = Path("/run/openvswitch")
    "Open vSwitch's sockets: `db.sock`, each bridge's `.mgmt`, and `ovs-vswitchd.*.ctl`"
    sink_image: kind.Word = "seamless-sink:1"
    "The Docker image of the sinks"
    cgroup_parent: kind.Text = ""
    "The sinks' parent cgroup; empty leaves it to Docker"
    metrics_listen: OrOff[kind.ListenAddress] = "127.0.0.1:9477"
    "Where Prometheus metrics are served, or `off`"
    log_level: kind.LogLevel = "info"
    "`debug`, `info`, `warning` or `error`"
    log_format: kind.LogFormat = "text"
    "`text` or `json`"
    max_concurrent_parks: kind.Count = 1
    "How many VMs may be in the middle of a park. Others wait"
    memory_reserve_bytes: kind.Size = 512 * MIB
    "What a wake should leave available on the host. If it would not, [idle VMs are parked first](../operating.md#room)"
    sample_interval_seconds: kind.Interval = 5.0
    "How often a VM with `idle_after` is sampled"
    openflow_socket: OrOff[kind.AbsolutePath] = None
    "The unix socket of the OpenFlow app, if it runs under [your own `ryu-manager`](../fleet/ryu.md)"
    ssh_key: kind.AbsolutePath = Path("/etc/seamless/id_ed25519")
    "The private key with which the daemon logs in to sink servers and fleet peers"
    known_hosts: kind.AbsolutePath = Path("/etc/seamless/known_hosts")
    "Their host keys, in OpenSSH's format. Any other key is refused"


@dataclass(frozen=True)
class SinkServerSettings(kind.Table):
    socket: kind.AbsolutePath = Path("/run/seamless-sink/control.sock")
    "The control socket, which hosts reach over SSH"
    state_dir: kind.AbsolutePath = Path("/var/lib/seamless-sink")
    "The cached files"
    run_dir: kind.AbsolutePath = Path("/run/seamless-sink")
    "Checkpoints and the tracer's socket. Keep it on tmpfs"
    vxlan_port: kind.Port = 14789
    "The UDP port of the sinks' traffic"
    max_sinks: kind.Count = 200
    "The most sinks that it takes"


@dataclass(frozen=True)
class FleetSettings(kind.Table):
    etcd: Many[kind.EtcdUrl] = ()
    """Required. The members' URLs, such as `["https://etcd1.example:2379"]`. `http` is allowed only for loopback"""
    name: kind.HostName = ""
    "This host's name, which must be unique in the fleet. Without one, its hostname"
    address: kind.SshAddress = ""
    "`[user@]host[:port]`, at which peers reach this host over SSH. Without one, its name"
    ca: OrOff[kind.AbsolutePath] = None
    "The PEM file of the authority that signed etcd's certificate. Required for `https`"
    certificate: OrOff[kind.AbsolutePath] = None
    "The PEM file of this host's client certificate. Required for `https`"
    key: OrOff[kind.AbsolutePath] = None
    "The PEM file of that certificate's key. Required for `https`"
    prefix: kind.KeyPrefix = "/seamless"
    "The keys' prefix in etcd. Fleets with different prefixes can share one etcd"
    migration_uri: OrOff[kind.Uri] = None
    "The libvirt URI with which peers reach this host's libvirtd. Without one the host takes no VM"
    migration_address: OrOff[kind.Host] = None
    "The host to which arriving VMs' memory is sent, unencrypted. Without one it travels inside libvirt's connection"
    hot_spots: kind.Boolean = True
    "Move a VM away when its wake leaves this host short of memory"


@dataclass(frozen=True)
class VmSettings(kind.Table):
    owners: Many[kind.Owner] = ()
    "Users, and groups after an `@`, who may see and control the VM"
    locked: Many[kind.TenantKey] = ()
    "Keys that its owners may not override, such as `idle_after`. Their earlier changes of these are taken back"
    owner_overrides_last_seconds: OrOff[kind.Period] = None
    "How long an owner's change of the policy, their `keep-awake`, or an inhibitor in the guest may last"
    strategy: kind.StrategyName = "swap"
    "`swap`, `ram` (pause only), [`disk`](../disk.md) (no QEMU) or [`squeeze`](../choosing.md#how-deep) (never pause)"
    copies: kind.Copies = "auto"
    "Whether gateways are copied: `on`, `off` or `auto`. With `auto`, a tenant's VM needs a sink server for that"
    sink_servers: Many[kind.SshAddress] = ()
    "Machines that may run the VM's sink, each `[user@]host[:port]`. A VM's owner cannot set this"
    copy_max_bytes: kind.Size = 64 * MIB
    "A gateway with more memory of its own is guarded instead"
    guard_processes: Patterns[kind.Pattern] = ()
    "Patterns of process or unit names that are never copied"
    ignore_processes: Patterns[kind.ProcessPattern] = (BACKGROUND,)
    "Patterns of names that get no copy, and whose work is [not use](automatic-parking.md#rules-by-process-or-unit)"
    copy_processes: Patterns[kind.Pattern] = ()
    "Exceptions to `guard_processes` and `ignore_processes`"
    hold_deadline_seconds: kind.Deadline = 5.0
    "How long one gateway may stay frozen before its copy runs"
    resident_target_bytes: kind.Size = 52 * MIB
    "The most RAM that `swap` keeps, apart from page tables beyond 4 MiB; after an hour, 38% of it. Less slows wakes"
    idle_after_seconds: OrOff[kind.Period] = None
    "Park after this long without use"
    observe_only: kind.Boolean = False
    "Report a `would_park` event instead of parking. Without an `idle_after`, it assumes 15 minutes"
    ignore_sources: Many[kind.Network] = ()
    "Addresses and networks whose traffic neither keeps the VM awake nor wakes it"
    wake_sources: Many[kind.Network] = ()
    "The only addresses and networks whose new traffic may wake the VM. With none, any may"
    probe_replies: kind.Replies = ()
    "What the parked VM [answers](#values) to `ignore_sources`"
    max_park_seconds: OrOff[kind.Period] = None
    "Wake after this long"
    disk_after_seconds: OrOff[kind.Period] = None
    "Move a parked VM that has not run for this long [to disk](../disk.md#deepening-a-park), which frees its swap"
    max_clock_lag_seconds: OrOff[kind.Period] = 900.0
    "How far parks may put back the [clock](without-the-agent.md#the-clock) of a guest with neither agent"
    awake_hours: kind.ManyHours = ()
    """When the VM stays awake, such as `["Mon-Fri 08:00-18:00", "23:30-00:30"]`, in the host's time zone"""
    update_window: OrOff[kind.Hours] = NIGHT
    "The range of hours within which a parked VM wakes once for its updates, or `off`"
    busy_cpu_percent: kind.Percent = 10.0
    "Guest CPU load above this is use. `100%` is one core"
    busy_disk_bytes_per_second: kind.Rate = 64 * KIB
    "Disk reads and writes above this are use"
    ignore_ports: Many[kind.Port] = (53, 67, 123, 547)
    "Exchanges that the guest starts to these remote ports are not use. The defaults are DNS, DHCP, NTP and DHCPv6"
    keepalive_ports: Many[kind.Port] = (22,)
    "TCP ports, at either end, on which keep-alives may have any period"
    keepalive_min_interval_seconds: kind.Duration = 10.0
    "The shortest period of a keep-alive on other ports"
    keepalive_max_bytes: kind.Size = 128
    "The largest payload of a keep-alive"
    heartbeat_max_bytes: OrOff[kind.Size] = None
    "The largest [editor's heartbeat](automatic-parking.md#remote-editors) on `keepalive_ports`, such as `256 B`"
    skip_timers: Patterns[kind.TimerPattern] = (HOUSEKEEPING,)
    "Patterns of timers, their services and cron jobs that the VM may sleep through"
    wake_for: Patterns[kind.Pattern] = ()
    "Patterns that wake the VM although `skip_timers` matches them"
    wake_lead_seconds: kind.Duration = 1.0
    "How long before due work the VM wakes"
    short_park_seconds: kind.Duration = 60.0
    "A park that ends sooner counts towards backing off; a longer one resets the count"
    backoff_max_seconds: kind.Duration = 3600.0
    "The most that backing off adds to `idle_after`; `0` turns it off"
