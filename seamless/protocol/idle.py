"""Agent messages about whether the guest is in use, and when it next has work to do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Optional

from seamless.protocol.inventory import Socket
from seamless.protocol.state import Endpoint

# Each of these runs only while it works, unlike unattended-upgrades.service and packagekit.service.
REFRESH_UNITS = ("apt-daily.service", "dnf-makecache.service", "dnf5-makecache.service")
UPGRADE_UNITS = (
    "apt-daily-upgrade.service",
    "dnf-automatic.service",
    "dnf-automatic-download.service",
    "dnf-automatic-install.service",
    "dnf5-automatic.service",
)


def first_match(patterns: Iterable[str], name: str, unit: str) -> str:
    """The first pattern for a process's name or its unit's, or "". A service may be named without its suffix."""
    names = [each for each in (name, unit) if each]
    for pattern in patterns:
        if f"{pattern}.service" == unit or any(pattern == each or fnmatchcase(each, pattern) for each in names):
            return pattern
    return ""


@dataclass(frozen=True)
class IgnoreRules:
    """Patterns of the processes and units whose work is no use of the guest."""

    patterns: tuple[str, ...] = ()
    exceptions: tuple[str, ...] = ()

    def match(self, name: str, unit: str) -> str:
        return "" if first_match(self.exceptions, name, unit) else first_match(self.patterns, name, unit)


NOTHING_IGNORED = IgnoreRules()


@dataclass(frozen=True)
class GetUsage:
    """Answered by `Usage`."""

    ignore: IgnoreRules = NOTHING_IGNORED


@dataclass(frozen=True)
class Job:
    """Work that is under way, and that may show no load because it waits."""

    what: str  # a noun phrase
    age_seconds: float  # in which the guest ran
    scheduled: bool = False  # by a timer, cron or `at`


@dataclass(frozen=True)
class Request:
    """A TCP connection on which the end that opened it spoke last."""

    port: int
    peer: Endpoint
    inbound: bool
    age_seconds: float


@dataclass(frozen=True)
class Usage:
    """Counters only ever grow, until the guest reboots."""

    cpu_busy_seconds: float  # without the agent's own, and without what is ignored
    disk_bytes: int  # likewise
    inhibitors: tuple[str, ...] = ()
    park_requested: bool = False
    login_idle_seconds: Optional[float] = None  # since any terminal had input or output; None without terminals
    ignored_sockets: tuple[Socket, ...] = ()  # of ignored processes, less their TCP listeners
    package_units: tuple[str, ...] = ()  # those of REFRESH_UNITS and UPGRADE_UNITS that are running
    jobs: Optional[tuple[Job, ...]] = None  # None from an agent that cannot tell
    jobs_ended: int = 0  # changes whenever a scheduled job may have ended
    requests: tuple[Request, ...] = ()  # that wait for their answers
    terminal: str = ""  # the one of `login_idle_seconds`, such as "pts/3"
    has_status_bar: bool = False  # tmux or the like is attached, and may redraw its terminal by itself
    session_seconds: Optional[float] = None  # since a login began or ended; None without logind
    is_from_outside: bool = False  # The guest has no agent, so waiting requests must be told from its frames.
    overdue_inhibitor: str = ""  # Only the host sets it, in place of inhibitors that have outlasted their bound.


@dataclass(frozen=True)
class Identify:
    """Who is behind a terminal, or else a port's traffic, or else the guest's load. Answered by `Identity`."""

    terminal: str = ""
    port: int = 0
    peer: Optional[Endpoint] = None


@dataclass(frozen=True)
class Identity:
    process: str = ""  # empty if there is none any more
    user: str = ""
    terminal: str = ""


@dataclass(frozen=True)
class StartUpdates:
    """Start the package jobs of the guest's timers, if it has lately been parked. Answered by `Done`."""


@dataclass(frozen=True)
class GetSchedule:
    """Answered by `Schedule`."""


@dataclass(frozen=True)
class Due:
    """The VM must run from `in_seconds - lead_seconds` on, for as long as the entry is reported as that near."""

    kind: str  # "cron", "at", "timer" or "dhcp"
    name: str  # "/etc/cron.d/backup: COMMAND", "apt-daily.timer" or "eth0 192.0.2.7"
    in_seconds: float  # of real time; 0 for what is due and has not started yet
    lead_seconds: float = 0.0  # how long the guest must have been running by then, for the job to start on time
    unit: str = ""  # that a timer starts


@dataclass(frozen=True)
class Schedule:
    due: tuple[Due, ...]
