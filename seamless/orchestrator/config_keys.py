"""The keys of the configuration: the setting that each one stands for, and the kind of its value."""

import re
from dataclasses import dataclass

from seamless.orchestrator import config_values as values
from seamless.orchestrator.config_values import Value, choice, duration, list_of, or_off


@dataclass(frozen=True)
class Key:
    field: str
    value: Value


def key_name(field: str) -> str:
    """A key is its field's name without the unit, which the value carries instead."""
    return re.sub("_(bytes_per_second|bytes|seconds|percent)$", "", field)


def _keys(**fields: Value) -> dict[str, Key]:
    return {key_name(field): Key(field, value) for field, value in fields.items()}


DAEMON_KEYS = _keys(
    socket=values.PATH,
    state_dir=values.PATH,
    run_dir=values.PATH,
    libvirt_uri=values.URI,
    docker_host=values.URI,
    ovs_run_dir=values.PATH,
    sink_image=values.WORD,
    cgroup_parent=values.TEXT,
    metrics_listen=or_off(values.LISTEN_ADDRESS),
    log_level=choice("debug", "info", "warning", "error"),
    log_format=choice("text", "json"),
    max_concurrent_parks=values.COUNT,
    memory_reserve_bytes=values.SIZE,
    sample_interval_seconds=duration(least_seconds=0.1),
    openflow_socket=or_off(values.PATH),
    ssh_key=values.PATH,
    known_hosts=values.PATH,
)

SINK_SERVER_KEYS = _keys(
    socket=values.PATH,
    state_dir=values.PATH,
    run_dir=values.PATH,
    vxlan_port=values.PORT,
    max_sinks=values.COUNT,
)

FLEET_KEYS = _keys(
    etcd=list_of(values.ETCD_URL),
    ca=or_off(values.PATH),
    certificate=or_off(values.PATH),
    key=or_off(values.PATH),
    name=values.HOST_NAME,
    address=values.SSH_ADDRESS,
    prefix=values.KEY_PREFIX,
    migration_uri=or_off(values.URI),
    migration_address=or_off(values.HOST),
    hot_spots=values.BOOLEAN,
)

VM_KEYS = _keys(
    owners=list_of(values.OWNER),
    strategy=choice("swap", "ram", "disk"),
    copies=choice("auto", "on", "off"),
    sink_servers=list_of(values.SSH_ADDRESS),
    copy_max_bytes=values.SIZE,
    guard_processes=list_of(values.PATTERN),
    ignore_processes=list_of(values.IGNORE_PATTERN),
    copy_processes=list_of(values.PATTERN),
    hold_deadline_seconds=duration(least_seconds=0.001),
    resident_target_bytes=values.SIZE,
    idle_after_seconds=or_off(duration(least_seconds=1)),
    observe_only=values.BOOLEAN,
    ignore_sources=list_of(values.NETWORK),
    probe_replies=list_of(values.PROBE_REPLY),
    max_park_seconds=or_off(duration(least_seconds=1)),
    awake_hours=list_of(values.HOURS),
    update_window=or_off(values.HOURS),
    busy_cpu_percent=values.PERCENT,
    busy_disk_bytes_per_second=values.RATE,
    ignore_ports=list_of(values.PORT),
    keepalive_ports=list_of(values.PORT),
    keepalive_min_interval_seconds=duration(),
    keepalive_max_bytes=values.SIZE,
    heartbeat_max_bytes=or_off(values.SIZE),
    skip_timers=list_of(values.SKIP_PATTERN),
    wake_for=list_of(values.PATTERN),
    wake_lead_seconds=duration(),
    short_park_seconds=duration(),
    backoff_max_seconds=duration(),
)
