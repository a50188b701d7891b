"""Real time in a guest whose monotonic clock stops while it is parked."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from seamless.protocol import codec
from seamless.protocol.errors import BadMessage

T = TypeVar("T")
_MAX_PARKS = 512


@dataclass(frozen=True)
class Park:
    at: float  # on the monotonic clock
    slept_seconds: float


@dataclass(frozen=True)
class Parks:
    """The parks since the guest booted."""

    parks: tuple[Park, ...] = ()

    def slept_since(self, monotonic: float) -> float:
        return sum(park.slept_seconds for park in self.parks if park.at > monotonic)

    def seconds_since(self, monotonic: float, now: float) -> float:
        return now - monotonic + self.slept_since(monotonic)

    def adding(self, park: Park) -> Parks:
        parks = [*self.parks, park]
        if len(parks) > _MAX_PARKS:
            # Merging the two that lie closest together keeps the total, and blurs the least.
            first = min(range(_MAX_PARKS), key=lambda index: parks[index + 1].at - parks[index].at)
            second = parks.pop(first + 1)
            parks[first] = Park(parks[first].at, parks[first].slept_seconds + second.slept_seconds)
        return Parks(tuple(parks))


def recall(kind: type[T], path: Path) -> T:
    """What `remember` stored, or the type's defaults."""
    try:
        return codec.unpack(kind, path.read_bytes())
    except (FileNotFoundError, BadMessage):
        return kind()


def remember(value: object, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".new")
    draft.write_bytes(codec.pack(value))
    os.replace(draft, path)
