"""Renew the DHCP leases of a parked guest that has no agent. Its clocks stand still, so it would not do so in time.

A guest renews when half its lease has passed on its own clock. The gate does so after a third, so that what is left at
any wake lasts until then. An IPv4 address that was not seen to be leased is tried too: a server ignores or refuses the
rest. For IPv6 nothing is guessed, as a server may then lease the address to the wrong DUID.
"""

import math
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol

from seamless.network import dhcp, dhcp6
from seamless.network.diversion import Diversion
from seamless.network.frames import Packet
from seamless.network.lore import Lore, Place, put

_FIRST_RETRY_SECONDS, _LONGEST_SECONDS = 4, 600
_SHORTEST_SECONDS = 10
_MOST_KNOWN, _MOST_GUESSES, _MOST_SENT = 16, 8, 64
_TRIES_BEFORE_ALARM = 5


class _Family(Protocol):
    """The modules `dhcp` and `dhcp6`."""

    SERIAL_BITS: int

    def renewal(self, link: bytes, lease: dhcp.Lease, serial: int) -> bytes: ...

    def answered_serial(self, packet: Packet) -> int | None: ...

    def granted_seconds(self, reply: Packet, lease: dhcp.Lease) -> int: ...

    def describe(self, lease: dhcp.Lease) -> str: ...


def _family(address: str) -> _Family:
    if ":" in address:
        return dhcp6
    return dhcp


class Renewals:
    def __init__(self, lore: Lore) -> None:
        self._lore = lore
        self._tries: Counter[Place] = Counter()  # since the last that succeeded
        self._sent: dict[tuple[_Family, int | None], tuple[Place, dhcp.Lease]] = {}  # by serial number

    def _leases(self, nic: Diversion) -> Iterator[tuple[Place, dhcp.Lease]]:
        mac, leases = nic.mac.hex(":"), self._lore.leases
        places = [each for each in self._lore.addresses if each[0].startswith(nic.mac)]
        known = [each for each in places if (mac, each[1]) in leases][:_MOST_KNOWN]
        yield from ((place, leases[mac, place[1]]) for place in known)
        if any(":" not in address for _, address in known):
            return
        for place in [each for each in places if ":" not in each[1]][:_MOST_GUESSES]:
            # Most clients send no identifier, or their MAC address. Some servers insist on the same.
            yield place, dhcp.Lease(mac, place[1], dhcp.identity(b"\1" + nic.mac) if self._tries[place] % 2 else "")

    def send_due(self, nics: Sequence[Diversion]) -> tuple[float, list[str]]:
        """Returns the seconds until it is to be called again, and the failures to tell of."""
        now, next_at, failures = time.monotonic(), math.inf, []
        for nic in nics:
            for place, lease in self._leases(nic):
                if self._lore.renew_at.get(place, now) <= now:
                    family = _family(lease.address)
                    if self._tries[place] == _TRIES_BEFORE_ALARM and lease in self._lore.leases.values():
                        leased = family.describe(lease)
                        failures.append(f"no DHCP server renews its lease of {leased}; the daemon keeps trying")
                    serial = secrets.randbits(family.SERIAL_BITS)
                    put(self._sent, (family, serial), (place, lease), _MOST_SENT)
                    nic.to_network(family.renewal(place[0], lease, serial))
                    seconds = min(_FIRST_RETRY_SECONDS << min(self._tries[place], 10), _LONGEST_SECONDS)
                    put(self._lore.renew_at, place, now + seconds)
                    self._tries[place] += 1
                next_at = min(next_at, self._lore.renew_at[place])
        return next_at - now, failures

    def takes(self, packet: Packet) -> bool:
        """Whether it answers a request of the gate's."""
        family = _family(packet.source)
        if not (self._sent and (sent := self._sent.get((family, family.answered_serial(packet))))):
            return False
        place, lease = sent
        if seconds := family.granted_seconds(packet, lease):
            if family is dhcp:  # It may have been a guess.
                self._lore.note_lease(lease)
            self._lore.renew_at[place] = time.monotonic() + max(seconds / 3, _SHORTEST_SECONDS)
            self._tries[place] = 0
        return True

    def is_at_risk(self, place: Place) -> bool:
        """Whether the guest has the address, and no server is known to keep it for the guest."""
        is_leased = (place[0][:6].hex(":"), place[1]) in self._lore.leases and not self._tries[place]
        return place in self._lore.addresses and not is_leased
