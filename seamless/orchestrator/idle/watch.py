"""One VM from its start or wake to its park: sample it, and do what the policy decides."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from seamless.config.quantities import about_size, show_duration
from seamless.config.settings import VmSettings
from seamless.orchestrator.idle.activity import Use
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.policy import Decision
from seamless.orchestrator.idle.rounds import Purpose, Rest, Wake
from seamless.orchestrator.idle.sampler import Guests, Sampler
from seamless.orchestrator.idle.traffic import TrafficJudge
from seamless.orchestrator.idle.updates import Refresh
from seamless.orchestrator.idle.visits import Visits
from seamless.protocol.errors import RolledBack, SeamlessError
from seamless.protocol.idle import Identify, Identity
from seamless.protocol.text import printable

FIRST_REASON = "the watch for idleness has only just begun"
_SHORTEST_WAIT_SECONDS = 0.5
_SLOW_SAMPLE_SECONDS = 5.0
_TIDYING_POLL_SECONDS = 0.05
_ROUND_RETRIES = 3
_SQUEEZE_RETRY_SECONDS = _RECHECK_SECONDS = 600
_SQUEEZE, _FREES_NOTHING = "squeeze", "ram"
_log = logging.getLogger(__name__)


class IdleHost(Guests, Protocol):
    """What the parker needs of the daemon. It calls from many threads, and never while it holds a lock."""

    def running(self) -> list[str]:
        """Squeezed VMs too."""

    def settings(self, name: str) -> VmSettings: ...

    def freeable_bytes(self, name: str) -> int: ...

    def refusal(self, name: str, strategy: str) -> str:
        """Why a park with that strategy would be refused now."""

    def is_tidying(self, name: str) -> bool:
        """Whether it serves, and its last park is still being undone."""

    def wanted_at(self, name: str) -> float:
        """When somebody last asked for it to be awake, on the monotonic clock."""

    def identify(self, name: str, request: Identify) -> Identity: ...

    def park(self, name: str, reason: str, strategy: str = "", missed_use: Callable[[], str] = str) -> None:
        """Returns when the VM is parked, or raises `SeamlessError`. `missed_use` is asked once the gate is in place."""

    def squeezed_seconds(self, name: str) -> float | None: ...

    def end_squeeze(self, name: str, kind: str, cause: str) -> None:
        """Without a kind it counts as no wake."""

    def end_round(self, name: str) -> None:
        """It is not going to park again soon."""

    def event(self, name: str, kind: str, message: str) -> None: ...


@dataclass
class Habits:
    """What is known of a VM from one watch to the next."""

    rest: Rest | None = None  # while it is parked by a watch
    refresh: Refresh = field(default_factory=Refresh)
    visits: Visits = field(default_factory=Visits)
    _backoff: tuple[float | None, Backoff] = None, Backoff()  # with the idle_after that earned it

    def backoff_for(self, settings: VmSettings) -> Backoff:
        """A new idle_after starts with a clean slate."""
        idle_after_seconds, backoff = self._backoff
        return backoff if idle_after_seconds == settings.idle_after_seconds else Backoff()

    def set_backoff(self, settings: VmSettings, backoff: Backoff) -> None:
        self._backoff = settings.idle_after_seconds, backoff


class Watch:
    """Only its own thread writes its fields."""

    def __init__(
        self,
        host: IdleHost,
        name: str,
        habits: Habits,
        interval: Callable[[], float],
        wake: Wake | None,
        rest: Rest | None,
    ) -> None:
        self._host, self._name, self._habits, self._interval = host, name, habits, interval
        self.wake = wake  # for as long as the round that it began lasts
        self._rest = rest or Rest(time.monotonic())
        self.ended = threading.Event()
        self.is_acting = False
        self.spare_since: float | None = None  # when it became idle, if it may be parked to make room
        self._decision = Decision(False, FIRST_REASON)
        self._sampling_since: float | None = None
        self._retries, self._errors, self._squeeze_after = 0, 0, -math.inf
        self._announced = ""  # what this idle spell's "would_park" said would be done
        self._check_after = -math.inf
        self.freeable_bytes: int | None = None  # while only observe_only keeps it from being parked
        judge = TrafficJudge(habits.visits.note)
        if wake and wake.knock and wake.purpose is Purpose.CALLER:
            judge.expect(wake.knock)
        self._sampler = Sampler(host, name, habits.refresh, judge)

    def overdue_seconds(self) -> float:
        """How long the present sample has taken, if that is too long to go by the previous one."""
        since = self._sampling_since
        seconds = 0.0 if since is None else time.monotonic() - since
        return seconds if seconds > _SLOW_SAMPLE_SECONDS else 0.0

    @property
    def reason(self) -> str:
        """Unlike `explain`, it asks nobody."""
        return self._decision.reason

    def explain(self) -> str:
        if seconds := self.overdue_seconds():
            return f"cannot tell whether it is idle: its agent has not answered for {show_duration(round(seconds))}"
        return self._with_process(self._decision)

    def _with_process(self, decision: Decision) -> str:
        with contextlib.suppress(SeamlessError):  # An older agent cannot tell.
            if (use := decision.use) and use.who and (who := self._host.identify(self._name, use.who)).process:
                words = f"{who.process}, run by {who.user}" + (f" on {who.terminal}" if who.terminal else "")
                return decision.reason.replace(use.what, f"{use.what} ({printable(words)[:200]})", 1)
        return decision.reason

    def follow(self) -> None:
        while not self.ended.is_set():
            wait_seconds = self._interval()
            try:
                settings = self._host.settings(self._name)
                if self.wake:
                    wait_seconds = self._step_in_round(self.wake, settings)
                else:
                    wait_seconds = min(wait_seconds, self._step(settings))
            except Exception as error:
                if not isinstance(error, SeamlessError):
                    _log.exception("cannot judge whether %s is idle", self._name)
                self._decision = Decision(False, f"cannot tell whether it is idle: {printable(str(error))}")
                self.spare_since = self.freeable_bytes = None
                self._errors += 1
                if self._errors > _ROUND_RETRIES:
                    self._end_round()
                self._sampler.forget()
            else:
                self._errors = 0
            self.ended.wait(wait_seconds)
        self._sampler.forget()

    def _step(self, settings: VmSettings) -> float:
        """Returns the seconds after which the decision could change by time alone."""
        self._sampling_since = time.monotonic()
        try:
            is_final = not (settings.observe_only and self._announced) and settings.strategy != _SQUEEZE
            activity, decision = self._sampler.assess(self._habits.backoff_for(settings), settings, is_final)
        finally:
            self._sampling_since = None
        self.spare_since = activity.idle_since if decision.quiet else None
        if not settings.observe_only:
            self._announced, self.freeable_bytes = "", None
            self._act(decision, settings, settings.strategy, Rest(activity.idle_since), activity.last_use)
        elif decision.park or (decision.squeeze and settings.strategy != _FREES_NOTHING):
            self._announce(decision, settings)
        else:
            self._decision, self._announced, self.freeable_bytes = decision, "", None
        return self._interval() if decision.park else max(_SHORTEST_WAIT_SECONDS, decision.wait_seconds)

    def _step_in_round(self, wake: Wake, settings: VmSettings) -> float:
        if self._host.is_tidying(self._name):
            self._sampler.watch_taps(settings)
            return _TIDYING_POLL_SECONDS
        decision = self._sampler.glance(wake, self._rest, settings)
        if self._host.wanted_at(self._name) >= wake.at:
            decision = Decision(False, "it was asked to wake")
        if decision.park and self._rest.backoff:
            self._habits.set_backoff(settings, self._rest.backoff)
        self._act(decision, settings, wake.strategy or settings.strategy, self._rest, decision.use)
        if decision.wait_seconds < math.inf:
            return decision.wait_seconds
        self._end_round()
        return self._interval()

    def _end_round(self) -> None:
        if self.wake:
            self.wake = None
            with contextlib.suppress(SeamlessError):
                self._host.end_round(self._name)

    def _act(self, decision: Decision, settings: VmSettings, strategy: str, rest: Rest, use: Use | None) -> None:
        self._decision, squeezed_seconds = decision, self._host.squeezed_seconds(self._name)
        if self.ended.is_set():
            return
        if decision.park and strategy != _SQUEEZE:
            self._park(decision, settings, strategy, rest)
        elif squeezed_seconds is None:
            if (decision.park or decision.squeeze) and strategy != _FREES_NOTHING:
                self._squeeze(decision, settings)
        elif decision.hands_off:
            goes_on = self.wake and decision.wait_seconds < math.inf
            self._host.end_squeeze(self._name, "" if goes_on else "timer", decision.reason)
        elif use and use.at > time.monotonic() - squeezed_seconds:
            self._host.end_squeeze(self._name, "traffic", printable(use.what)[:500])

    def _announce(self, decision: Decision, settings: VmSettings) -> None:
        deed = "parked" if decision.park else "squeezed"
        if self._announced != deed:
            if time.monotonic() < self._check_after:
                return
            refusal = self._host.refusal(self._name, settings.strategy if decision.park else _SQUEEZE)
            self._sampler.skip_load(settings)
            if refusal:
                self._decision, self._check_after = Decision(False, refusal), time.monotonic() + _RECHECK_SECONDS
                self.freeable_bytes = None
                return
        self._decision = Decision(False, f"it would be {deed} ({decision.reason}), but observe_only is set")
        self.freeable_bytes = self._host.freeable_bytes(self._name)
        if self._announced != deed:
            freed = about_size(self.freeable_bytes)
            self._host.event(self._name, "would_park", f"would have {deed} ({decision.reason}) and freed about {freed}")
            self._announced = deed

    def _squeeze(self, decision: Decision, settings: VmSettings) -> None:
        """The watch goes on, to pause the VM once that is right."""
        if time.monotonic() < self._squeeze_after:
            return
        self.is_acting = True
        try:
            self._host.park(self._name, self._with_process(decision), _SQUEEZE)
        except SeamlessError:  # Its event says why.
            self._squeeze_after = time.monotonic() + _SQUEEZE_RETRY_SECONDS
        finally:
            self.is_acting = False
        self._sampler.skip_load(settings)

    def _park(self, decision: Decision, settings: VmSettings, strategy: str, rest: Rest) -> None:
        self._decision, self.spare_since = Decision(False, f"it is being parked: {decision.reason}"), None
        self._habits.rest = rest
        try:
            self._host.park(
                self._name, decision.reason, strategy, lambda: self._sampler.missed_use(settings, bool(self.wake))
            )
        except Exception as error:
            if not isinstance(error, SeamlessError):
                _log.exception("cannot park %s", self._name)
            self._habits.rest = None
            # The watch on the taps has stayed open, so the next look sees whatever turned this park round.
            if self.wake and isinstance(error, RolledBack) and self._retries < _ROUND_RETRIES:
                self._retries += 1
                self._sampler.skip_load(settings)
                return
            backoff = self._habits.backoff_for(settings).after_failure(printable(str(error)), time.monotonic())
            self._habits.set_backoff(settings, backoff)
            self._end_round()
        self.ended.set()  # Even a failed park is load on the guest, so a new watch takes over.
