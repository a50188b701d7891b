"""Park the VMs that the policy finds idle. Each watched VM has a thread, so that none holds up another."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from seamless.config.quantities import about_size, show_duration
from seamless.config.settings import VmSettings
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.policy import PARKING_OFF, Decision
from seamless.orchestrator.idle.sampler import Guests, Sampler
from seamless.orchestrator.idle.updates import Refresh
from seamless.orchestrator.idle.upkeep import Rest
from seamless.protocol.api import WakeReport
from seamless.protocol.errors import RolledBack, SeamlessError
from seamless.protocol.text import printable
from seamless.service.workers import Workers

_SHORTEST_WAIT_SECONDS = 0.5
_SLOW_SAMPLE_SECONDS = 5.0
_TIDYING_SECONDS = 30.0  # the longest wait for a VM to be listed as running after a wake for upkeep
_TIDYING_POLL_SECONDS = 0.1
_UPKEEP_RETRIES = 3
_FIRST_REASON = "the watch for idleness has only just begun"
_log = logging.getLogger(__name__)


class IdleHost(Guests, Protocol):
    """What the parker needs of the daemon. It calls from many threads, and never while it holds a lock."""

    def running(self) -> list[str]: ...

    def settings(self, name: str) -> VmSettings: ...

    def freeable_bytes(self, name: str) -> int: ...

    def park(self, name: str, reason: str) -> None:
        """Returns when the VM is parked, or raises `SeamlessError`."""

    def event(self, name: str, kind: str, message: str) -> None: ...


@dataclass
class _Watch:
    """One VM from its start or wake to its park. Only its own thread writes the fields."""

    rest: Rest | None = None  # for as long as the short look after a wake for upkeep lasts
    retries: int = 0
    ended: threading.Event = field(default_factory=threading.Event)
    reason: str = _FIRST_REASON
    spare_since: float | None = None  # when it became idle, if it may be parked to make room
    sampling_since: float | None = None
    announced: bool = False  # this idle spell has had its "would_park"

    def overdue_seconds(self) -> float:
        """How long the present sample has taken, if that is too long to go by the previous one."""
        since = self.sampling_since
        seconds = 0.0 if since is None else time.monotonic() - since
        return seconds if seconds > _SLOW_SAMPLE_SECONDS else 0.0


class AutoParker:
    def __init__(self, host: IdleHost, interval: Callable[[], float], workers: Workers) -> None:
        self._workers = workers
        self._host = host
        self._interval = interval
        self._lock = threading.Lock()
        self._watches: dict[str, _Watch] = {}
        self._backoffs: dict[str, tuple[float | None, Backoff]] = {}  # each with the idle_after that earned it
        self._rests: dict[str, Rest] = {}  # of the VMs that it has parked
        self._upkept: dict[str, Rest] = {}  # of those that woke for upkeep and have no watch yet
        self._refreshes: dict[str, Refresh] = {}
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
        """Why this running VM is not parked now."""
        if self._host.settings(name).idle_after_seconds is None:
            return PARKING_OFF
        with self._lock:
            watch = self._watches.get(name)
        if watch is None:
            return _FIRST_REASON
        if seconds := watch.overdue_seconds():
            return f"cannot tell whether it is idle: its agent has not answered for {show_duration(round(seconds))}"
        return watch.reason

    def note_wake(self, name: str, report: WakeReport, parked_seconds: float) -> None:
        """Returns at once. Idle time counts from here, unless the wake was for upkeep."""
        settings, now = self._host.settings(name), time.monotonic()
        with self._lock:
            rest = self._rests.pop(name, Rest(now - parked_seconds))
            parked_seconds += rest.parked_seconds
            self._upkept.pop(name, None)
            if report.kind == "upkeep":
                self._upkept[name] = Rest(rest.idle_since, parked_seconds, now)
            backoff = self._backoff(name, settings).after_wake(report, parked_seconds, settings)
            self._backoffs[name] = settings.idle_after_seconds, backoff
            if watch := self._watches.pop(name, None):
                watch.ended.set()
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

    def _backoff(self, name: str, settings: VmSettings) -> Backoff:
        """A new idle_after starts with a clean slate."""
        idle_after_seconds, backoff = self._backoffs.get(name, (None, Backoff()))
        return backoff if idle_after_seconds == settings.idle_after_seconds else Backoff()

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
                self._watch(self._host.running())
            except Exception:  # Automatic parking must outlive a restart of libvirt.
                _log.exception("cannot list the VMs to watch")
            with self._lock:
                since = time.monotonic() - _TIDYING_SECONDS
                self._upkept = {name: rest for name, rest in self._upkept.items() if rest.woke_at > since}
                soon_seconds = _TIDYING_POLL_SECONDS if self._upkept else math.inf
            self._look_again.wait(min(self._interval(), soon_seconds))
            self._look_again.clear()

    def _watch(self, running: list[str]) -> None:
        """A VM that was parked by command has no policy, but parks again after upkeep like any other."""
        names = self._with_policy(running)
        with self._lock:
            names += (name for name in running if name in self._upkept and name not in names)
            for name, watch in list(self._watches.items()):
                if (name not in names and not watch.rest) or watch.ended.is_set():
                    self._watches.pop(name).ended.set()
            for name in names:
                if name not in self._watches and not self._closed:
                    watch = _Watch(self._upkept.pop(name, None))
                    self._workers.start(f"idle-{name}", self._follow, name, watch)
                    self._watches[name] = watch

    def _follow(self, name: str, watch: _Watch) -> None:
        with self._lock:
            sampler = Sampler(self._host, name, self._refreshes.setdefault(name, Refresh()))
        while not watch.ended.is_set():
            wait_seconds = self._interval()
            try:
                if watch.rest:
                    wait_seconds = self._step_after_upkeep(name, watch, watch.rest, sampler)
                else:
                    wait_seconds = min(wait_seconds, self._step(name, watch, sampler))
            except Exception as error:
                if not isinstance(error, SeamlessError):
                    _log.exception("cannot judge whether %s is idle", name)
                watch.reason, watch.spare_since = f"cannot tell whether it is idle: {printable(str(error))}", None
                watch.rest = None
                sampler.forget()
            watch.ended.wait(wait_seconds)
        sampler.forget()

    def _step(self, name: str, watch: _Watch, sampler: Sampler) -> float:
        """Returns the seconds after which the decision could change by time alone."""
        settings = self._host.settings(name)
        with self._lock:
            backoff = self._backoff(name, settings)
        watch.sampling_since = time.monotonic()
        try:
            activity, decision = sampler.assess(backoff, settings, not (settings.observe_only and watch.announced))
        finally:
            watch.sampling_since = None
        watch.spare_since = activity.idle_since if decision.quiet else None
        if not decision.park:
            watch.reason, watch.announced = decision.reason, False
            return max(_SHORTEST_WAIT_SECONDS, decision.wait_seconds)
        if settings.observe_only:
            self._announce(name, watch, decision)
        elif not watch.ended.is_set():
            self._park(name, watch, decision, settings, Rest(activity.idle_since))
        return self._interval()

    def _step_after_upkeep(self, name: str, watch: _Watch, rest: Rest, sampler: Sampler) -> float:
        settings = self._host.settings(name)
        decision = sampler.glance(rest, settings)
        watch.reason = decision.reason
        if decision.park and not watch.ended.is_set():
            self._park(name, watch, decision, settings, rest)
        elif decision.wait_seconds == math.inf:
            watch.rest = None
            return self._interval()
        return decision.wait_seconds

    def _announce(self, name: str, watch: _Watch, decision: Decision) -> None:
        watch.reason = f"it would be parked ({decision.reason}), but observe_only is set"
        if not watch.announced:
            freed = about_size(self._host.freeable_bytes(name))
            self._host.event(name, "would_park", f"would have parked ({decision.reason}) and freed about {freed}")
            watch.announced = True

    def _park(self, name: str, watch: _Watch, decision: Decision, settings: VmSettings, rest: Rest) -> None:
        watch.reason, watch.spare_since = f"it is being parked: {decision.reason}", None
        with self._lock:
            self._rests[name] = rest
        try:
            self._host.park(name, decision.reason)
        except Exception as error:
            if not isinstance(error, SeamlessError):
                _log.exception("cannot park %s", name)
            failure = printable(str(error))
            with self._lock:
                self._rests.pop(name, None)
                # The watch on the taps has stayed open, so the next look sees whatever turned this park round.
                if watch.rest and isinstance(error, RolledBack) and watch.retries < _UPKEEP_RETRIES:
                    watch.retries += 1
                    return
                backoff = self._backoff(name, settings).after_failure(failure, time.monotonic())
                self._backoffs[name] = settings.idle_after_seconds, backoff
        watch.ended.set()  # Even a failed park is load on the guest, so a new watch takes over.
        self._look_again.set()
