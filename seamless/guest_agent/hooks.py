"""The guest's own programs that run before a park and after a wake."""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from pathlib import Path

from seamless.guest_agent.park_request import consume_park_request
from seamless.linux.programs import ProgramFailed, run
from seamless.linux.systemd import environment_for_children
from seamless.protocol.errors import Refused

BEFORE_PARK_SECONDS = 20.0  # for all hooks together
AFTER_WAKE_SECONDS = 300.0  # for each hook

_DIRECTORY = "etc/seamless-agent"
_LEFTOVER = re.compile(r"^\.|~$|\.(bak|disabled|orig|swp|dpkg-\w+|ucf-\w+|rpm(new|save|orig))$")
_OUTPUT_MAX_CHARACTERS = 500
_log = logging.getLogger(__name__)
# A late after-wake hook would undo what a before-park hook has just done.
_one_at_a_time = threading.Lock()


def before_park(root: Path = Path("/"), deadline_seconds: float = BEFORE_PARK_SECONDS) -> None:
    """Run the hooks in name order. The first that fails, or overruns the shared deadline, refuses the park."""
    consume_park_request(root)  # Also when a hook refuses, or the host would try again with every sample.
    deadline = time.monotonic() + deadline_seconds
    if not _one_at_a_time.acquire(timeout=deadline_seconds):
        raise Refused("the guest's after-wake hooks are still running; try again when they have ended")
    try:
        for hook in _hooks(root, "before-park.d"):
            try:
                _run(hook, max(0.0, round(deadline - time.monotonic(), 1)))
            except ProgramFailed as error:
                output = error.output.strip()[-_OUTPUT_MAX_CHARACTERS:]
                outcome = f"{error.outcome}: {output}" if output else error.outcome
                raise Refused(f"the guest's before-park hook {hook.name} {outcome}") from None
    finally:
        _one_at_a_time.release()


def after_wake(root: Path = Path("/")) -> None:
    """Start the hooks in the background. Their failures are logged."""
    try:
        threading.Thread(target=_run_after_wake, args=(root,), name="after-wake", daemon=True).start()
    except RuntimeError as error:
        _log.warning("the after-wake hooks did not run: %s", error)


def _run_after_wake(root: Path) -> None:
    with _one_at_a_time:
        for hook in _hooks(root, "after-wake.d"):
            try:
                _run(hook, AFTER_WAKE_SECONDS)
            except ProgramFailed as error:
                _log.warning("an after-wake hook failed: %s", error)


def _hooks(root: Path, name: str) -> list[Path]:
    entries = sorted((root / _DIRECTORY / name).glob("*"))
    return [hook for hook in entries if not _LEFTOVER.search(hook.name) and hook.is_file() and os.access(hook, os.X_OK)]


def _run(hook: Path, timeout: float) -> None:
    run(hook, timeout=timeout, patient=False, cwd="/", env=environment_for_children())
