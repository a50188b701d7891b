"""What the guest has to do next, in real time, and catching up on it after a wake."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from seamless.guest_agent import cron, dhcp, other_jobs, timers
from seamless.guest_agent.emulation import fixed_addresses
from seamless.guest_agent.real_time import Park, Parks, recall, remember
from seamless.linux.address_lifetimes import ipv4_addresses
from seamless.protocol.errors import SeamlessError
from seamless.protocol.idle import REFRESH_UNITS, UPGRADE_UNITS, Due, Schedule

_SETTLE_SECONDS = 2.0  # The request that woke the VM comes first.
_RETRY_SECONDS = 30.0
_STARTING_SECONDS = 10.0  # for a unit that a timer has triggered to have a process
_DAY_SECONDS = 86400
_MAX_ENTRIES = 1000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Chores:
    """What the agent has done in place of the guest's own clocks."""

    started_at: dict[str, float] = field(default_factory=dict)  # by timer, on the monotonic clock
    leases: tuple[dhcp.Lease, ...] = ()


class Scheduler:
    """Its state lies in files, and so outlasts a restart of the agent but not a reboot."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._parks_file = root / "run/seamless-agent/parks"
        self._chores_file = root / "run/seamless-agent/chores"
        self._lock = threading.Lock()
        self.timer_units: frozenset[str] = frozenset()  # as last seen

    def record_park(self, slept_seconds: float) -> None:
        park = Park(time.monotonic(), max(0.0, slept_seconds))
        remember(recall(Parks, self._parks_file).adding(park), self._parks_file)

    def read(self) -> tuple[Schedule, float]:
        """The schedule, and the seconds until `do_chores` has something to do."""
        with self._lock:
            waiting, chores, parks = self._survey()
        wall, now = time.time(), time.monotonic()
        due = [*cron.cron_jobs(wall, self._root), *other_jobs.at_jobs(wall, self._root)]
        for timer in waiting:
            late = timer.late_in_seconds(parks, now, chores.started_at.get(timer.full_name))
            is_starting = timer.running_since is not None and now - timer.running_since < _STARTING_SECONDS
            seconds = 0 if is_starting else min(late, timer.systemd_in_seconds(wall, now))
            if seconds < math.inf:
                due.append(Due("timer", timer.full_name, max(0.0, seconds), unit=timer.unit))
        due += list(other_jobs.anacron_jobs(wall, due, self._root))
        for lease in chores.leases:
            seconds = 0 if lease.is_being_renewed(parks, now) else lease.due_in_seconds(parks, now)
            due.append(Due("dhcp", f"{lease.interface} {lease.address}", max(0.0, seconds)))
        due.sort(key=lambda each: each.in_seconds - each.lead_seconds)
        return Schedule(tuple(due[:_MAX_ENTRIES])), _next_chore_in_seconds(waiting, chores, parks)

    def do_chores(self) -> float:
        """Do what is due in real time only, and return the seconds until there is more."""
        with self._lock:
            waiting, chores, parks = self._survey()
            now = time.monotonic()
            leases, started_at = list(chores.leases), dict(chores.started_at)
            for position, lease in enumerate(leases):
                seconds = lease.ask_in_seconds(parks, now)
                if seconds is not None and seconds <= 0:
                    leases[position] = replace(lease, asked_at=now)
                    with _logged(f"renew the lease on {lease.interface}"):
                        dhcp.ask_to_renew(lease, self._root)
            for timer in waiting:
                if timer.late_in_seconds(parks, now, started_at.get(timer.full_name)) <= 0:
                    started_at[timer.full_name] = now
                    with _logged(f"start {timer.unit} for {timer.name}"):
                        timers.start_units(timer.user, timer.unit)
                        if timer.is_spent(parks, now):
                            timers.stop_timer(timer)
            chores = _Chores(started_at, tuple(leases))
            remember(chores, self._chores_file)
        return _next_chore_in_seconds(waiting, chores, parks)

    def start_updates(self) -> None:
        """Their timers have random delays of hours, which systemd draws anew whenever the clock is set."""
        with self._lock:
            _, _, parks = self._survey()
        units = [unit for unit in (*REFRESH_UNITS, *UPGRADE_UNITS) if unit in self.timer_units]
        if units and parks.parks and parks.seconds_since(parks.parks[-1].at, time.monotonic()) < _DAY_SECONDS:
            timers.start_units("", *units)  # An upgrade waits only for a refresh that was queued before it.

    def _survey(self) -> tuple[list[timers.Timer], _Chores, Parks]:
        waiting = timers.active_timers(self._root) if (self._root / "run/systemd/system").is_dir() else []
        self.timer_units = frozenset(timer.unit for timer in waiting)
        known = recall(_Chores, self._chores_file)
        chores = replace(known, leases=dhcp.current_leases(ipv4_addresses(), known.leases, self._root))
        if chores != known:
            remember(chores, self._chores_file)
        return waiting, chores, recall(Parks, self._parks_file)


def _next_chore_in_seconds(waiting: list[timers.Timer], chores: _Chores, parks: Parks) -> float:
    now = time.monotonic()
    starts = [timer.late_in_seconds(parks, now, chores.started_at.get(timer.full_name)) for timer in waiting]
    renewals = [lease.ask_in_seconds(parks, now) for lease in chores.leases]
    return min([*starts, *(seconds for seconds in renewals if seconds is not None)], default=math.inf)


@contextlib.contextmanager
def _logged(action: str) -> Iterator[None]:
    try:
        yield
    except (SeamlessError, OSError) as error:
        _log.warning("could not %s: %s", action, error)


class _Alarm:
    """Runs the chores in a thread of its own, at the earliest time that it was asked to."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._changed = threading.Condition()
        self._at = math.inf
        self._thread: threading.Thread | None = None

    def ring_within(self, seconds: float) -> None:
        with self._changed:
            self._at = min(self._at, time.monotonic() + seconds)
            self._changed.notify()
            if self._at < math.inf and (self._thread is None or not self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="catch-up", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while True:
            with self._changed:
                while time.monotonic() < self._at:
                    self._changed.wait(min(self._at - time.monotonic(), 86400))
                self._at = math.inf
            seconds = _RETRY_SECONDS
            with _logged("catch up after the wake"), fixed_addresses():
                cron.tell_the_time()
                seconds = self._scheduler.do_chores()
            self.ring_within(seconds)


_SCHEDULER = Scheduler()
_ALARM = _Alarm(_SCHEDULER)


def read_schedule() -> Schedule:
    """The next run of each cron job, systemd timer and lease renewal, soonest first.

    Raises `SeamlessError` if systemd does not answer: a partial schedule would let the VM sleep through a job.
    """
    schedule, next_chore_in_seconds = _SCHEDULER.read()
    _ALARM.ring_within(next_chore_in_seconds)  # A restarted agent learns of its chores here.
    return schedule


def timer_units() -> frozenset[str]:
    return _SCHEDULER.timer_units


def start_updates() -> None:
    _SCHEDULER.start_updates()


def catch_up(slept_seconds: float, for_work: bool = False) -> None:
    """Record a park that has just ended, and from now on do in real time what the guest's clocks would do late.

    Returns at once. The host wakes a VM shortly before its work is due, so a thread waits for that moment.

    Monotonic timers count parked time. When one is due the agent starts its unit, once however many periods
    have passed. That start re-arms `OnUnitActiveSec=` and `OnUnitInactiveSec=`. A timer with nothing left to do
    is stopped, or systemd would run its job a second time. Calendar timers follow the wall clock unaided.
    """
    with _logged("record the park"):
        _SCHEDULER.record_park(slept_seconds)
    _ALARM.ring_within(0 if for_work else _SETTLE_SECONDS)
