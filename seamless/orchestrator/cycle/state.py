"""The life of a park.

PARKING --park--> PARKED --wake--> WAKING --serve--> SERVING --end--> ENDED
   |                               ^    |               ^
   +-------------wake--------------+    +--fail--> FAILED (serve, or fail again)
"""

import enum
import threading
from collections.abc import Callable

from seamless.protocol.errors import SeamlessError


class State(enum.StrEnum):
    """The values are those of `status`."""

    PARKING = "parking"
    PARKED = "parked"
    WAKING = "waking"
    FAILED = "failed"  # The VM did not come back. All that another try needs is kept.
    SERVING = "running"  # The VM runs, and the park's steps are being undone.
    ENDED = "ended"


class Transition(enum.Enum):
    """From any of the first states to the second."""

    PARK = (State.PARKING,), State.PARKED
    WAKE = (State.PARKING, State.PARKED), State.WAKING
    FAIL = (State.WAKING, State.FAILED), State.FAILED
    SERVE = (State.WAKING, State.FAILED), State.SERVING
    END = (State.SERVING,), State.ENDED


class Course:
    """How far one cycle has come. Its own thread moves it on, and any other may read it or wait for it."""

    def __init__(self, vm_name: str, state: State) -> None:
        self._vm_name = vm_name
        self._changed = threading.Condition()
        self.state = state
        self.slept = state is State.PARKED  # The park was completed.
        self.is_lost = False  # Its saved state is gone.
        self.seen_revision = 0  # of the parked VM's hardware
        self.failures = 0
        self.doing = "waiting for its turn"
        self.problem = ""  # the cause, and what the daemon still tries or the user can do
        self.undone = ""  # why the park was not completed

    @property
    def is_away(self) -> bool:
        return self.state not in (State.SERVING, State.ENDED)

    @property
    def is_stuck(self) -> bool:
        return bool(self.problem) and self.state in (State.FAILED, State.SERVING)

    def move(self, transition: Transition, problem: str = "") -> None:
        sources, target = transition.value
        with self._changed:
            if self.state not in sources:
                raise RuntimeError(f"a cycle that is {self.state} cannot {transition.name.lower()}")
            self.state, self.problem = target, problem
            self.slept |= target is State.PARKED
            self.failures += target is State.FAILED
            self._changed.notify_all()

    def report(self, problem: str) -> None:
        with self._changed:
            self.problem = problem
            self._changed.notify_all()

    def wait(self, condition: Callable[[], bool], seconds: float) -> None:
        with self._changed:
            if not self._changed.wait_for(condition, seconds):
                raise SeamlessError(
                    f"after {seconds:g} s {self._vm_name} is {self.state}, and the daemon is still {self.doing}; "
                    f"it goes on with that, and `seamless why {self._vm_name}` shows how far it is"
                )
