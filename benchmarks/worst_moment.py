"""Send a request in the middle of a park, at one moment after another."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.contenders import Guest, Request
from seamless.protocol.errors import RolledBack

# In the other steps the VM runs, with its memory in place and nothing held.
_MOMENTS = (
    ("cap", 0.5),
    *(("copy", part) for part in (0.45, 0.6, 0.8, 0.9)),
    *(("rehearse", part) for part in (0.3, 0.6)),
    *(("trim", part) for part in (0.5, 0.8)),
)


def delays_ms(guest: Guest, request: Request) -> dict[str, int]:
    lengths = guest.api.status(guest.station.name).park_phases
    return {
        f"{step} {part:.0%}": round(_delay(guest, request, step, lengths[step] * part) * 1000)
        for step, part in _MOMENTS
    }


def _delay(guest: Guest, request: Request, step: str, after_seconds: float) -> float:
    began = threading.Event()

    def park() -> None:
        with contextlib.suppress(RolledBack):
            guest.api.park(guest.station.name, progress=lambda now: began.set() if now.step == step else None)

    with ThreadPoolExecutor(1) as pool:
        parking = pool.submit(park)
        began.wait(120)
        time.sleep(after_seconds)
        seconds = request()
        parking.result()
    guest.settle()
    return seconds
