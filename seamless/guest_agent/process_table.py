"""The guest's processes with their names and units, kept up to date at little cost."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from seamless.linux import procfs

_KERNEL_THREAD = 0x00200000  # PF_KTHREAD
_REVIEW_SAMPLES = 64  # An exec or a move to another cgroup shows within this many samples.


@dataclass(frozen=True)
class Stat:
    name: str
    parent: int
    in_kernel: bool
    cpu_seconds: float  # its own
    child_faults: int  # grows whenever it reaps a child, however short that child's life was
    terminal: int  # the device's number; 0 for none
    in_foreground: bool
    started_at: float  # on the clock of CLOCK_BOOTTIME


@dataclass(frozen=True)
class Member:
    name: str
    parent: int
    unit: str
    cgroup: str  # the unit's, below the root of the hierarchy
    terminal: int = 0
    network: str = ""  # its namespace


def read_stat(root: Path, pid: int) -> Stat:
    head, _, tail = procfs.text(f"{root}/proc/{pid}/stat").rpartition(")")
    fields = tail.split()
    ticks = os.sysconf("SC_CLK_TCK")
    return Stat(
        name=head.partition("(")[2],
        parent=int(fields[1]),
        in_kernel=bool(int(fields[6]) & _KERNEL_THREAD),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / ticks,
        child_faults=int(fields[8]),
        terminal=int(fields[4]),
        in_foreground=fields[2] == fields[5],
        started_at=int(fields[19]) / ticks,
    )


def child_faults(root: Path, pids: Iterable[int]) -> int:
    faults = 0
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):
            faults += read_stat(root, pid).child_faults
    return faults


class ProcessTable:
    """Reads a process when it is new, once more in case it was about to exec, and seldom after that."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._members: dict[int, Member | None] = {}  # None for a kernel thread
        self._new: set[int] = set()
        self._samples = 0

    def read(self) -> dict[int, Member]:
        pids = {int(name) for name in os.listdir(self._root / "proc") if name.isdigit()}
        self._samples += 1
        members = {pid: member for pid, member in self._members.items() if pid in pids}
        new = pids - members.keys()
        for pid in pids:
            if pid in new or pid in self._new or (pid + self._samples) % _REVIEW_SAMPLES == 0:
                with contextlib.suppress(OSError, IndexError):  # It has just ended.
                    members[pid] = self._describe(pid)
        self._members, self._new = members, new
        return {pid: member for pid, member in members.items() if member}

    def _describe(self, pid: int) -> Member | None:
        stat = read_stat(self._root, pid)
        if stat.in_kernel:
            return None
        lines = procfs.text(f"{self._root}/proc/{pid}/cgroup").splitlines()
        parts = next((line[3:] for line in lines if line.startswith("0::")), "").split("/")
        while parts and not parts[-1].endswith((".service", ".scope")):
            parts.pop()
        network = os.path.basename(os.path.realpath(f"{self._root}/proc/{pid}/ns/net"))
        return Member(stat.name, stat.parent, parts[-1] if parts else "", "/".join(parts), stat.terminal, network)
