"""Tell a remote editor's heartbeats from its use.

They come from several timers at both ends, in varying sizes, and shift the times of SSH's own keep-alives. No one
rhythm describes that, so they are known by being small and sparse.
"""

from bisect import bisect_right
from collections.abc import Sequence

from seamless.config.settings import VmSettings
from seamless.network.frames import Flow
from seamless.orchestrator.idle.keepalives import Segment

_BURST_SECONDS = 0.25  # a question with its answer
_PERIOD_SECONDS = 5.0
_MOST_BURSTS = 8  # in one period: a heartbeat and a late answer from each end, and SSH's keep-alives between them


def carries_heartbeats(flow: Flow, settings: VmSettings) -> bool:
    ports = settings.keepalive_ports
    return settings.heartbeat_max_bytes is not None and (flow.port in ports or flow.peer_port in ports)


def find_heartbeats(segments: Sequence[Segment], flow: Flow, settings: VmSettings) -> set[Segment]:
    """The heartbeats among a connection's latest payloads, which are given oldest first."""
    if not carries_heartbeats(flow, settings):
        return set()
    bursts: list[float] = []
    found = set()
    for segment in segments:
        if not bursts or segment.at - bursts[-1] > _BURST_SECONDS:
            bursts.append(segment.at)
        sparse = len(bursts) - bisect_right(bursts, segment.at - _PERIOD_SECONDS) <= _MOST_BURSTS
        if sparse and segment.size_bytes <= (settings.heartbeat_max_bytes or 0):
            found.add(segment)
    return found
