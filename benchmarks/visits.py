"""A seeded schedule of visits, and a client that keeps to it however slow the replies are."""

import random
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from seamless.lab.layout import Station
from seamless.protocol.errors import SeamlessError

SEED = 1
PERIOD_SECONDS = 60
DEADLINE_SECONDS = 10.0


@dataclass(frozen=True)
class Visit:
    at_seconds: float
    station: Station
    piece: int  # of the guest's data


def schedule(stations: Iterable[Station], periods: int, pieces: int, step: int) -> list[Visit]:
    """Each VM is visited at one random moment of every period, which does not depend on the other VMs."""
    visits = []
    for station in stations:
        chance = random.Random(f"{SEED} {step} {station.name}")
        for period in range(periods):
            visits.append(Visit((period + chance.random()) * PERIOD_SECONDS, station, chance.randrange(pieces)))
    return sorted(visits, key=lambda visit: visit.at_seconds)


def attempt(request: Callable[[Visit], float], visit: Visit) -> float | None:
    """The seconds until the reply, or None if it was wrong, late or missing."""
    try:
        seconds = request(visit)
    except (OSError, SeamlessError):
        return None
    return seconds if seconds <= DEADLINE_SECONDS else None


def pay(visits: Sequence[Visit], request: Callable[[Visit], float]) -> list[float | None]:
    started, replies = time.monotonic(), []
    with ThreadPoolExecutor(len(visits)) as pool:
        for visit in visits:
            time.sleep(max(0, started + visit.at_seconds - time.monotonic()))
            replies.append(pool.submit(attempt, request, visit))
    return [reply.result() for reply in replies]
