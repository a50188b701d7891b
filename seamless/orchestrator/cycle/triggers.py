"""How other threads tell a cycle that its VM is wanted."""

import threading
import time
from dataclasses import dataclass, field

CARRY_HOME_SECONDS = 8
UNREPORTED = "unreported"  # the kind of a trigger that ends a squeeze with no use of the VM, as for a pause


@dataclass(frozen=True)
class Trigger:
    kind: str  # as in WakeReport
    cause: str
    at: float = field(default_factory=time.monotonic)


class TurnedRound(Exception):
    """A trigger came before the park was complete."""


class Triggers:
    def __init__(self) -> None:
        self.first: Trigger | None = None
        self.intake: Trigger | None = None  # a wake that is due at its `at`
        self.upkeep = ""  # what the VM must briefly run for
        self.requested = False  # Somebody has asked for a wake, which makes a failed one try again.
        self.wanted = threading.Event()  # There is a `first`.
        self.attention = threading.Event()  # set by all of these, and by news from the hypervisor

    def wake_for(self, kind: str, cause: str) -> None:
        """The first cause counts."""
        if not self.first or kind == "request":
            self.first = self.first or Trigger(kind, cause)
            self.requested |= kind == "request"
            self.wanted.set()
            self.attention.set()

    def carry_home(self, cause: str) -> None:
        """A copy may hold a write. The wake comes a little later, so that a client in a conversation can finish."""
        if not self.intake:
            self.intake = Trigger("upkeep", cause, time.monotonic() + CARRY_HOME_SECONDS)
            self.attention.set()

    def need_upkeep(self, cause: str) -> None:
        self.upkeep = cause
        self.attention.set()
