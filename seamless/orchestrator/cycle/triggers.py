"""How other threads tell a cycle that its VM is wanted."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from seamless.protocol.errors import SeamlessError

_LOOK_SECONDS = 0.1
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
        self.is_deaf: Callable[[], bool] = bool  # to its clients and timers
        self._errands: deque[Callable[[], None]] = deque()

    def must_run(self) -> bool:
        """Whether the VM is needed, if only for a moment."""
        return bool(self.first or self.upkeep)

    def have_done(self, errand: Callable[[], None]) -> None:
        """Run it in the parked VM's own thread, and raise what it raises."""
        errors: list[Exception] = []
        done = threading.Event()

        def run() -> None:
            try:
                errand()
            except Exception as error:
                errors.append(error)
            done.set()

        self._errands.append(run)
        self.attention.set()
        while not done.wait(_LOOK_SECONDS) and not errors:
            with contextlib.suppress(ValueError):  # It has begun.
                if self.first:
                    self._errands.remove(run)
                    errors.append(TurnedRound())
        if errors:
            raise SeamlessError("something woke it meanwhile") if isinstance(errors[0], TurnedRound) else errors[0]

    def next_errand(self) -> Callable[[], None] | None:
        with contextlib.suppress(IndexError):
            return self._errands.popleft()
        return None

    def wake_for(self, kind: str, cause: str) -> None:
        """The first cause counts."""
        if kind in ("traffic", "timer", "upkeep") and self.is_deaf():
            return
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
        self.upkeep = "" if self.is_deaf() else cause
        self.attention.set()
