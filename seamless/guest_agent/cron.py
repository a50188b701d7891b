"""When the guest's cron jobs next run, and how cron and atd are told that the clock has been set."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import signal
from collections.abc import Collection, Iterable, Iterator
from datetime import timezone, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo

from seamless.guest_agent.cron_times import LOOK_MINUTES, CronTimes
from seamless.linux import procfs
from seamless.protocol.idle import Due

# Cron sleeps up to 61 s on the monotonic clock, and sees that the wall clock was stepped only when that sleep ends.
# SIGCHLD ends it. One that does not catch that signal, such as BusyBox's, must have been running for this long.
LEAD_SECONDS = 65.0

_STARTING_SECONDS = 2.5  # Cron starts a job one or two seconds into its minute.
_MOST_DELAY_MINUTES = 1440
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
    r"(?:test -x /usr/sbin/anacron \|\| [({] )?"
    r"(?:cd / && |nice )?run-parts (?:--report )?/(etc/cron\.\w+)(?:; }| \))?"
)
_DELAY_SETTING = re.compile(r"""RANDOM_DELAY\s*=\s*["']?(\d{1,4})["']?""")
# Packages that have a timer, such as certbot, begin their cron lines like this.
_UNLESS_SYSTEMD = re.compile(
    r"! +-[de] +/run/systemd/system\b(?!.*(\belse\b|\|\|))|(?<!! )-[de] +/run/systemd/system[ \]]*\|\|"
)
_UNLESS_ANACRON = "test -x /usr/sbin/anacron ||"
_REMEMBERED_LINES = 1024
_last_daemon: dict[int, str] = {}


def cron_jobs(now: float, root: Path = Path("/")) -> list[Due]:
    """`now` is Unix time. Without a running cron daemon there are no jobs."""
    pid, daemon = _daemon(root)
    if not daemon:
        return []
    own_zone, lead_seconds = local_zone(root), 0 if _catches_sigchld(pid, root) else LEAD_SECONDS
    due = []
    for path, has_user in _crontabs(root, daemon):
        zone, most_minutes = own_zone, 0
        for line in lines_of(path):
            # Debian's cron only passes these variables on.
            if daemon == "crond" and (setting := _ZONE_SETTING.fullmatch(line)):
                zone = _zone(root / "usr/share/zoneinfo" / setting[1].lstrip("/")) or own_zone
            elif daemon == "crond" and (setting := _DELAY_SETTING.fullmatch(line)):
                most_minutes = min(int(setting[1]), _MOST_DELAY_MINUTES)
            job = _job(line, has_user)
            if job and not does_nothing(job[1], root) and (moment := _next_run(job[0], now, zone, most_minutes)):
                due.append(Due("cron", job_name(path, job[1], root), max(0.0, moment - now), lead_seconds))
    return due


def _daemon(root: Path) -> tuple[int, str]:
    """All processes are searched only if the daemon that was found last time is gone."""
    global _last_daemon
    _last_daemon = running(_DROP_INS, root, _last_daemon) or running(_DROP_INS, root)
    return next(iter(_last_daemon.items()), (0, ""))


def _next_run(times: CronTimes, now: float, zone: tzinfo, most_minutes: int) -> float | None:
    delays = [60 * minutes for minutes in (*range(0, most_minutes, LOOK_MINUTES), most_minutes)]
    moments = ((times.next_after(now - _STARTING_SECONDS - delay, zone), delay) for delay in delays)
    return min((moment + delay for moment, delay in moments if moment), default=None)


def tell_the_time(root: Path = Path("/")) -> None:
    """After the wall clock was stepped. SIGHUP is what `at` itself sends."""
    for pid, daemon in running((*_DROP_INS, "atd"), root).items():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGHUP if daemon == "atd" else signal.SIGCHLD)


def running(names: Collection[str], root: Path, among: Iterable[int] | None = None) -> dict[int, str]:
    """The daemons with these names: not the children in which they run their jobs."""
    found = {}
    for pid in filter(str.isdecimal, os.listdir(root / "proc")) if among is None else among:
        with contextlib.suppress(OSError):
            if (name := procfs.text(f"{root}/proc/{pid}/comm").strip()) in names:
                parent = _status(pid, "PPid", root)
                if procfs.text(f"{root}/proc/{parent}/comm").strip() != name:
                    found[int(pid)] = name
    return found


def _catches_sigchld(pid: int, root: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(int(_status(pid, "SigCgt", root), 16) >> signal.SIGCHLD - 1 & 1)
    return False


def _status(pid: int | str, field: str, root: Path) -> str:
    return ("\n" + procfs.text(f"{root}/proc/{pid}/status")).partition(f"\n{field}:")[2].split(maxsplit=1)[0]


def job_name(path: Path, command: str, root: Path) -> str:
    return f"/{path.relative_to(root)}: {command}"[:_NAME_MAX_CHARACTERS]


def local_zone(root: Path) -> tzinfo:
    return _zone(root / "etc/localtime") or timezone.utc


def _zone(path: Path) -> tzinfo | None:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return ZoneInfo.from_file(file)
    return None


def _crontabs(root: Path, daemon: str) -> Iterator[tuple[Path, bool]]:
    """Each with whether its lines name a user."""
    yield root / "etc/crontab", True
    for name in names_in(f"{root}/etc/cron.d"):
        if _DROP_INS[daemon].fullmatch(name):
            yield root / f"etc/cron.d/{name}", True
    for spool in _SPOOLS:
        for name in names_in(f"{root}/{spool}"):
            if not name.startswith((".", "#", "tmp.")):  # `crontab -e` leaves such drafts.
                yield root / f"{spool}/{name}", False


def names_in(folder: str) -> list[str]:
    """Empty if there is no such folder. `Path.glob` costs several times as much."""
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
            raise
        return []


def lines_of(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        if path.is_file():
            return [line.strip() for line in path.read_text(encoding="utf-8", errors="replace").split("\n")]
    return []


@functools.lru_cache(_REMEMBERED_LINES)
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


def does_nothing(command: str, root: Path) -> bool:
    """Stock crontabs have lines that leave their work to systemd or anacron, or that run an empty directory."""
    if _UNLESS_SYSTEMD.search(command) and (root / "run/systemd/system").is_dir():
        return True
    if command.startswith(_UNLESS_ANACRON) and os.access(root / "usr/sbin/anacron", os.X_OK):
        return True
    match = _RUN_PARTS.fullmatch(command)
    return match is not None and all(name.startswith(".") for name in names_in(f"{root}/{match[1]}"))
