"""Tell what a copy takes in from keep-alives. Anything else may be a write, which is lost if the sink is."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from seamless.network.frames import Flow, Kind, Packet
from seamless.network.lore import put

_MOST_FLOWS = 1000
_JITTER = 0.85
_MOST_JOINED = 16


@dataclass
class Intake:
    """One for each VM, so that what one park has learned of a connection serves the next."""

    _last: dict[Flow, tuple[float, int, int]] = field(default_factory=dict)  # when, the size, the sequence number

    def is_keepalive(self, packet: Packet, ports: Collection[int], most_bytes: int, least_seconds: float) -> bool:
        """On `ports` any small payload is one. Elsewhere it must repeat the size of the last one, after a silence."""
        flow, now = packet.inbound_flow(), time.monotonic()
        at, size, seq = self._last.get(flow, (-math.inf, 0, -1))
        is_on_ports = flow.port in ports or flow.peer_port in ports
        if packet.length > most_bytes:  # TCP joins the keep-alives that had to wait for an acknowledgement.
            return is_on_ports and size > 0 and packet.length in range(0, size * _MOST_JOINED + 1, size)
        put(self._last, flow, (now, packet.length, packet.seq), _MOST_FLOWS)
        is_resent = packet.kind is Kind.TCP and packet.seq == seq
        return is_on_ports or is_resent or (packet.length == size and now - at >= least_seconds * _JITTER)
