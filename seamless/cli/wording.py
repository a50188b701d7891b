"""The API's values as people read them."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from seamless.cli.output import table
from seamless.client import GatewayStatus, VmStatus, WakeReport

if TYPE_CHECKING:
    from rich.table import Table

NO_VMS = "There is no VM, or none that you own."
_MODES = {"copy": "a copy keeps its connections alive", "guard": "its traffic wakes the VM"}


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


def shown_state(status: VmStatus) -> str:
    return "squeezed" if status.is_squeezed else status.state


def total_saved(statuses: Sequence[VmStatus]) -> str:
    parked = sum(status.state == "parked" for status in statuses)
    line = f"{parked} of {len(statuses)} parked, {size(sum(status.freed_bytes for status in statuses))} saved"
    shared_bytes = max((status.shared_bytes for status in statuses), default=0)
    return f"{line}; keeping them reachable takes {size(shared_bytes)}" if parked and shared_bytes else line


def vm_table(statuses: Sequence[VmStatus]) -> "Table":
    notes = any(map(_note, statuses))
    rows = [
        (
            status.name,
            shown_state(status),
            size(status.memory_bytes),
            size(status.resident_bytes),
            size(status.freed_bytes) if status.freed_bytes else "-",
            "off" if status.idle_after_seconds is None else duration(status.idle_after_seconds),
            str(status.wakes),
            *[_note(status) or "-"] * notes,
            wake_summary(status.last_wake) if status.last_wake else "-",
        )
        for status in statuses
    ]
    headers = ("VM", "STATE", "MEMORY", "RESIDENT", "SAVED", "IDLE AFTER", "WAKES", *["NOTE"] * notes, "LAST WAKE")
    return table(headers, rows, numeric=headers[2:7])


def _note(status: VmStatus) -> str:
    return ", ".join(["observed"] * status.observed + ["cannot park"] * bool(status.obstacle))


def gateway_lines(gateways: Sequence[GatewayStatus]) -> list[str]:
    """Padded by hand: a park or a wake should not wait for rich to load."""
    labels = [" ".join((gateway.name, *gateway.ports)) for gateway in gateways]
    width = min(max(map(len, labels), default=0), 40)
    lines = [f"  {label:{width}}  {each.mode:5}  {each.reason}" for label, each in zip(labels, gateways, strict=True)]
    modes = {gateway.mode for gateway in gateways}
    legend = "; ".join(f"{mode}: {meaning}" for mode, meaning in _MODES.items() if mode in modes)
    return [f"Gateways, the programs that use the network ({legend}):", *lines] if lines else []


def caveat_lines(status: VmStatus) -> list[str]:
    return [] if status.is_squeezed else [f"Note: {caveat}." for caveat in status.caveats]
