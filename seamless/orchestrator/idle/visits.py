"""Recognise the monitors and scrapers among a VM's clients, by their fixed periods."""

import json
import math
from collections import OrderedDict
from dataclasses import dataclass
from itertools import pairwise

from seamless.config.file import describe
from seamless.config.quantities import show_duration
from seamless.config.settings import VmSettings
from seamless.network.frames import Flow

_VISITS = 4  # A keep-alive is known for what it is after three.
_APART_SECONDS = 2.0
_JITTER = 0.1
_MOST_PEERS, _MOST_ADVICE = 256, 3
_FORGOTTEN_PERIODS = 3


@dataclass(frozen=True)
class Monitor:
    peer: str
    port: int
    period_seconds: float
    speaks_http: bool

    @property
    def reply(self) -> str:
        """As an entry of `probe_replies`."""
        return f"{{ port = {self.port}{', http_status = 200' * self.speaks_http} }}"

    def describe(self) -> str:
        period = show_duration(round(self.period_seconds))
        return f"{self.peer} comes to port {self.port} every {period}, as a monitor does"


class Visits:
    """One for each VM, through all its parks. Times are those of `time.monotonic`."""

    def __init__(self) -> None:
        self._times: OrderedDict[tuple[str, int], tuple[float, ...]] = OrderedDict()
        self._http_ports: set[int] = set()

    def note(self, flow: Flow, at: float, is_http: bool) -> None:
        times = self._times.get(key := (flow.peer, flow.port), ())
        if not times or at - times[-1] > _APART_SECONDS:
            self._times[key] = (*times, at)[-_VISITS:]
            self._times.move_to_end(key)
        if is_http:
            self._http_ports.add(flow.port)
        if len(self._times) > _MOST_PEERS:
            self._times.popitem(last=False)

    def monitors(self, settings: VmSettings, now: float) -> list[Monitor]:
        """Those that are not yet ignored."""
        return [
            Monitor(peer, port, period, port in self._http_ports)
            for (peer, port), times in self._times.copy().items()
            if (period := _period(times)) and now - times[-1] < _FORGOTTEN_PERIODS * period
            if peer not in _ignored(settings)
        ]

    def advice(self, settings: VmSettings, now: float) -> tuple[str, ...]:
        return tuple(
            f"{each.describe()}. For the VM to stay parked and still answer it, set "
            f"ignore_sources = {json.dumps([*_ignored(settings), each.peer])} and probe_replies = [{each.reply}]"
            for each in self.monitors(settings, now)[:_MOST_ADVICE]
        )


def _ignored(settings: VmSettings) -> list[str]:
    return [each for each in describe(settings)["ignore_sources"].split(", ") if each != "none"]


def _period(times: tuple[float, ...]) -> float | None:
    gaps = [after - before for before, after in pairwise(times)]
    is_regular = len(times) == _VISITS and math.isclose(min(gaps), max(gaps), rel_tol=_JITTER, abs_tol=0.5)
    return sum(gaps) / len(gaps) if is_regular else None
