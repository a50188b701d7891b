"""The API's values as people read them."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from seamless.cli.output import table
from seamless.client import GatewayStatus, VmStatus, WakeReport

if TYPE_CHECKING:
    from rich.table import Table


def size(count_bytes: int) -> str:
    if abs(count_bytes) >= 10 << 30:
        return f"{count_bytes / (1 << 30):.1f} GiB"
    return f"{count_bytes / (1 << 20):.0f} MiB"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = ((minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "min"), (rest, "s"))
    return " ".join([f"{count} {unit}" for count, unit in parts if count][:2])


def moment(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).strftime("%Y-%m-%d %H:%M:%S")


def wake_summary(wake: WakeReport) -> str:
    return f"{wake.cause} ({duration(wake.seconds)})"


def total_saved(statuses: Sequence[VmStatus]) -> str:
    parked = sum(status.state == "parked" for status in statuses)
    line = f"{parked} of {len(statuses)} parked, {size(sum(status.saved_bytes for status in statuses))} saved"
    shared_bytes = max((status.shared_bytes for status in statuses), default=0)
    return f"{line}; the parked VMs share another {size(shared_bytes)}" if parked and shared_bytes else line


def vm_table(statuses: Sequence[VmStatus]) -> "Table":
    rows = [
        (
            status.name,
            "squeezed" if status.is_squeezed else status.state,
            size(status.memory_bytes),
            size(status.resident_bytes),
            size(status.saved_bytes) if status.saved_bytes else "-",
            "off" if status.idle_after_seconds is None else duration(status.idle_after_seconds),
            str(status.wakes),
            wake_summary(status.last_wake) if status.last_wake else "-",
        )
        for status in statuses
    ]
    headers = ("VM", "STATE", "MEMORY", "RESIDENT", "SAVED", "IDLE AFTER", "WAKES", "LAST WAKE")
    return table(headers, rows, numeric=headers[2:7])


def gateway_lines(gateways: Sequence[GatewayStatus]) -> list[str]:
    """Padded by hand: a park or a wake should not wait for rich to load."""
    labels = [" ".join((gateway.name, *gateway.ports)) for gateway in gateways]
    width = min(max(map(len, labels), default=0), 40)
    return [f"  {label:{width}}  {each.mode:5}  {each.reason}" for label, each in zip(labels, gateways, strict=True)]


def caveat_lines(status: VmStatus) -> list[str]:
    return [] if status.is_squeezed else [f"Note: {caveat}." for caveat in status.caveats]
