"""How much the guest is being used. The host asks every few seconds, so this starts no process."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Collection
from pathlib import Path

from seamless.guest_agent import jobs, schedule, terminals
from seamless.guest_agent.ignored_load import IgnoredLoad, Load
from seamless.guest_agent.ignored_sockets import IgnoredSockets
from seamless.guest_agent.inhibit import inhibitors
from seamless.guest_agent.park_request import park_requested
from seamless.guest_agent.process_table import ProcessTable
from seamless.guest_agent.waiting_requests import waiting_requests
from seamless.protocol.idle import NOTHING_IGNORED, REFRESH_UNITS, UPGRADE_UNITS, IgnoreRules, Usage

__all__ = ["UsageMeter", "inhibitors", "measure_usage"]

_SECTOR_BYTES = 512  # in block statistics, whatever the disk's own sector size
_REMEMBERED_NAMES = 4096  # Matching each process against each pattern is too slow to repeat.


class UsageMeter:
    """Remembers enough to keep its counters from ever falling."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cpu_busy_seconds = 0.0
        self._sectors_by_disk: dict[str, int] = {}
        self._disk_bytes = 0
        self._total = self._counted = Load()
        self._processes = ProcessTable(root)
        self._ignored_load = IgnoredLoad(root)
        self._ignored_sockets = IgnoredSockets()
        self._rules = NOTHING_IGNORED
        self._match = functools.lru_cache(_REMEMBERED_NAMES)(self._rules.match)

    def measure(self, ignore: IgnoreRules = NOTHING_IGNORED, timer_units: Collection[str] = ()) -> Usage:
        if ignore != self._rules:
            self._rules, self._match = ignore, functools.lru_cache(_REMEMBERED_NAMES)(ignore.match)
        members = self._processes.read()
        pids = {pid for pid, member in members.items() if self._match(member.name, member.unit)} - {os.getpid()}
        cgroups = {members[pid].cgroup for pid in pids if self._match("", members[pid].unit)}
        ignored = self._ignored_load.measure(members, pids, cgroups)
        before, self._total = self._total, Load(self._measure_cpu(), self._measure_disks())
        self._counted += self._total - before - ignored
        units = {member.unit for member in members.values()}
        counted = {pid: member for pid, member in members.items() if pid not in pids}
        multiplexed = {each.terminal for each in members.values() if each.name in terminals.MULTIPLEXERS} - {0}
        of_jobs = jobs.own_terminals(self._root, members, timer_units)
        idle_seconds, terminal = terminals.last_used(self._root, multiplexed, of_jobs)
        ignored_sockets = self._ignored_sockets.read(pids)
        return Usage(
            cpu_busy_seconds=self._counted.cpu_seconds,
            disk_bytes=int(self._counted.disk_bytes),
            inhibitors=inhibitors(self._root, ("sleep", "idle")),
            park_requested=park_requested(self._root),
            login_idle_seconds=idle_seconds,
            ignored_sockets=ignored_sockets,
            package_units=tuple(unit for unit in (*UPGRADE_UNITS, *REFRESH_UNITS) if unit in units),
            jobs=jobs.running_jobs(self._root, counted, timer_units),
            jobs_ended=jobs.endings(self._root, members),
            requests=waiting_requests(counted, {each.inode for each in ignored_sockets}),
            terminal=terminal,
            has_status_bar=bool(multiplexed),
            session_seconds=self._session_seconds(),
        )

    def _measure_cpu(self) -> float:
        with open(self._root / "proc/stat", "rb") as stat:
            user, nice, system, _idle, _iowait, irq, softirq = map(int, stat.readline().split()[1:8])
        busy = (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
        own = os.times()
        busy -= own.user + own.system + own.children_user + own.children_system
        # The kernel samples the total at each tick but accounts a process exactly, so the difference can dip.
        self._cpu_busy_seconds = max(self._cpu_busy_seconds, busy)
        return self._cpu_busy_seconds

    def _measure_disks(self) -> int:
        for line in (self._root / "proc/diskstats").read_text().splitlines():
            fields = line.split()
            name, sectors = fields[2], int(fields[5]) + int(fields[9])  # read and written
            before = self._sectors_by_disk.get(name, 0)
            # Partitions, device-mapper, RAID, loop and zram have no device of their own, and would count twice.
            if sectors != before and (self._root / "sys/block" / name / "device").exists():
                self._disk_bytes += max(0, sectors - before) * _SECTOR_BYTES
            self._sectors_by_disk[name] = sectors
        return self._disk_bytes

    def _session_seconds(self) -> float | None:
        with contextlib.suppress(OSError):
            return max(0.0, time.time() - (self._root / "run/systemd/sessions").stat().st_mtime)
        return None


_METER = UsageMeter()
_MEASURING = threading.Lock()


def measure_usage(ignore: IgnoreRules = NOTHING_IGNORED) -> Usage:
    with _MEASURING:
        return _METER.measure(ignore, schedule.timer_units())
