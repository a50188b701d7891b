"""Keep a DHCP server from offering a parked guest's address to another client, where its lease cannot be renewed.

A server pings an address before it offers it. The guest's firewall may drop that, and a guest on disk answers too late.
Nothing marks such a ping but that it follows a client's broadcast, so for a moment after one the gate answers.
It answers only neighbours on the link, to whom the guest shows through ARP all that a ping would.
"""

import math
import time

from seamless.network import dhcp, replies
from seamless.network.frames import Kind
from seamless.network.hold import Held
from seamless.network.lore import Place, put
from seamless.network.renewals import Renewals

_CHECK_SECONDS = 5.0


class Offers:
    def __init__(self, renewals: Renewals) -> None:
        self._renewals = renewals
        self._neighbours: dict[Place, None] = {}
        self._sought_at: dict[bytes, float] = {}  # when a client last looked for a server, by the VM's NIC

    def objection(self, held: Held) -> bytes | None:
        """Of each frame from the network. The answer, if it may be a server's check."""
        (nic, packet), now = held, time.monotonic()
        if packet.kind is Kind.NEIGHBOUR:
            put(self._neighbours, (nic.mac + packet.tags, packet.source), None)
        elif dhcp.is_discovery(packet):
            self._sought_at[nic.mac] = now
        is_check = packet.kind is Kind.PING and now - self._sought_at.get(nic.mac, -math.inf) < _CHECK_SECONDS
        if is_check and packet.frame[:6] == nic.mac and (nic.mac + packet.tags, packet.source) in self._neighbours:
            place = nic.mac + packet.tags, packet.destination
            return replies.ping_reply(packet) if ":" not in place[1] and self._renewals.is_at_risk(place) else None
        return None
