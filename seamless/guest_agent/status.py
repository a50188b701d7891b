"""What `seamless-agent status` prints. It needs no privilege, and works while the agent is stopped."""

from __future__ import annotations

import time
from pathlib import Path

from seamless.guest_agent.inhibit import inhibitors
from seamless.guest_agent.park_history import History, read_history
from seamless.guest_agent.times import duration, moment
from seamless.guest_agent.user_requests import Request, ask
from seamless.protocol.errors import SeamlessError
from seamless.protocol.text import printable


def status(root: Path = Path("/")) -> tuple[str, bool]:
    """The text, and whether the agent answers."""
    try:
        history, reasons = read_history(root), inhibitors(root, ("sleep", "idle"))
    except OSError as error:
        raise SeamlessError(f"cannot read {error.filename}: {error.strerror}") from None
    trouble = _trouble(root)
    rows = [("Agent:", trouble.removeprefix("the agent ").removeprefix("is ") or "running"), *_parks(history)]
    rows += [("" if index else "Inhibited by:", reason) for index, reason in enumerate(reasons or ("nothing",))]
    return "\n".join(f"{label:<15}{printable(text)}" for label, text in rows), not trouble


def _trouble(root: Path) -> str:
    try:
        ask(Request(), root)
    except SeamlessError as error:
        return str(error)
    return ""


def _parks(history: History) -> list[tuple[str, str]]:
    called_off = f"; {_parks_counted(history.called_off)} called off" if history.called_off else ""
    if not history.parks:
        return [("Since boot:", f"never parked{called_off}")]
    parked_at, woke_at = history.last_parked_at, history.last_woke_at
    return [
        ("Last park:", f"{moment(parked_at)}, for {duration(woke_at - parked_at)}"),
        ("Last wake:", f"{moment(woke_at)}, {duration(time.time() - woke_at)} ago"),
        ("Since boot:", f"{_parks_counted(history.parks)}, {duration(history.parked_seconds)} in all{called_off}"),
    ]


def _parks_counted(count: int) -> str:
    return "1 park" if count == 1 else f"{count} parks"
