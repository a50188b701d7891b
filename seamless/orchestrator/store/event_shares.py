"""Which event a full journal gives up for a new one, so that a noisy VM loses its own first."""

from collections import deque

from seamless.orchestrator.store.records import StoredEvent

_STALE_SECONDS = 35 * 86400  # Without this, VMs that have gone would keep their shares for good.


class EventShares:
    """The id and time of each stored event, oldest first, by VM. The host counts as one more VM."""

    def __init__(self) -> None:
        self._shares: dict[str, deque[tuple[int, float]]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._shares.values()))

    def add(self, number: int, event: StoredEvent) -> None:
        self._shares.setdefault(_owner(event), deque()).append((number, event.at))

    def loser_to(self, event: StoredEvent) -> tuple[str, int]:
        """An owner and the id of its oldest event: a stale one, or else that of the VM with the most."""
        shares, own = self._shares, _owner(event)
        loser = min(shares, key=lambda each: shares[each][0])
        if event.at - shares[loser][0][1] < _STALE_SECONDS:
            loser = max(shares, key=lambda each: (len(shares[each]), each == own, -shares[each][0][0]))
        return loser, shares[loser][0][0]

    def drop_oldest(self, owner: str) -> None:
        self._shares[owner].popleft()
        if not self._shares[owner]:
            del self._shares[owner]


def _owner(event: StoredEvent) -> str:
    return event.uuid or event.vm
