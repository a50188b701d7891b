"""Tell the keep-alives of a TCP connection from its use, by sizes and times alone, since payloads are encrypted.

A rhythm shows only after three beats, so a segment counts as use until later ones prove it a keep-alive.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from seamless.config.settings import VmSettings
from seamless.network.frames import Flow

_JITTER = 0.15  # of a period
EXCHANGE_GAP_SECONDS = 0.7  # more than a round trip, and less than the shortest period that SSH offers
_SSH_PORT = 22


class Segment(NamedTuple):
    at: float
    to_vm: bool
    size_bytes: int
    is_own: bool = False  # on a connection that the VM opened, or in an exchange that it began

    @property
    def shape(self) -> tuple[bool, int]:
        return self.to_vm, self.size_bytes


_Exchange = list[Segment]


def find_keepalives(segments: Sequence[Segment], flow: Flow, settings: VmSettings) -> set[Segment]:
    """The keep-alives among a connection's latest payloads, which are given oldest first."""
    exchanges = _exchanges(segments)
    if flow.port in settings.keepalive_ports or flow.peer_port in settings.keepalive_ports:
        answered = {segment for exchange in exchanges for segment in _questions_and_answers(exchange)}
        if segments and segments[-1].shape in {segment.shape for segment in answered}:
            answered.add(segments[-1])  # Its answer is still on the way.
        # An SSH server sends no keep-alive that wants no answer. Its lone segments are output, or a key's echo.
        candidates = [each for each in segments if each.to_vm or each in answered or flow.port != _SSH_PORT]
        found = {*_on_own_rhythm(candidates), *(answered & set(_after_usual_silence(exchanges)))}
    else:
        found = set(_in_slow_exchanges(exchanges, settings.keepalive_min_interval_seconds))
    return {segment for segment in found if segment.size_bytes <= settings.keepalive_max_bytes}


def _exchanges(segments: Sequence[Segment]) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    for segment in segments:
        if not exchanges or segment.at - exchanges[-1][-1].at > EXCHANGE_GAP_SECONDS:
            exchanges.append([])
        exchanges[-1].append(segment)
    return exchanges


def _alike(*periods: float) -> bool:
    return math.isclose(min(periods), max(periods), rel_tol=_JITTER)


def _in_slow_exchanges(exchanges: Sequence[_Exchange], least_seconds: float) -> Iterator[Segment]:
    """The same exchange three times, evenly spaced, with nothing in between. A parked VM could not begin one."""
    for first, second, third in zip(exchanges, exchanges[1:], exchanges[2:], strict=False):
        periods = second[0].at - first[0].at, third[0].at - second[0].at
        shapes = [[segment.shape for segment in exchange] for exchange in (first, second, third)]
        length = len(third) if third is exchanges[-1] else None  # The newest may not be over yet.
        same = shapes[0] == shapes[1] and shapes[1][:length] == shapes[2]
        if same and first[0].to_vm and _alike(*periods) and min(periods) >= least_seconds * (1 - _JITTER / 3):
            yield from first + second + third


def _on_own_rhythm(segments: Sequence[Segment]) -> Iterator[Segment]:
    """The same size and direction three times, evenly spaced, whatever the other end's timer sends in between."""
    by_shape = defaultdict(list)
    for segment in segments:
        by_shape[segment.shape].append(segment)
    for series in by_shape.values():
        for first, second, third in zip(series, series[1:], series[2:], strict=False):
            if _alike(second.at - first.at, third.at - second.at):
                yield from (first, second, third)


def _after_usual_silence(exchanges: Sequence[_Exchange]) -> Iterator[Segment]:
    """OpenSSH restarts its timer on any traffic, so two ends take turns at random, each after the same silence."""
    silences = [after[0].at - before[-1].at for before, after in pairwise(exchanges)]
    steady = [three[1] for three in zip(silences, silences[1:], silences[2:], strict=False) if _alike(*three)]
    counts = Counter(segment.shape for exchange in exchanges for segment in exchange)
    for silence, exchange in zip(silences, exchanges[1:], strict=True):
        if steady and _alike(silence, steady[-1]):
            yield from (segment for segment in exchange if counts[segment.shape] > 1)


def _questions_and_answers(exchange: _Exchange) -> Iterator[Segment]:
    """A keep-alive names itself, and so is longer than its answer."""
    unanswered: dict[bool, Segment] = {}
    for segment in exchange:
        question = unanswered.get(not segment.to_vm)
        if question and question.size_bytes > segment.size_bytes:
            yield from (unanswered.pop(question.to_vm), segment)
        else:
            unanswered[segment.to_vm] = segment
