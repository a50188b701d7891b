"""Take the samples of one running VM, from its agent and its taps."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from ipaddress import IPv4Network, IPv6Network
from typing import Protocol

from seamless.network.watch import Capture, TrafficWatch
from seamless.orchestrator.idle.activity import Activity, Sample, observe
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.policy import Agenda, Decision, decide
from seamless.orchestrator.idle.traffic import TrafficJudge
from seamless.orchestrator.settings import VmSettings
from seamless.protocol.errors import SeamlessError
from seamless.protocol.idle import Schedule, Usage

# Reading the schedule is work for the guest, so it is read only as a park draws near: once ahead, to learn of work
# that will be starting by then, and once at the last moment.
_LOOK_AHEAD_SECONDS = 30.0
_AGENDA_KEEPS_SECONDS = 60.0


class Guests(Protocol):
    """Methods may raise `SeamlessError`."""

    def taps(self, name: str) -> tuple[str, ...]: ...

    def usage(self, name: str) -> Usage: ...

    def schedule(self, name: str) -> Schedule: ...


class Sampler:
    def __init__(self, guests: Guests, name: str) -> None:
        self._guests = guests
        self._name = name
        self._watches: list[TrafficWatch] = []
        self._watched: tuple[Sequence[str], Sequence[IPv4Network | IPv6Network]] | None = None
        self._judge = TrafficJudge()
        self._agenda = Agenda()
        self._activity: Activity | None = None

    def assess(self, backoff: Backoff, settings: VmSettings, final: bool) -> tuple[Activity, Decision]:
        """Take a sample and decide. With `final`, a decision to park rests on a schedule read this moment."""
        sample = self._sample(settings)
        activity = observe(self._activity, sample, settings) if self._activity else Activity(sample.at, sample)
        decision = decide(activity, self._agenda, backoff, settings, datetime.now())
        near = decision.wait_seconds <= _LOOK_AHEAD_SECONDS and (decision.quiet or decision.park)
        stale = sample.at - self._agenda.read_at > _AGENDA_KEEPS_SECONDS
        if (final and decision.park) or (near and stale and not decision.park):
            self._agenda = self._agenda.updated(self._guests.schedule(self._name), time.monotonic())
            activity = replace(activity, sample=self._sample(settings))  # leaves out the load of that reading
            decision = decide(activity, self._agenda, backoff, settings, datetime.now())
        self._activity = activity
        return activity, decision

    def forget(self) -> None:
        """Close the watches. The next sample starts the count of idle time afresh."""
        for watch in self._watches:
            watch.close()
        self._watches, self._watched, self._activity = [], None, None

    def _sample(self, settings: VmSettings) -> Sample:
        taps = self._guests.taps(self._name)
        if self._watched != (taps, settings.ignore_sources):
            self.forget()
            self._watches = [TrafficWatch(tap, settings.ignore_sources) for tap in taps]
            self._watched = taps, settings.ignore_sources
        usage = self._guests.usage(self._name)
        captures = [watch.drain() for watch in self._watches]
        if problems := [capture.problem for capture in captures if capture.problem]:
            raise SeamlessError(f"its interface {problems[0]}")
        sightings = sorted((each for capture in captures for each in capture.sightings), key=lambda each: each.at)
        merged = Capture(tuple(sightings), any(capture.overflowed for capture in captures))
        now = time.monotonic()
        return Sample(now, usage, self._judge.last_use(merged, now, settings))
