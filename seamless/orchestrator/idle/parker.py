"""Keep a watch on each VM that may park by itself. Each has a thread, so that none holds up another."""

import logging
import shlex
import threading
import time
from collections.abc import Callable

from seamless.network.knocks import HTTP_REQUEST
from seamless.orchestrator.idle.policy import PARKING_OFF
from seamless.orchestrator.idle.rounds import Purpose, Rest, Wake
from seamless.orchestrator.idle.visits import Monitor
from seamless.orchestrator.idle.watch import FIRST_REASON, Habits, IdleHost, Watch
from seamless.protocol.api import WakeReport
from seamless.protocol.errors import SeamlessError
from seamless.service.workers import Workers

_log = logging.getLogger(__name__)


class AutoParker:
    def __init__(self, host: IdleHost, interval: Callable[[], float], workers: Workers) -> None:
        self._workers = workers
        self._host = host
        self._interval = interval
        self._lock = threading.Lock()
        self._watches: dict[str, Watch] = {}
        self._habits: dict[str, Habits] = {}
        self._closed = False
        self._look_again = threading.Event()

    def start(self) -> None:
        self._workers.run("auto-parker", self._supervise)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            watches, self._watches = list(self._watches.values()), {}
        self._look_again.set()
        for watch in watches:
            watch.ended.set()

    def reason(self, name: str) -> str:
        """Why this running VM is not parked now. It may ask the guest who is using it."""
        watch = self._watches.get(name)
        if not (watch and watch.wake) and self._host.settings(name).idle_after_seconds is None:
            return PARKING_OFF.replace(" VM ", f" {shlex.quote(name)} ")
        return watch.explain() if watch else FIRST_REASON

    def outlook(self, name: str) -> tuple[str, int | None]:
        """The reason and, if only `observe_only` keeps the VM awake, what its park would free. Asks nobody."""
        watch = self._watches.get(name)
        return (watch.reason, watch.freeable_bytes) if watch else (PARKING_OFF, None)

    def monitors(self, name: str) -> list[Monitor]:
        habits = self._habits.get(name)
        return habits.visits.monitors(self._host.settings(name), time.monotonic()) if habits else []

    def advice(self, name: str) -> tuple[str, ...]:
        habits = self._habits.get(name)
        return habits.visits.advice(self._host.settings(name), time.monotonic()) if habits else ()

    def note_wake(self, name: str, report: WakeReport, wake: Wake) -> None:
        """Returns at once. Idle time counts from here, unless the wake was for no use."""
        settings = self._host.settings(name)
        with self._lock:
            habits = self._habits.setdefault(name, Habits())
            before, habits.rest = habits.rest or Rest(wake.at - wake.parked_seconds - wake.parking_seconds), None
            short_parks = before.short_parks + 1 if wake.parked_seconds < settings.short_park_seconds else 0
            parked_seconds, backoff = before.parked_seconds + wake.parked_seconds, habits.backoff_for(settings)
            habits.set_backoff(settings, backoff.after_wake(report, parked_seconds, settings))
            if wake.heard:
                habits.visits.note(wake.heard.inbound_flow(), wake.at, bool(HTTP_REQUEST.match(wake.heard.payload)))
            if watch := self._watches.pop(name, None):
                watch.ended.set()
            if wake.purpose:  # A caller is a setback only if it turns out to use the VM.
                kept = backoff if wake.purpose is Purpose.CALLER else None
                self._begin(name, wake, Rest(before.idle_since, parked_seconds, short_parks, kept))
        self._look_again.set()

    def idlest(self) -> list[str]:
        """The VMs that may be parked to make room, longest idle first. Asks no agent."""
        with self._lock:
            watches = dict(self._watches)
        spare = []
        for name in self._with_policy(self._host.running()):
            watch = watches.get(name)
            if watch and not watch.overdue_seconds() and (since := watch.spare_since) is not None:
                spare.append((since, name))
        return [name for _, name in sorted(spare) if not self._host.settings(name).observe_only]

    def _with_policy(self, running: list[str]) -> list[str]:
        names = []
        for name in running:
            try:
                if self._host.settings(name).idle_after_seconds is not None:
                    names.append(name)
            except SeamlessError as error:
                _log.warning("cannot read the policy of %s: %s", name, error)
        return names

    def _supervise(self) -> None:
        while not self._closed:
            try:
                self._watch(self._with_policy(self._host.running()))
            except Exception:  # Automatic parking must outlive a restart of libvirt.
                _log.exception("cannot list the VMs to watch")
            self._look_again.wait(self._interval())
            self._look_again.clear()

    def _watch(self, names: list[str]) -> None:
        with self._lock:
            for name, watch in list(self._watches.items()):
                if (name not in names and not watch.wake and not watch.is_acting) or watch.ended.is_set():
                    self._watches.pop(name).ended.set()
            for name in names:
                if name not in self._watches:
                    self._begin(name)

    def _begin(self, name: str, wake: Wake | None = None, rest: Rest | None = None) -> None:
        if not self._closed:
            watch = Watch(self._host, name, self._habits.setdefault(name, Habits()), self._interval, wake, rest)
            self._workers.start(f"idle-{name}", self._follow, watch)
            self._watches[name] = watch

    def _follow(self, watch: Watch) -> None:
        watch.follow()
        self._look_again.set()
