"""Renew the DHCP leases of a parked guest that has no agent. Its clocks stand still, so it would not do so in time.

A guest renews when half its lease has passed on its own clock. The gate does so after a third, so that what is left at
any wake lasts until then. An address that was not seen to be leased is tried too: a server ignores or refuses the rest.
"""

import math
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from seamless.network import dhcp
from seamless.network.diversion import Diversion
from seamless.network.frames import Packet
from seamless.network.lore import Lore, Place, put

_FIRST_RETRY_SECONDS, _LONGEST_SECONDS = 4, 600
_SHORTEST_SECONDS = 10
_MOST_ADDRESSES = 8
_TRIES_BEFORE_ALARM = 5


class Renewals:
    def __init__(self, lore: Lore) -> None:
        self._lore = lore
        self._tries: Counter[Place] = Counter()  # since the last that succeeded
        self._sent: dict[int, tuple[Place, dhcp.Lease]] = {}  # by serial number

    def _leases(self, nic: Diversion) -> Iterator[tuple[Place, dhcp.Lease]]:
        mac, leases = nic.mac.hex(":"), self._lore.leases
        places = [each for each in self._lore.addresses if each[0].startswith(nic.mac) and ":" not in each[1]]
        known = [each for each in places if (mac, each[1]) in leases]
        for place in (known or places)[:_MOST_ADDRESSES]:
            # Most clients send no identifier, or their MAC address. Some servers insist on the same.
            guess = dhcp.Lease(mac, place[1], dhcp.identity(b"\1" + nic.mac) if self._tries[place] % 2 else "")
            yield place, leases.get((mac, place[1]), guess)

    def send_due(self, nics: Sequence[Diversion]) -> tuple[float, list[str]]:
        """Returns the seconds until it is to be called again, and the failures to tell of."""
        now, next_at, failures = time.monotonic(), math.inf, []
        for nic in nics:
            for place, lease in self._leases(nic):
                if self._lore.renew_at.get(place, now) <= now:
                    if self._tries[place] == _TRIES_BEFORE_ALARM and lease in self._lore.leases.values():
                        failures.append(f"no DHCP server renews its lease of {lease.address}; the daemon keeps trying")
                    put(self._sent, serial := secrets.randbits(32), (place, lease), 2 * _MOST_ADDRESSES)
                    nic.to_network(dhcp.renewal(place[0], lease, serial))
                    seconds = min(_FIRST_RETRY_SECONDS << min(self._tries[place], 10), _LONGEST_SECONDS)
                    put(self._lore.renew_at, place, now + seconds)
                    self._tries[place] += 1
                next_at = min(next_at, self._lore.renew_at[place])
        return next_at - now, failures

    def takes(self, packet: Packet) -> bool:
        """Whether it answers a request of the gate's."""
        if not (self._sent and (answer := dhcp.answer(packet)) and answer[0] in self._sent):
            return False
        place, lease = self._sent[answer[0]]
        if answer[1]:
            self._lore.note_lease(lease)
            self._lore.renew_at[place] = time.monotonic() + max(answer[1] / 3, _SHORTEST_SECONDS)
            self._tries[place] = 0
        return True
