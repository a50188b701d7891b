"""A service's side of systemd's readiness and watchdog protocol, sd_notify(3), and the state of the system."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess

_SEND_TIMEOUT_SECONDS = 1.0
_BOOTED = "/run/systemd/system"


def notify(state: str) -> None:
    """Send a state such as `READY=1` or `WATCHDOG=1`. Does nothing outside systemd, and never raises."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.settimeout(_SEND_TIMEOUT_SECONDS)
        manager.sendto(state.encode(errors="replace"), address)


def watchdog_interval_seconds() -> float | None:
    """How often to send `WATCHDOG=1`, which is half of `WatchdogSec`. None if this process has no watchdog."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    own_pid = str(os.getpid())
    if not microseconds.isdecimal() or os.environ.get("WATCHDOG_PID", own_pid) != own_pid:
        return None
    return int(microseconds) / 2e6 or None


def is_shutting_down() -> bool:
    """Whether the machine is. False without systemd."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if os.path.isdir(_BOOTED):
            answer = subprocess.run(["systemctl", "is-system-running"], capture_output=True, timeout=10, check=False)
            return answer.stdout.strip() == b"stopping"
    return False


def environment_for_children() -> dict[str, str]:
    """Without the variables above: systemd logs a complaint about each notification from a child."""
    private = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
    return {name: value for name, value in os.environ.items() if name not in private}
