"""Take the samples of one running VM, from its agent and its taps."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from ipaddress import IPv4Network, IPv6Network
from typing import Protocol

from seamless.config.settings import VmSettings
from seamless.network.watch import Capture, TrafficWatch
from seamless.orchestrator.idle.activity import Activity, Sample, observe
from seamless.orchestrator.idle.alarms import is_within
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.policy import Agenda, Decision, decide
from seamless.orchestrator.idle.process_rules import ignore_rules
from seamless.orchestrator.idle.traffic import TrafficJudge
from seamless.orchestrator.idle.updates import Refresh, update_turn
from seamless.orchestrator.idle.upkeep import LOOK_SECONDS, LOOKING, Look, Rest, decide_after_upkeep
from seamless.protocol.errors import SeamlessError
from seamless.protocol.idle import IgnoreRules, Schedule, Usage

# Reading the schedule is work for the guest, so it is read only as a park draws near: once ahead, to learn of work
# that will be starting by then, and once at the last moment.
_LOOK_AHEAD_SECONDS = 30.0
_AGENDA_KEEPS_SECONDS = 60.0


class Guests(Protocol):
    """Methods may raise `SeamlessError`."""

    def taps(self, name: str) -> tuple[str, ...]: ...

    def usage(self, name: str, ignore: IgnoreRules) -> Usage: ...

    def schedule(self, name: str) -> Schedule: ...


class Sampler:
    def __init__(self, guests: Guests, name: str, refresh: Refresh) -> None:
        self._guests = guests
        self._name = name
        self._refresh = refresh
        self._look: Look | None = None
        self._watches: list[TrafficWatch] = []
        self._watched: tuple[Sequence[str], Sequence[IPv4Network | IPv6Network]] | None = None
        self._judge = TrafficJudge()
        self._agenda = Agenda()
        self._activity: Activity | None = None

    def assess(self, backoff: Backoff, settings: VmSettings, final: bool) -> tuple[Activity, Decision]:
        """Take a sample and decide. With `final`, a decision to park rests on a schedule read this moment."""
        sample = self._sample(settings)
        activity = observe(self._activity, sample, settings) if self._activity else Activity(sample.at, sample)
        decision = self._decide(activity, backoff, settings)
        near = decision.wait_seconds <= _LOOK_AHEAD_SECONDS and (decision.quiet or decision.park)
        stale = sample.at - self._agenda.read_at > _AGENDA_KEEPS_SECONDS
        if (final and decision.park) or (near and stale and not decision.park):
            self._agenda = self._agenda.updated(self._guests.schedule(self._name), time.monotonic())
            activity = replace(activity, sample=self._sample(settings))  # leaves out the load of that reading
            decision = self._decide(activity, backoff, settings)
        self._activity = activity
        return activity, decision

    def glance(self, rest: Rest, settings: VmSettings) -> Decision:
        """Take a sample of the short look after a wake for upkeep. `assess` can go on from where this ends."""
        sample = self._sample(settings, brief=True)
        if self._look is None:
            self._look = Look(sample.at, sample, sample)
            return Decision(False, LOOKING, LOOK_SECONDS)
        self._look = look = Look(self._look.began_at, self._look.after, sample)
        decision = decide_after_upkeep(look, rest, self._refresh.applied_to(settings), datetime.now(), self._name)
        self._activity = Activity(rest.idle_since, sample, look.use(rest, settings))
        if decision.park:
            self._look = None  # If the park is turned round, its load is no part of the next look.
        return decision

    def forget(self) -> None:
        """Close the watches. The next sample starts the count of idle time afresh."""
        for watch in self._watches:
            watch.close()
        self._watches, self._watched, self._activity, self._look = [], None, None, None

    def _decide(self, activity: Activity, backoff: Backoff, settings: VmSettings) -> Decision:
        return decide(activity, self._agenda, backoff, self._refresh.applied_to(settings), datetime.now(), self._name)

    def _sample(self, settings: VmSettings, brief: bool = False) -> Sample:
        taps = self._guests.taps(self._name)
        if self._watched != (taps, settings.ignore_sources):
            self.forget()
            self._watches = [TrafficWatch(tap, settings.ignore_sources) for tap in taps]
            self._watched = taps, settings.ignore_sources
        usage = self._guests.usage(self._name, ignore_rules(self._refresh.applied_to(settings)))
        turn = update_turn(self._name, settings)
        self._refresh.follow(usage, turn is not None and is_within(*turn, datetime.now()))
        captures = [watch.drain() for watch in self._watches]
        if problems := [capture.problem for capture in captures if capture.problem]:
            raise SeamlessError(f"its interface {problems[0]}")
        sightings = sorted((each for capture in captures for each in capture.sightings), key=lambda each: each.at)
        merged = Capture(tuple(sightings), any(capture.overflowed for capture in captures))
        now = time.monotonic()
        return Sample(now, usage, self._judge.last_use(merged, now, settings, usage.ignored_sockets, brief))
