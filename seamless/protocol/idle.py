"""Agent messages about whether the guest is in use, and when it next has work to do."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GetUsage:
    """Answered by `Usage`."""


@dataclass(frozen=True)
class Usage:
    """Counters only ever grow, until the guest reboots."""

    cpu_busy_seconds: float  # without the agent's own
    disk_bytes: int
    inhibitors: tuple[str, ...] = ()
    park_requested: bool = False


@dataclass(frozen=True)
class GetSchedule:
    """Answered by `Schedule`."""


@dataclass(frozen=True)
class Due:
    kind: str  # "cron", "timer" or "dhcp"
    name: str
    in_seconds: float


@dataclass(frozen=True)
class Schedule:
    due: tuple[Due, ...]
