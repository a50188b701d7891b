"""What the guest's users are told of its parks: lines in the journal, and the totals for `status`.

Both are written when the host tidies up after a wake. A line at the start of the park would have a log shipper send it
on a moment later, and that traffic would call the park off.
"""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

from seamless.guest_agent.real_time import recall, remember
from seamless.guest_agent.times import duration, moment
from seamless.protocol.text import printable

_FILE = "run/seamless-agent/history"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class History:
    """Since the guest booted. Moments are on the wall clock."""

    parks: int = 0
    parked_seconds: float = 0.0
    called_off: int = 0
    last_parked_at: float = 0.0
    last_woke_at: float = 0.0


def read_history(root: Path) -> History:
    return recall(History, root / _FILE)


class Recorder:
    """Only the host knows how long a park was: the guest's monotonic clock stood still."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._objection = ""
        self._resumed_at: float | None = None  # on the monotonic clock

    def begin(self) -> None:
        self._objection, self._resumed_at = "", None

    def note_objection(self, objection: str) -> None:
        """The guest's own reason against the park. The host does not tell of its reasons."""
        self._objection = objection

    def note_resumed(self) -> None:
        """A client may be waiting, so this writes nothing."""
        self._resumed_at = time.monotonic()

    def finish(self, slept_seconds: float) -> None:
        """The host counts from the pause until now, and gives 0 if it never came to a pause."""
        try:
            history = read_history(self._root)
            history = self._woke(history, slept_seconds) if slept_seconds > 0 else self._called_off(history)
            remember(history, self._root / _FILE)
        except OSError as error:
            _log.warning("`seamless-agent status` will not count this park: %s", error)

    def _woke(self, history: History, slept_seconds: float) -> History:
        awake_seconds = 0.0 if self._resumed_at is None else time.monotonic() - self._resumed_at
        seconds, parked_at = max(0.0, slept_seconds - awake_seconds), time.time() - slept_seconds
        _log.info("This VM was parked at %s", moment(parked_at))
        _log.info("This VM woke at %s, after %s parked", moment(parked_at + seconds), duration(seconds))
        parks, total = history.parks + 1, history.parked_seconds + seconds
        return History(parks, total, history.called_off, parked_at, parked_at + seconds)

    def _called_off(self, history: History) -> History:
        reason = printable(self._objection) or "`seamless events` on the host has the reason"
        _log.info("A park was called off, and this VM kept running: %s", reason)
        return replace(history, called_off=history.called_off + 1)
