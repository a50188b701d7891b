"""How much of the guest's CPU time and disk traffic was the work of ignored units and processes."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from seamless.guest_agent.process_table import Member, child_faults, read_stat
from seamless.linux import procfs

_CONTAINER_SCOPES = ("docker-", "libpod-", "cri-containerd-", "nerdctl-", "crio-")
_CHECK_PERIOD_SECONDS = 30.0


@dataclass(frozen=True)
class Load:
    cpu_seconds: float = 0.0
    disk_bytes: float = 0.0

    def __add__(self, other: Load) -> Load:
        return Load(self.cpu_seconds + other.cpu_seconds, self.disk_bytes + other.disk_bytes)

    def __sub__(self, other: Load) -> Load:
        """Never below zero."""
        return Load(max(0.0, self.cpu_seconds - other.cpu_seconds), max(0.0, self.disk_bytes - other.disk_bytes))

    def __mul__(self, factor: float) -> Load:
        return Load(self.cpu_seconds * factor, self.disk_bytes * factor)

    def at_most(self, limit: Load) -> Load:
        return Load(min(self.cpu_seconds, limit.cpu_seconds), min(self.disk_bytes, limit.disk_bytes))


_NO_LOAD = Load()
_CHECK = Load(3.0, 16 << 20)  # the most that health checks may cost inside one container in each period


@dataclass
class _Container:
    """A health check runs in its container's own scope, where only its timing tells it from the container's work."""

    child_faults: int  # of the runtime's processes that are the parents of the container's
    allowance: Load = _CHECK
    was_checked: bool = False
    usual_per_second: Load = _NO_LOAD  # its own work, as of the last sample without a check

    def forgive(self, load: Load, child_faults: int, entering: bool, seconds: float) -> Load:
        """The runtime reaps a child as a check starts and as it ends. One check may span two samples."""
        checked = entering or child_faults != self.child_faults
        self.allowance = (self.allowance + _CHECK * (seconds / _CHECK_PERIOD_SECONDS)).at_most(_CHECK)
        forgiven = _NO_LOAD
        if checked or self.was_checked:
            forgiven = (load - self.usual_per_second * seconds).at_most(self.allowance)
        elif seconds > 0:
            self.usual_per_second = load * (1 / seconds)
        self.child_faults, self.was_checked, self.allowance = child_faults, checked, self.allowance - forgiven
        return forgiven


class IgnoredLoad:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._measured_at = time.monotonic()
        self._pids: Collection[int] = ()
        self._totals: dict[str | int, Load] = {}  # by cgroup or PID
        self._unit_loads: dict[str, Load] = {}
        self._containers: dict[str, _Container] = {}

    def measure(self, members: Mapping[int, Member], pids: Collection[int], cgroups: Collection[str]) -> Load:
        """Since the last call, of these ignored processes and of the cgroups of ignored units."""
        totals: dict[str | int, Load] = {}
        by_cgroup: dict[str, list[int]] = {}
        for pid, member in members.items():
            by_cgroup.setdefault(member.cgroup, []).append(pid)

        def growth(source: str | int) -> Load:
            """A source that is new to this meter has done all its work since the last call, unless it ran then."""
            owners = by_cgroup[source] if isinstance(source, str) else [source]
            try:
                total = self._of_cgroup(source, owners) if isinstance(source, str) else self._of_process(source)
            except (OSError, IndexError):  # It has just ended, or the guest has no cgroup v2.
                return Load()
            totals[source] = total
            return total - self._totals.get(source, total if any(pid in self._pids for pid in owners) else Load())

        unit_loads = {cgroup: growth(cgroup) for cgroup in cgroups}
        # A unit's counters vanish with it, so its last stretch is taken to be like the one before.
        ended = [load for cgroup, load in self._unit_loads.items() if cgroup not in by_cgroup]
        ignored = sum((*unit_loads.values(), *ended), Load())
        ignored = sum((growth(pid) for pid in pids if members[pid].cgroup not in totals), ignored)
        excepted = [pid for cgroup in cgroups if cgroup in totals for pid in by_cgroup[cgroup] if pid not in pids]
        ignored -= sum(map(growth, excepted), Load())

        now, containers = time.monotonic(), {}
        entering = any(members[pid].name.startswith(("runc", "crun")) for pid in pids)
        for cgroup, inside in by_cgroup.items():
            if cgroup not in cgroups and members[inside[0]].unit.startswith(_CONTAINER_SCOPES):
                runtimes = {members[pid].parent for pid in inside if members[pid].parent in pids} - set(inside)
                if runtimes:
                    faults = child_faults(self._root, runtimes)
                    container = containers[cgroup] = self._containers.get(cgroup) or _Container(faults)
                    ignored += container.forgive(growth(cgroup), faults, entering, now - self._measured_at)
        self._totals, self._unit_loads, self._containers = totals, unit_loads, containers
        self._pids, self._measured_at = members.keys(), now
        return ignored

    def _of_cgroup(self, cgroup: str, pids: Collection[int]) -> Load:
        folder = f"{self._root}/sys/fs/cgroup{cgroup}"
        cpu_seconds = int(procfs.text(f"{folder}/cpu.stat").split()[1]) / 1e6  # usage_usec comes first.
        try:
            rows = [line.split() for line in procfs.text(f"{folder}/io.stat").splitlines()]
        except FileNotFoundError:  # systemd enables the io controller only when a unit asks for it.
            return Load(cpu_seconds, sum(map(self._disk_bytes, pids)))
        # A device that is stacked on a disk has a row too, and would count twice.
        on_disks = [row for row in rows if row and os.path.exists(f"{self._root}/sys/dev/block/{row[0]}/device")]
        sizes = (int(field[7:]) for row in on_disks for field in row if field.startswith(("rbytes=", "wbytes=")))
        return Load(cpu_seconds, sum(sizes))

    def _of_process(self, pid: int) -> Load:
        return Load(read_stat(self._root, pid).cpu_seconds, self._disk_bytes(pid))

    def _disk_bytes(self, pid: int) -> int:
        try:
            counters = procfs.fields(f"{self._root}/proc/{pid}/io")
        except OSError:
            return 0
        return int(counters.get("read_bytes", 0)) + int(counters.get("write_bytes", 0))
