"""Under KVM the TSC counts on through a pause. A guest that keeps time with it would find its watchdogs overdue."""

from __future__ import annotations

import contextlib
from pathlib import Path

_SOURCES = "sys/devices/system/clocksource/clocksource0"
_REPLACED = "run/seamless-agent/clocksource"  # It outlasts the agent.
_STOP_WITH_THE_VM = ("kvm-clock", "hpet", "acpi_pm")


def leave_tsc(root: Path = Path("/")) -> None:
    current, available = root / _SOURCES / "current_clocksource", root / _SOURCES / "available_clocksource"
    if current.read_text().strip() == "tsc":
        offered = available.read_text().split()
        if other := next((name for name in _STOP_WITH_THE_VM if name in offered), None):
            (root / _REPLACED).parent.mkdir(parents=True, exist_ok=True)
            (root / _REPLACED).touch()
            current.write_text(other)


def return_to_tsc(root: Path = Path("/")) -> None:
    with contextlib.suppress(FileNotFoundError):
        (root / _REPLACED).stat()
        (root / _SOURCES / "current_clocksource").write_text("tsc")
        (root / _REPLACED).unlink()
