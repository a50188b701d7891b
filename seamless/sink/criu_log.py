"""Why CRIU failed, from its log."""

from __future__ import annotations

import contextlib
from pathlib import Path

from seamless.linux.programs import ProgramFailed

LOG_FILE = "log"
# CRIU reports these as errors while it probes the kernel, and goes on.
_HARMLESS = ("criu/tun.c", "iptables", "RLIMIT_NOFILE for self")


def explain(error: ProgramFailed, images: Path) -> str:
    """The first errors name the cause; later ones only follow from it."""
    log = error.output
    with contextlib.suppress(OSError):
        log += (images / LOG_FILE).read_text(errors="replace")
    lines = [line.strip() for line in log.splitlines() if not any(each in line for each in _HARMLESS)]
    return ": ".join([error.outcome, *([line for line in lines if "Error" in line][:2] or lines[-1:])])
