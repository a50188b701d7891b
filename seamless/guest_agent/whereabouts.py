"""The process, the user and the terminal behind a sign of use. This is slow, so it is asked only for `seamless why`."""

from __future__ import annotations

import contextlib
import os
import pwd
import time
from collections.abc import Iterable
from pathlib import Path

from seamless.guest_agent import socket_table, terminals
from seamless.guest_agent.process_table import Stat, read_stat
from seamless.linux import procfs
from seamless.protocol.idle import Identify, Identity

_MEASURING_SECONDS = 0.3


def identify(request: Identify) -> Identity:
    if request.terminal:
        everyone = _stats(procfs.pids())
        devices = {facts.st_rdev for name, facts in terminals.terminals() if name == request.terminal}
        found = {pid: stat for pid, stat in everyone.items() if stat.terminal in devices}
    else:
        found = _of_port(request) if request.port else _busiest()
    with contextlib.suppress(OSError, ValueError):
        pid = max(found, key=lambda pid: (found[pid].in_foreground, found[pid].started_at, pid))
        return Identity(found[pid].name, user_of(pid), terminals.name_of(found[pid].terminal))
    return Identity()


def user_of(pid: int) -> str:
    return user_name(int(procfs.fields(f"/proc/{pid}/status")["Uid"].split()[0]))


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _stats(pids: Iterable[int]) -> dict[int, Stat]:
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            found[pid] = read_stat(Path("/"), pid)
    return {pid: stat for pid, stat in found.items() if not stat.in_kernel and pid != os.getpid()}


def _of_port(request: Identify) -> dict[int, Stat]:
    """A connection's holders, with the login that they serve. For one that has closed, the holders of its port."""
    holders = socket_table.holders()
    on_port = [each for each in socket_table.outward_sockets() if each.local.port == request.port]
    if pids := [pid for each in on_port if each.peer == request.peer for pid in holders.get(each.inode, ())]:
        family = _stats(member for pid in pids for member in procfs.family(pid))
        return {pid: stat for pid, stat in family.items() if pid in pids or stat.terminal}
    return _stats(pid for each in on_port if not each.peer for pid in holders.get(each.inode, ()))


def _busiest() -> dict[int, Stat]:
    before = _stats(procfs.pids())
    time.sleep(_MEASURING_SECONDS)
    after = _stats(procfs.pids())
    used = {pid: stat.cpu_seconds - (before[pid].cpu_seconds if pid in before else 0) for pid, stat in after.items()}
    return {pid: after[pid] for pid in sorted(used, key=used.__getitem__)[-1:] if used[pid] > 0}
