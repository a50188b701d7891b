"""What the daemons of a fleet add to their requests to each other. Only an operator's connection may carry these."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Optional

MIGRATION_SECONDS = 600  # after which one is called off


@dataclass(frozen=True)
class Requester:
    """Who asked, as the host that they asked knows them."""

    operator: bool = False
    names: tuple[str, ...] = ()  # the user, and each group after an "@"

    def owns(self, owners: Iterable[str]) -> bool:
        return self.operator or any(owner in self.names for owner in owners)


OPERATOR = Requester(operator=True)


@dataclass(frozen=True)
class OwnersChange:
    at: float  # Unix time
    displaced: Optional[str] = None  # the operator's override, which comes back when this ends


@dataclass(frozen=True)
class Hold:
    until: float  # Unix time
    reason: str


@dataclass(frozen=True)
class Terms:
    """What holds for a VM only for a time. The journal stores this too."""

    changes: dict[str, OwnersChange] = field(default_factory=dict)  # by key
    holds: dict[str, Hold] = field(default_factory=dict)  # that keep it awake: the "operator"'s and the "owners"'
    inhibited_since: float = 0.0  # Unix time, while the guest inhibits parking and the operator bounds that
    inhibited_too_long: bool = False


@dataclass(frozen=True)
class Arrival:
    """A VM that a host wants to send."""

    source: str
    uuid: str
    memory_bytes: int
    overrides: dict[str, str]
    effective: dict[str, str]  # its settings on the source
    terms: Terms = field(default_factory=Terms)


@dataclass(frozen=True)
class Landing:
    """The destination's yes. These come from the host itself, since libvirt runs what some URIs name."""

    uri: str
    address: Optional[str] = None
