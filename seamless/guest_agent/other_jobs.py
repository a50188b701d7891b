"""When the jobs of `at` and of anacron are due."""

from __future__ import annotations

import contextlib
import re
import stat
from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from pathlib import Path

from seamless.guest_agent import cron
from seamless.protocol.idle import Due

_AT_SPOOLS = ("var/spool/cron/atjobs", "var/spool/at", "var/spool/atjobs")
_AT_FILE = re.compile(r"[a-zA-Z]([0-9a-f]{5})([0-9a-f]{8})")  # the queue, the job's number, and Unix time in minutes
_ANACRON_LINE = re.compile(r"(\d{1,5}|@\w+)\s+\d+\s+([^\s/]+)\s+(.+)")
_PERIOD_DAYS = {"@daily": 1, "@weekly": 7, "@monthly": 28, "@yearly": 365, "@annually": 365}  # at least
_RUNS_ANACRON = re.compile(r"anacron\.timer$|/etc/cron\.d/(anacron|0hourly): ")


def at_jobs(now: float, root: Path = Path("/")) -> Iterator[Due]:
    waiting = [
        (root / spool / file, name)
        for spool in _AT_SPOOLS
        for file in cron.names_in(f"{root}/{spool}")
        if (name := _AT_FILE.fullmatch(file))
    ]
    for path, name in waiting if waiting and cron.running(("atd",), root) else ():
        with contextlib.suppress(FileNotFoundError):
            facts = path.stat()
            if facts.st_mode & stat.S_IXUSR and facts.st_nlink == 1:  # It is complete, and has not started.
                yield Due("at", str(int(name[1], 16)), max(0.0, int(name[2], 16) * 60 - now))


def anacron_jobs(now: float, others: Iterable[Due], root: Path = Path("/")) -> Iterator[Due]:
    """anacron is no daemon. A job is due when its day has come and one of the `others` next runs anacron."""
    start = min(
        (each for each in others if _RUNS_ANACRON.match(each.name)), key=lambda each: each.in_seconds, default=None
    )
    if start is None:
        return
    table, zone = root / "etc/anacrontab", cron.local_zone(root)
    for job in filter(None, map(_ANACRON_LINE.fullmatch, cron.lines_of(table))):
        period, stamp, command = job.groups()
        if not cron.does_nothing(command, root):
            day = _last_run(root / "var/spool/anacron" / stamp) + timedelta(_days(period))
            seconds = max(start.in_seconds, datetime.combine(day, time(), zone).timestamp() - now)
            yield Due("cron", cron.job_name(table, command, root), seconds, start.lead_seconds)


def _days(period: str) -> int:
    return int(period) if period.isdecimal() else _PERIOD_DAYS.get(period, 1)


def _last_run(stamp: Path) -> date:
    try:
        return datetime.strptime(stamp.read_text().strip(), "%Y%m%d").date()
    except (OSError, ValueError):  # It has never run.
        return date(1970, 1, 2)
