"""When the guest's cron jobs next run."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timezone, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo

from seamless.guest_agent.cron_times import CronTimes
from seamless.protocol.idle import Due

# Cron sleeps up to 61 s on the monotonic clock, and sees that the wall clock was stepped only when that sleep ends.
# After a step of more than three hours it makes up for nothing, so it must have looked before the job's minute.
LEAD_SECONDS = 65.0

_STARTING_SECONDS = 5  # Cron starts a job a second or so into its minute.
_NAME_MAX_CHARACTERS = 240
_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_SPOOLS = ("var/spool/cron/crontabs", "var/spool/cron/tabs", "var/spool/cron")
# The files in /etc/cron.d that each daemon reads: Debian's, and cronie.
_DROP_INS = {"cron": re.compile(r"[\w-]+"), "crond": re.compile(r"(?![.#]|.*(~|\.rpm(new|save|orig))$).+")}
_ZONE_SETTING = re.compile(r"""CRON_TZ\s*=\s*["']?([^"']*)["']?""")
_RUN_PARTS = re.compile(
    r"(?:test -x /usr/sbin/anacron \|\| [({] )?(?:cd / && )?run-parts (?:--report )?/(etc/cron\.\w+)(?:; }| \))?"
)


def cron_jobs(now: float, root: Path = Path("/")) -> list[Due]:
    """`now` is Unix time. Without a running cron daemon there are no jobs."""
    daemon = _running_daemon(root)
    if daemon is None:
        return []
    local_zone = _zone(root / "etc/localtime") or timezone.utc
    due = []
    for path, has_user in _crontabs(root, daemon):
        zone = local_zone
        for line in _lines(path):
            setting = _ZONE_SETTING.fullmatch(line)
            if setting and daemon == "crond":  # Debian's cron only passes the variable on.
                zone = _zone(root / "usr/share/zoneinfo" / setting[1].lstrip("/")) or local_zone
            job = _job(line, has_user)
            if job is None or _runs_an_empty_directory(job[1], root):
                continue
            times, command = job
            moment = times.next_after(now - _STARTING_SECONDS, zone)
            if moment is not None:
                name = f"/{path.relative_to(root)}: {command}"[:_NAME_MAX_CHARACTERS]
                due.append(Due("cron", name, max(0.0, moment - now), LEAD_SECONDS))
    return due


def _running_daemon(root: Path) -> str | None:
    for pid in filter(str.isdecimal, os.listdir(root / "proc")):
        with contextlib.suppress(OSError):
            name = (root / "proc" / pid / "comm").read_text(errors="replace").strip()
            if name in _DROP_INS:
                return name
    return None


def _zone(path: Path) -> tzinfo | None:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return ZoneInfo.from_file(file)
    return None


def _crontabs(root: Path, daemon: str) -> Iterator[tuple[Path, bool]]:
    """Each with whether its lines name a user."""
    yield root / "etc/crontab", True
    for path in sorted(root.glob("etc/cron.d/*")):
        if _DROP_INS[daemon].fullmatch(path.name):
            yield path, True
    for spool in _SPOOLS:
        for path in sorted(root.glob(f"{spool}/*")):
            if not path.name.startswith((".", "#", "tmp.")):  # `crontab -e` leaves such drafts.
                yield path, False


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        if path.is_file():
            return [line.strip() for line in path.read_text(encoding="utf-8", errors="replace").split("\n")]
    return []


def _job(line: str, has_user: bool) -> tuple[CronTimes, str] | None:
    """None for comments, settings, `@reboot` and lines that cron rejects."""
    words = line.removeprefix("-").split()  # cronie does not log a job whose line starts with a dash.
    if words and words[0] in _NICKNAMES:
        words[:1] = _NICKNAMES[words[0]].split()
    command = " ".join(words[6 if has_user else 5 :])
    try:
        return (CronTimes.parse(words[:5]), command) if command else None
    except ValueError:
        return None


def _runs_an_empty_directory(command: str, root: Path) -> bool:
    """A stock crontab runs /etc/cron.hourly, which is usually empty, and no reason to wake every hour."""
    match = _RUN_PARTS.fullmatch(command)
    return match is not None and all(path.name.startswith(".") for path in root.glob(f"{match[1]}/*"))
