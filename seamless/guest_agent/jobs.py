"""The jobs that are running in the guest, including those that only wait and so show no load."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from seamless.guest_agent import terminals
from seamless.guest_agent.process_table import Member, child_faults, read_stat
from seamless.guest_agent.whereabouts import user_of
from seamless.linux import procfs
from seamless.protocol.idle import Job

_SCHEDULERS = ("cron", "crond", "atd")
_SCHEDULERS_UNITS = ("cron.service", "crond.service", "cronie.service", "atd.service")
_LOGINS = ("session-", "tmux-spawn-", "ssh.service", "sshd.service")
_MOST_JOBS, _MOST_THREADS = 16, 64
_SLEEPS = (35, 230)  # nanosleep and clock_nanosleep
_RESTARTED = 219
# The argument that has the timeout: a pointer for select, futex, pselect6, ppoll and epoll_pwait2, and a number of
# milliseconds for poll, epoll_wait and epoll_pwait.
_TIMEOUT_POINTERS, _TIMEOUT_NUMBERS = {23: 4, 202: 3, 270: 4, 271: 2, 441: 3}, {7: 2, 232: 3, 281: 3}


def running_jobs(root: Path, members: Mapping[int, Member], timer_units: Collection[str]) -> tuple[Job, ...]:
    """The youngest first. `members` are the processes that are not ignored."""
    found, now = {}, time.clock_gettime(time.CLOCK_BOOTTIME)
    for pid, member in sorted(members.items()):
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            scheduled = _scheduled(member, members.get(member.parent), timer_units)
            if what := scheduled or _of_a_login(root, pid, member):
                found[what] = Job(what, now - read_stat(root, pid).started_at, bool(scheduled))
    return tuple(sorted(found.values(), key=lambda job: job.age_seconds)[:_MOST_JOBS])


def endings(root: Path, members: Mapping[int, Member]) -> int:
    """Changes when a scheduler reaps a child, which shows even a job that began and ended between two samples."""
    return child_faults(root, (pid for pid, member in members.items() if member.name in (*_SCHEDULERS, "systemd")))


def own_terminals(root: Path, members: Mapping[int, Member], timer_units: Collection[str]) -> set[int]:
    """The pseudo-terminals that scheduled jobs have opened, as apt does for dpkg. They may be between two children."""
    others = [each for each in members.values() if not _scheduled(each, members.get(each.parent), timer_units)]
    if len(others) == len(members):
        return set()
    opened = {facts.st_rdev for name, facts in terminals.terminals(root) if name.startswith("pts/")}
    return opened - {each.terminal for each in others}


def _scheduled(member: Member, parent: Member | None, timer_units: Collection[str]) -> str:
    if member.unit in timer_units:
        return f"the job {member.unit}"
    is_child = parent is not None and parent.name in _SCHEDULERS
    if is_child or member.name == "anacron" or (member.unit in _SCHEDULERS_UNITS and member.name not in _SCHEDULERS):
        return f"a job of cron or at ({member.name})"
    return ""


def _of_a_login(root: Path, pid: int, member: Member) -> str:
    """It waits for time to pass. Without a terminal only a plain sleep counts, as an editor's server has timers too."""
    if not member.terminal:
        is_job = member.unit.startswith(_LOGINS) and _call(root, pid, pid)[0] in _SLEEPS
        return f"{member.name}, run by {user_of(pid)}" if is_job else ""
    if not any(_has_timeout(*_call(root, pid, tid)) for tid in procfs.threads(pid)[:_MOST_THREADS]):
        return ""
    terminal = terminals.name_of(member.terminal, root)
    is_interactive = read_stat(root, pid).in_foreground and terminals.reads_keys(terminal, root)
    if not terminal or (is_interactive and _call(root, pid, pid)[0] not in _SLEEPS):
        return ""
    return f"{member.name}, run by {user_of(pid)} on {terminal}"


def _call(root: Path, pid: int, tid: int) -> list[int]:
    """The number and the arguments of the system call in which a thread waits. The number is -1 if there is none."""
    words = procfs.text(f"{root}/proc/{pid}/task/{tid}/syscall").split()
    return [-1] if words[0] == "running" else [int(word, 0) for word in words]


def _has_timeout(call: int, *arguments: int) -> bool:
    if call in _TIMEOUT_POINTERS:
        return bool(arguments[_TIMEOUT_POINTERS[call]])
    if call in _TIMEOUT_NUMBERS:
        return arguments[_TIMEOUT_NUMBERS[call]] % 2**32 < 2**31
    return call in (*_SLEEPS, _RESTARTED)
