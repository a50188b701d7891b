"""Take the samples of one running VM, from its agent and its taps."""

import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from ipaddress import IPv4Network, IPv6Network
from typing import Protocol

from seamless.config.settings import VmSettings
from seamless.network.watch import Capture, Sighting, TrafficWatch
from seamless.orchestrator.idle.activity import Activity, Sample, latest, observe
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.policy import Agenda, Decision, decide
from seamless.orchestrator.idle.process_rules import ignore_rules
from seamless.orchestrator.idle.rounds import LOOK_SECONDS, Look, Rest, Wake, decide_in_round
from seamless.orchestrator.idle.traffic import TrafficJudge
from seamless.orchestrator.idle.updates import Refresh, update_turn
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.idle import IgnoreRules, Schedule, Usage

# Reading the schedule is work for the guest, so it is read only as a park draws near: once ahead, to learn of work
# that will be starting by then, and once at the last moment. Now and then it is read anyway, which teaches the agent
# which units are timers' jobs.
_LOOK_AHEAD_SECONDS = 30.0
_AGENDA_KEEPS_SECONDS, _AGENDA_MOST_SECONDS = 60.0, 600.0


class Guests(Protocol):
    """Methods may raise `SeamlessError`."""

    def taps(self, name: str) -> tuple[str, ...]: ...

    def usage(self, name: str, ignore: IgnoreRules) -> Usage: ...

    def overhear(self, name: str, sightings: Iterable[Sighting]) -> None: ...

    def schedule(self, name: str) -> Schedule: ...

    def start_updates(self, name: str) -> None: ...


class Sampler:
    def __init__(self, guests: Guests, name: str, refresh: Refresh, judge: TrafficJudge) -> None:
        self._guests = guests
        self._name = name
        self._refresh = refresh
        self._look: Look | None = None
        self._watches: list[TrafficWatch] = []
        self._watched: tuple[Sequence[str], Sequence[IPv4Network | IPv6Network]] | None = None
        self._judge = judge
        self._agenda = Agenda()
        self._activity: Activity | None = None

    def assess(self, backoff: Backoff, settings: VmSettings, final: bool) -> tuple[Activity, Decision]:
        """Take a sample and decide. With `final`, a decision to park rests on a schedule read this moment."""
        sample = self._sample(settings)
        activity = observe(self._activity, sample, settings) if self._activity else Activity(sample.at, sample)
        decision = self._decide(activity, backoff, settings)
        near = decision.wait_seconds <= _LOOK_AHEAD_SECONDS and (decision.quiet or decision.park)
        stale = sample.at - self._agenda.read_at > _AGENDA_KEEPS_SECONDS
        old = sample.at - self._agenda.read_at > _AGENDA_MOST_SECONDS and (decision.quiet or decision.squeeze)
        if (final and decision.park) or (near and stale and not decision.park) or old:
            self._agenda = self._agenda.updated(self._guests.schedule(self._name), time.monotonic())
            activity = replace(activity, sample=self._sample(settings))  # leaves out the load of that reading
            decision = self._decide(activity, backoff, settings)
        self._activity = activity
        return activity, decision

    def glance(self, wake: Wake, rest: Rest, settings: VmSettings) -> Decision:
        """Take a sample of a round. If that ends, `assess` counts idle time from its last use or its end."""
        sample = self._sample(settings, brief=True)
        if self._look is None:
            self._look = Look(sample, sample.at, load_since=sample.at)
            return Decision(False, f"it woke for {wake.purpose.value}, and parks again unless it is used", LOOK_SECONDS)
        look = self._look.then(sample, settings)
        if (decision := self._decide_in_round(look, wake, rest, settings)).park:
            self._agenda = Agenda().updated(self._guests.schedule(self._name), time.monotonic())
            look = replace(look, sample=self._sample(settings, brief=True))  # leaves out the load of that reading
            decision = self._decide_in_round(look, wake, rest, settings)
        self._look, self._activity = look, Activity(look.sample.at, look.sample)
        if use := look.use(wake):
            self._activity = Activity(rest.idle_since, look.sample, use)
        return decision

    def skip_load(self, settings: VmSettings) -> None:
        """Leave out what the guest has done since the last sample, as that was for a park or a squeeze."""
        self._look = None
        if self._activity:
            self._activity = replace(self._activity, sample=self._sample(settings), loads=())

    def watch_taps(self, settings: VmSettings) -> None:
        taps = self._guests.taps(self._name)
        if self._watched != (taps, settings.ignore_sources):
            self.forget()
            self._watches = [TrafficWatch(tap, settings.ignore_sources) for tap in taps]
            self._watched = taps, settings.ignore_sources

    def forget(self) -> None:
        """Close the watches. The next sample starts the count of idle time afresh."""
        for watch in self._watches:
            watch.close()
        self._watches, self._watched, self._activity, self._look = [], None, None, None

    def _decide(self, activity: Activity, backoff: Backoff, settings: VmSettings) -> Decision:
        return decide(activity, self._agenda, backoff, self._refresh.applied_to(settings), datetime.now(), self._name)

    def _decide_in_round(self, look: Look, wake: Wake, rest: Rest, settings: VmSettings) -> Decision:
        settings = replace(self._refresh.applied_to(settings), strategy=wake.strategy or settings.strategy)
        return decide_in_round(look, wake, rest, self._agenda, settings, datetime.now(), self._name)

    def _sample(self, settings: VmSettings, brief: bool = False) -> Sample:
        self.watch_taps(settings)
        usage = self._guests.usage(self._name, ignore_rules(self._refresh.applied_to(settings)))
        in_turn = bool((turn := update_turn(self._name, settings)) and turn.include(datetime.now()))
        self._refresh.follow(usage, in_turn)
        if in_turn and not self._refresh.is_started:
            with contextlib.suppress(Refused):  # With an older agent, its timers have the whole turn to fire.
                self._guests.start_updates(self._name)
                self._refresh.started_at = time.monotonic()
        return self._listen(usage, settings, brief)

    def missed_use(self, settings: VmSettings, brief: bool) -> str:
        """Of a VM that is being parked. Without an agent, only the watch has seen what came before the gate."""
        if not (self._activity and (last := self._activity.sample).usage.is_from_outside):
            return ""
        heard = self._listen(last.usage, settings, brief).traffic
        use = latest(heard.use, heard.own)
        return use.what if use and use.at > last.at else ""

    def _listen(self, usage: Usage, settings: VmSettings, brief: bool) -> Sample:
        captures = [watch.drain() for watch in self._watches]
        if problems := [capture.problem for capture in captures if capture.problem]:
            raise SeamlessError(f"its interface {problems[0]}")
        sightings = sorted((each for capture in captures for each in capture.sightings), key=lambda each: each.at)
        self._guests.overhear(self._name, sightings)
        merged = Capture(tuple(sightings), any(capture.overflowed for capture in captures))
        now = time.monotonic()
        return Sample(now, usage, self._judge.hear(merged, now, settings, usage, brief))
