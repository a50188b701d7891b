"""Inhibitors that last until a time, and need no process.

The agent keeps them in a file, so they outlast a login and a restart of the agent, but not a reboot. They follow the
wall clock, which is the one that their end is shown in, and the only one that counts parked time.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path

from seamless.guest_agent.real_time import recall, remember
from seamless.guest_agent.times import moment
from seamless.protocol.errors import Refused

MOST_PER_USER = 8

_FILE = "run/seamless-agent/timed-inhibitors"


@dataclass(frozen=True)
class TimedInhibitor:
    uid: int
    user: str
    why: str
    until: float  # on the wall clock

    def describe(self) -> str:
        return f"{self.why or 'no reason given'} ({self.user}, until {moment(self.until)})"


@dataclass(frozen=True)
class _Stored:
    inhibitors: tuple[TimedInhibitor, ...] = ()


def in_force(root: Path) -> list[TimedInhibitor]:
    return [each for each in recall(_Stored, root / _FILE).inhibitors if each.until > time.time()]


def add(new: TimedInhibitor, root: Path) -> None:
    """It replaces the same user's with the same reason."""
    kept = [each for each in in_force(root) if (each.uid, each.why) != (new.uid, new.why)]
    if sum(each.uid == new.uid for each in kept) >= MOST_PER_USER:
        raise Refused(f"you have {MOST_PER_USER} timed inhibitors already; `seamless-agent inhibit --end` ends them")
    remember(_Stored((*kept, new)), root / _FILE)


def end(uid: int | None, why: str | None, root: Path) -> list[TimedInhibitor]:
    """Those of a user and with a reason, where None stands for any. Returns the ones that were ended."""
    current = in_force(root)
    ended = [each for each in current if uid in (None, each.uid) and why in (None, each.why)]
    if ended:
        remember(_Stored(tuple(each for each in current if each not in ended)), root / _FILE)
    return ended
