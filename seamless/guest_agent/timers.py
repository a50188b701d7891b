"""When the guest's systemd timers next elapse, in real time."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import pwd
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from seamless.guest_agent.real_time import Parks
from seamless.linux.programs import run
from seamless.linux.systemd import environment_for_children
from seamless.protocol.errors import SeamlessError

_log = logging.getLogger(__name__)
_PROPERTIES = "Id,Unit,SubState,NextElapseUSecRealtime,NextElapseUSecMonotonic,LastTriggerUSecMonotonic,TimersMonotonic"
_USERS_FOLDERS = (".config/systemd/user", ".local/share/systemd/user")
_TRIGGER = re.compile(r"^TimersMonotonic=\{ (\w+)=(.+?) ; next_elapse=(.+?) \}", re.MULTILINE)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")
_SPAN_PART = re.compile(r"([\d.]+)(y|month|w|d|h|min|ms|us|μs|s)")
_UNIT_SECONDS = {
    "y": 31557600,
    "month": 2629800,
    "w": 604800,
    "d": 86400,
    "h": 3600,
    "min": 60,
    "s": 1,
    "ms": 1e-3,
    "us": 1e-6,
    "μs": 1e-6,
}


@dataclass(frozen=True)
class Countdown:
    """One `On…Sec=` setting that has yet to elapse."""

    since: float  # on the monotonic clock
    seconds: float
    repeats: bool  # It counts from the unit's last run.


@dataclass(frozen=True)
class Timer:
    name: str
    unit: str  # what it starts
    calendar_at: float  # Unix time; infinite without `OnCalendar=`
    monotonic_at: float  # systemd's own deadline, its random delay included
    countdowns: tuple[Countdown, ...]
    recurs: bool
    user: str = ""  # whose manager has it, if not the system's
    running_since: float | None = None  # on the monotonic clock, unless it waits

    @property
    def full_name(self) -> str:
        return f"{self.user}/{self.name}" if self.user else self.name

    def systemd_in_seconds(self, wall: float, now: float) -> float:
        """Until systemd itself starts the unit, if the guest keeps running."""
        return min(self.calendar_at - wall, self.monotonic_at - now)

    def late_in_seconds(self, parks: Parks, now: float, started: float | None) -> float:
        """Until a countdown that a park has put back ends in real time. `started` is the agent's last such start."""
        ends = []
        for countdown in self.countdowns:
            since = max(countdown.since, started or 0.0) if countdown.repeats else countdown.since
            left = countdown.seconds - parks.seconds_since(since, now)
            served = not countdown.repeats and started is not None and left <= -parks.seconds_since(started, now)
            if parks.slept_since(since) and not served:
                ends.append(left)
        return min(ends, default=math.inf)

    def is_spent(self, parks: Parks, now: float) -> bool:
        """Whether all that it will ever do is due by now."""
        return not self.recurs and all(parks.seconds_since(each.since, now) >= each.seconds for each in self.countdowns)


def active_timers(root: Path = Path("/")) -> list[Timer]:
    show = ("show", f"--property={_PROPERTIES}", "*.timer")
    timers = parse_timers(_systemctl("", *show))
    for user in _users_with_timers(root):
        try:
            timers += parse_timers(_systemctl(user, *show), user)
        except (SeamlessError, KeyError) as error:  # One user's trouble must not keep a lease from being renewed.
            _log.warning("the timers of %s cannot be read: %s", user, error)
    return timers


def _users_with_timers(root: Path) -> Iterator[str]:
    """Asking a manager takes a while, so only those are asked that have a timer's file, apart from the packages'."""
    for manager in root.glob("run/user/*/systemd"):
        with contextlib.suppress(KeyError, ValueError, OSError):
            user = pwd.getpwuid(int(manager.parent.name))
            homes = (root / user.pw_dir.lstrip("/") / folder for folder in _USERS_FOLDERS)
            folders = (manager, root / "etc/systemd/user", *homes)
            files = itertools.chain(*(folder.glob(each) for folder in folders for each in ("*.timer", "*/*.timer")))
            if (manager / "private").is_socket() and any(files):
                yield user.pw_name


def start_units(user: str, *units: str) -> None:
    _systemctl(user, "start", "--no-block", "--", *units)


def stop_timer(timer: Timer) -> None:
    _systemctl(timer.user, "stop", "--no-block", "--", timer.name)


def parse_timers(shown: str, user: str = "") -> list[Timer]:
    """The timers that wait or whose units run, from the output of `systemctl show` in UTC."""
    timers = []
    for block in shown.split("\n\n"):
        values = dict(line.split("=", 1) for line in block.splitlines() if "=" in line)
        if values.get("SubState") not in ("waiting", "running"):
            continue
        last_trigger = span_seconds(values.get("LastTriggerUSecMonotonic", ""))
        calendar_at = _unix_time(values.get("NextElapseUSecRealtime", ""))
        recurs = calendar_at < math.inf
        countdowns = []
        for setting, span, elapse in _TRIGGER.findall(block):
            repeats = setting.startswith("OnUnit")
            recurs |= repeats
            if span_seconds(elapse) > last_trigger:
                countdowns.append(Countdown(span_seconds(elapse) - span_seconds(span), span_seconds(span), repeats))
        monotonic_at = span_seconds(values.get("NextElapseUSecMonotonic", "")) or math.inf
        if values["SubState"] == "running":
            timers.append(Timer(values["Id"], values["Unit"], math.inf, math.inf, (), recurs, user, last_trigger))
        else:
            timers.append(
                Timer(values["Id"], values["Unit"], calendar_at, monotonic_at, tuple(countdowns), recurs, user)
            )
    return timers


def _systemctl(user: str, *arguments: str) -> str:
    # systemd 247 cannot print Unix times, and the abbreviations of other zones are ambiguous.
    environment = {**environment_for_children(), "TZ": "UTC", "LC_ALL": "C"}
    if not user:
        return run("systemctl", *arguments, timeout=20, env=environment)
    account = pwd.getpwnam(user)
    environment["XDG_RUNTIME_DIR"] = f"/run/user/{account.pw_uid}"
    rights: dict[str, Any] = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": ()}
    return run("systemctl", "--user", *arguments, timeout=5, env=environment, **rights)


def span_seconds(span: str) -> float:
    """Of a span such as `2d 5h 14.136440s`; 0 for `infinity`, which also means that it is not set."""
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _SPAN_PART.findall(span))


def _unix_time(text: str) -> float:
    match = _TIMESTAMP.search(text)
    return datetime.fromisoformat(match[0]).replace(tzinfo=timezone.utc).timestamp() if match else math.inf
