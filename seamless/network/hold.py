"""The bounded buffer for a VM's packets while neither side may answer."""

import time
from typing import NamedTuple

from seamless.network.diversion import Diversion
from seamless.network.frames import Flow, Packet

# Released in one burst, so it must fit a tap's queue of 1000 frames with room to spare.
MOST_FRAMES = 512
MOST_BYTES = 1 << 20


class Held(NamedTuple):
    nic: Diversion
    packet: Packet


class Hold:
    """Packets wait under a key: the token of their copies, or None if they only wait for the VM."""

    def __init__(self) -> None:
        self._waiting: dict[str | None, list[Held]] = {}
        self._frames = self._bytes = 0
        self._data_since: dict[tuple[str | None, Flow], float] = {}
        self.dropped = 0

    def add(self, key: str | None, held: Held) -> None:
        size = len(held.packet.frame)
        if self._frames >= MOST_FRAMES or self._bytes + size > MOST_BYTES:
            self.dropped += 1
            return
        self._frames, self._bytes = self._frames + 1, self._bytes + size
        self._waiting.setdefault(key, []).append(held)
        if held.packet.length:
            self._data_since.setdefault((key, held.packet.inbound_flow()), time.monotonic())

    def kept_waiting(self, key: str, packet: Packet) -> float:
        """The seconds for which data of this packet's flow has been held."""
        return time.monotonic() - self._data_since.get((key, packet.inbound_flow()), time.monotonic())

    def take(self, key: str | None) -> list[Held]:
        taken = self._waiting.pop(key, [])
        self._data_since = {each: since for each, since in self._data_since.items() if each[0] != key}
        self._frames -= len(taken)
        self._bytes -= sum(len(held.packet.frame) for held in taken)
        return taken

    def has(self, key: str | None) -> bool:
        return key in self._waiting

    def ports(self) -> set[int]:
        return {held.packet.destination_port for waiting in self._waiting.values() for held in waiting}
