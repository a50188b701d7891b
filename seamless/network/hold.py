"""The bounded buffer for a VM's packets while neither side may answer."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from seamless.network.diversion import Diversion
from seamless.network.frames import ACK, Flow, Kind, Packet

# Released in one burst, so it must fit a tap's queue of 1000 frames with room to spare.
MOST_FRAMES = 512
MOST_BYTES = 1 << 20
_LATE_CLOSE_SECONDS = 2  # A FIN may wait at the peer until the data before it has been acknowledged.


class Held(NamedTuple):
    nic: Diversion
    packet: Packet


@dataclass
class _Wait:
    key: str
    ack: int
    since: float
    until: float = math.inf


class Hold:
    """Packets wait under a key: the token of their copies, or None if they only wait for the VM."""

    def __init__(self) -> None:
        self._waiting: dict[str | None, list[Held]] = {}
        self._frames = self._bytes = 0
        self._unanswered: dict[Flow, _Wait] = {}  # of the connections whose data was last held for a copy
        self.dropped = 0

    def add(self, key: str | None, held: Held) -> None:
        size = len(held.packet.frame)
        if self._frames >= MOST_FRAMES or self._bytes + size > MOST_BYTES:
            self.dropped += 1
            return
        self._frames, self._bytes = self._frames + 1, self._bytes + size
        self._waiting.setdefault(key, []).append(held)
        if key and held.packet.length and held.packet.kind is Kind.TCP:
            self._unanswered.setdefault(held.packet.inbound_flow(), _Wait(key, held.packet.ack, time.monotonic()))

    def kept_waiting(self, close: Packet) -> float:
        """For how many seconds the peer that sends this FIN or RST had its data held."""
        wait, now = self._unanswered.get(close.inbound_flow()), time.monotonic()
        if not wait or now > wait.until + _LATE_CLOSE_SECONDS or (close.flags & ACK and close.ack != wait.ack):
            return 0
        return min(now, wait.until) - wait.since

    def take(self, key: str | None) -> list[Held]:
        taken = self._waiting.pop(key, [])
        for wait in (each for each in self._unanswered.values() if each.key == key):
            wait.until = min(wait.until, time.monotonic())
        self._frames -= len(taken)
        self._bytes -= sum(len(held.packet.frame) for held in taken)
        return taken

    def forget(self, flow: Flow) -> None:
        """The packets of a connection that ended before the VM had heard of it."""
        for held in self.take(None):
            if held.packet.inbound_flow() != flow:
                self.add(None, held)

    def peek(self, key: str | None) -> list[Held]:
        return self._waiting.get(key, [])

    def has(self, key: str | None) -> bool:
        return key in self._waiting

    def ports(self) -> set[int]:
        return {held.packet.destination_port for waiting in self._waiting.values() for held in waiting}
