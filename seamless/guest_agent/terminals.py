"""The guest's terminals: which was last used, and what each is doing."""

from __future__ import annotations

import contextlib
import os
import re
import termios
import time
from collections.abc import Collection, Iterator
from pathlib import Path

# They show other terminals, which have stamps of their own, and a status bar that they redraw by themselves.
MULTIPLEXERS = ("tmux: client", "screen", "zellij")
_NAMES = {"pts/": re.compile(r"\d+"), "": re.compile(r"tty[1-9]\d*|ttyS\d+|hvc\d+")}
_LOCAL_MODES = 3


def terminals(root: Path = Path("/")) -> Iterator[tuple[str, os.stat_result]]:
    for directory, pattern in _NAMES.items():
        with contextlib.suppress(FileNotFoundError), os.scandir(f"{root}/dev/{directory}") as entries:
            for entry in entries:
                if pattern.fullmatch(entry.name):
                    with contextlib.suppress(FileNotFoundError):
                        yield directory + entry.name, entry.stat()


def name_of(device: int, root: Path = Path("/")) -> str:
    return next((name for name, facts in terminals(root) if facts.st_rdev == device), "") if device else ""


def last_used(root: Path, multiplexed: Collection[int], of_jobs: Collection[int]) -> tuple[float | None, str]:
    """The seconds since, and the name. The kernel stamps the atime on input and the mtime on output, every 8 s."""
    now, stamps = time.time(), []
    for name, facts in terminals(root):
        if facts.st_rdev not in of_jobs:
            stamps += [(facts.st_atime, name), *(() if facts.st_rdev in multiplexed else [(facts.st_mtime, name)])]
    # A stamp in the future dates from before the clock was set back, and would look like use until it is reached.
    return min(((now - stamp, name) for stamp, name in stamps if stamp <= now), default=(None, ""))


def reads_keys(name: str, root: Path = Path("/")) -> bool:
    """Whether it is out of line mode, as for a shell's prompt, an editor or a pager."""
    if not name.startswith("pts/"):  # Opening a serial line would change its signals.
        return True
    descriptor = os.open(root / "dev" / name, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        return not termios.tcgetattr(descriptor)[_LOCAL_MODES] & termios.ICANON
    except termios.error:  # It has hung up.
        return True
    finally:
        os.close(descriptor)
