"""When the guest's systemd timers next elapse, in real time."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import pwd
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seamless.guest_agent.cron import names_in
from seamless.guest_agent.real_time import Parks
from seamless.linux import dbus, procfs
from seamless.linux.programs import run
from seamless.linux.systemd import environment_for_children
from seamless.protocol.errors import BadMessage, SeamlessError
from seamless.protocol.patience import Patience

_log = logging.getLogger(__name__)
_SYSTEM_SECONDS, _USER_SECONDS = 20, 5
_LIST = dbus.Method(
    b"org.freedesktop.systemd1.Manager",
    b"ListUnitsByPatterns",
    b"asas",
    dbus.strings(b"waiting", b"running"),
    dbus.strings(b"*.timer"),
)
_GET = dbus.Method(b"org.freedesktop.DBus.Properties", b"GetAll", b"s", dbus.string(b"org.freedesktop.systemd1.Timer"))
_NEVER = 2**64 - 1
_UNIT_NAME = re.compile(rb"[!-~]{0,255}")
_USERS_FOLDERS = (".config/systemd/user", ".local/share/systemd/user")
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
    """The timers that wait or whose units run."""
    timers = _ask(root / "run/systemd/private", os.geteuid())
    for user in _users_with_timers(root):
        try:
            timers += _ask(root / f"run/user/{user.pw_uid}/systemd/private", user.pw_uid, user.pw_name)
        except SeamlessError as error:  # One user's trouble must not keep a lease from being renewed.
            _log.warning("the timers of %s cannot be read: %s", user.pw_name, error)
    return timers


def _ask(path: Path, uid: int, user: str = "") -> list[Timer]:
    patience = Patience(_USER_SECONDS if user else _SYSTEM_SECONDS, lambda: procfs.is_at_work((1,)))
    with dbus.connect(path, uid, patience) as manager:
        (listed,) = manager.call(_LIST, [b"/org/freedesktop/systemd1"], b"a(ssssssouso)")
        units = dbus.structs(listed, "ssssssouso")  # The first is the unit's name, and the seventh its path.
        replies = manager.call(_GET, [unit[6] for unit in units], b"a{sv}")
        return [_timer(_unit_name(unit[0]), reply, user) for unit, reply in zip(units, replies)]


def _timer(name: str, properties: bytes, user: str) -> Timer:
    unit = _unit_name(dbus.property_of(properties, b"Unit", b"s"))
    calendar = dbus.property_of(properties, b"NextElapseUSecRealtime", b"t")
    monotonic = dbus.property_of(properties, b"NextElapseUSecMonotonic", b"t")
    last_trigger = _seconds(dbus.property_of(properties, b"LastTriggerUSecMonotonic", b"t"))
    calendar_at = _seconds(calendar) // 1 or math.inf
    recurs = calendar_at < math.inf
    countdowns = []
    for setting, span, elapse in dbus.property_of(properties, b"TimersMonotonic", b"a(stt)"):
        repeats = setting.startswith(b"OnUnit")
        recurs |= repeats
        if _seconds(elapse) > last_trigger:
            countdowns.append(Countdown(_seconds(elapse) - _seconds(span), _seconds(span), repeats))
    # The state in the list may be out of date by now. A timer that waits has 0 for a deadline that it lacks.
    if calendar == monotonic == _NEVER:
        return Timer(name, unit, math.inf, math.inf, (), recurs, user, last_trigger)
    return Timer(name, unit, calendar_at, _seconds(monotonic) or math.inf, tuple(countdowns), recurs, user)


def _seconds(microseconds: int) -> float:
    """0 for what is not set."""
    return 0 if microseconds == _NEVER else microseconds / 1e6


def _unit_name(name: bytes) -> str:
    if not _UNIT_NAME.fullmatch(name):
        raise BadMessage(f"{name[:40]!r} is no unit's name")
    return name.decode()


def _users_with_timers(root: Path) -> Iterator[pwd.struct_passwd]:
    """Those whose manager runs and who have a timer's file, apart from the packages'."""
    for uid in names_in(f"{root}/run/user"):
        with contextlib.suppress(KeyError, ValueError, OSError):
            user, manager = pwd.getpwuid(int(uid)), f"{root}/run/user/{uid}/systemd"
            homes = (f"{root}/{user.pw_dir}/{folder}" for folder in _USERS_FOLDERS)
            folders = (manager, f"{root}/etc/systemd/user", *homes)
            if os.path.lexists(f"{manager}/private") and any(map(_has_timer_file, folders)):
                yield user


def _has_timer_file(folder: str) -> bool:
    names = names_in(folder)
    below = (each for name in names for each in names_in(f"{folder}/{name}"))
    return any(name.endswith(".timer") for name in itertools.chain(names, below))


def start_units(user: str, *units: str) -> None:
    _systemctl(user, "start", "--no-block", "--", *units)


def stop_timer(timer: Timer) -> None:
    _systemctl(timer.user, "stop", "--no-block", "--", timer.name)


def _systemctl(user: str, *arguments: str) -> str:
    environment = {**environment_for_children(), "LC_ALL": "C"}
    if not user:
        return run("systemctl", *arguments, timeout=_SYSTEM_SECONDS, env=environment)
    account = pwd.getpwnam(user)
    environment["XDG_RUNTIME_DIR"] = f"/run/user/{account.pw_uid}"
    rights: dict[str, Any] = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": ()}
    return run("systemctl", "--user", *arguments, timeout=_USER_SECONDS, env=environment, **rights)


def span_seconds(span: str) -> float:
    """Of a span such as `2d 5h 14.136440s`; 0 for `infinity`, which also means that it is not set."""
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _SPAN_PART.findall(span))
