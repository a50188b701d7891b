"""Inhibitors: processes in the guest that keep it from being parked.

An inhibitor is a name in the abstract unix socket namespace. Any user can bind one, even before the agent has
started, and the kernel drops it with its process, so nothing stale is ever left. Those of systemd-inhibit(1) count too,
and so do the timed ones.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from seamless.guest_agent import timed_inhibitors
from seamless.protocol.errors import SeamlessError

_PREFIX = b"seamless-inhibit/"
_NAME_MAX_BYTES = 107  # sun_path, less the leading NUL
_MAX_REPORTED = 32
_NOT_EXECUTABLE, _NOT_FOUND, _SIGNALLED = 126, 127, 128  # the shell's exit statuses


def inhibitors(root: Path = Path("/"), against: Sequence[str] = ("sleep",)) -> tuple[str, ...]:
    """Each as `REASON (WHOSE)`. logind's count if they block one of `against`; NetworkManager's only delay it."""
    found = [each.describe() for each in timed_inhibitors.in_force(root)]
    for path in (root / "run/systemd/inhibit").glob("*[0-9]"):
        with contextlib.suppress(OSError):  # It has just ended.
            lock = dict(line.partition("=")[::2] for line in path.read_text(errors="replace").split("\n"))
            if lock.get("MODE", "").startswith("block") and set(lock.get("WHAT", "").split(":")) & set(against):
                found.append(f"{lock.get('WHY', '')[:_NAME_MAX_BYTES]} (pid {lock.get('PID', '')})")
    for line in (root / "proc/net/unix").read_bytes().split(b"\n"):
        _, marker, name = line.partition(b" @" + _PREFIX)
        if marker:
            pid, _, why = name.decode(errors="ignore").partition("/")
            found.append(f"{why} (pid {pid})")
    return tuple(sorted(found)[:_MAX_REPORTED])


def run_inhibited(command: Sequence[str], why: str) -> int:
    """Run the command on the caller's terminal, without a deadline, and return its exit status as a shell would."""
    name = _PREFIX + f"{os.getpid()}/{' '.join(why.split())}".encode(errors="replace")
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as lock:
        try:
            lock.bind(b"\0" + name[:_NAME_MAX_BYTES])
        except OSError as error:
            raise SeamlessError(f"cannot inhibit parking, so the command was not run: {error.strerror}") from None
        try:
            # The lock is not inheritable, so a daemon that the command leaves behind does not keep it.
            child = subprocess.Popen(command, close_fds=False)
        except OSError as error:
            raise CannotRun(command[0], error) from None
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda received, _frame: child.send_signal(received))
        for number in (signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)  # The terminal sends these to the command itself.
        status = child.wait()
    return status if status >= 0 else _SIGNALLED - status


class CannotRun(SeamlessError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {program}: {error.strerror}")
        self.exit_status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
