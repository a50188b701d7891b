"""How much the guest is being used. The host asks every few seconds, so this starts no process."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path

from seamless.guest_agent.inhibit import inhibitors
from seamless.guest_agent.park_request import park_requested
from seamless.protocol.idle import Usage

__all__ = ["UsageMeter", "inhibitors", "measure_usage"]

_SECTOR_BYTES = 512  # in block statistics, whatever the disk's own sector size
_TERMINALS = {"dev/pts": re.compile(r"\d+"), "dev": re.compile(r"tty[1-9]\d*|ttyS\d+|hvc\d+")}


class UsageMeter:
    """Remembers enough to keep its counters from ever falling."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cpu_busy_seconds = 0.0
        self._sectors_by_disk: dict[str, int] = {}
        self._disk_bytes = 0

    def measure(self) -> Usage:
        return Usage(
            cpu_busy_seconds=self._measure_cpu(),
            disk_bytes=self._measure_disks(),
            inhibitors=inhibitors(self._root),
            park_requested=park_requested(self._root),
            login_idle_seconds=self._measure_terminals(),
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

    def _measure_terminals(self) -> float | None:
        """The kernel stamps a terminal's atime on input and its mtime on output, in steps of 8 s."""
        stamps = []
        for directory, pattern in _TERMINALS.items():
            with contextlib.suppress(FileNotFoundError), os.scandir(self._root / directory) as entries:
                for entry in entries:
                    if pattern.fullmatch(entry.name):
                        with contextlib.suppress(FileNotFoundError):
                            stamps += [entry.stat().st_atime, entry.stat().st_mtime]
        # A stamp in the future dates from before the clock was set back, and would look like use until it is reached.
        now = time.time()
        return min((now - stamp for stamp in stamps if stamp <= now), default=None)


_METER = UsageMeter()


def measure_usage() -> Usage:
    return _METER.measure()
