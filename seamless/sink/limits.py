"""Each sink's cgroup, below the container's, with its limits on memory, processes and CPU."""

import contextlib
import functools
import os
import signal
from pathlib import Path

from seamless.linux import cgroups
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError

_CONTROLLERS = ("memory", "pids", "cpu")
_CONTAINERS_OWN = "container.own"  # No sink's name has a dot.
_MOST_PIDS = 4096
_CPU_PERIOD_MICROSECONDS = 100_000
_END_SECONDS = 30


class SinkCgroups:
    """Those of one container. In the other hierarchies of v1, such as `devices`, a sink is in the container's own."""

    def __init__(self, container_pid: int, container_id: str) -> None:
        """Raises `OSError` unless that process is the container's."""
        self._pid = container_pid
        of_container = {
            controller: cgroup.parent if cgroup.name == _CONTAINERS_OWN else cgroup
            for controller, cgroup in cgroups.cgroups_of(container_pid).items()
        }
        self._is_v2 = "memory" not in of_container
        divided = [cgroups.UNIFIED] if self._is_v2 else [each for each in _CONTROLLERS if each in of_container]
        self._divided = list(dict.fromkeys(of_container[each] for each in divided))
        # Their children are taken for sinks, and killed. An ending process shows the root, and a PID may be reused.
        if not all(container_id in each.name for each in self._divided):
            raise ProcessLookupError(f"process {container_pid} is not in the container's cgroup")
        self._undivided = set(of_container.values()) - set(self._divided)
        self._memory = self._divided[0]

    def names(self) -> list[str]:
        try:
            with os.scandir(self._memory) as entries:
                return [each.name for each in entries if each.is_dir() and each.name != _CONTAINERS_OWN]
        except FileNotFoundError:
            return []

    def first_pid(self, name: str) -> int:
        """Of a sink that has no copy yet. 0 if it has ended."""
        return next(iter(cgroups.members(self._memory / name)), 0)

    def make(self, name: str, memory_bytes: int) -> list[Path]:
        """Returns all the cgroups that the sink's processes belong in."""
        if self._is_v2:
            self._delegate()
        # As much again may go to swap. A file is missing on the other version, or if the kernel lacks that limit.
        limits = {
            "memory.limit_in_bytes": memory_bytes,
            "memory.memsw.limit_in_bytes": 2 * memory_bytes,
            "memory.max": memory_bytes,
            "memory.swap.max": memory_bytes,
            "pids.max": _MOST_PIDS,
            "cpu.cfs_period_us": _CPU_PERIOD_MICROSECONDS,
            "cpu.cfs_quota_us": _CPU_PERIOD_MICROSECONDS,
            "cpu.max": f"{_CPU_PERIOD_MICROSECONDS} {_CPU_PERIOD_MICROSECONDS}",
        }
        own = [parent / name for parent in self._divided]
        for cgroup in own:
            cgroup.mkdir()
            for file, limit in limits.items():
                if (cgroup / file).exists():
                    (cgroup / file).write_text(str(limit))
        return [*own, *self._undivided]

    def _delegate(self) -> None:
        """On v2, a cgroup can give controllers to its children only once it has no process itself."""
        if "memory" not in (control := self._memory / "cgroup.subtree_control").read_text().split():
            (own := self._memory / _CONTAINERS_OWN).mkdir(exist_ok=True)
            (own / "cgroup.procs").write_text(str(self._pid))
            offered = (self._memory / "cgroup.controllers").read_text().split()
            control.write_text(" ".join(f"+{each}" for each in _CONTROLLERS if each in offered or each == "memory"))

    def remove(self, name: str) -> None:
        """With its processes. The memory cgroup, by which a sink is listed, goes last."""
        for parent in reversed(self._divided):
            if not wait_until(functools.partial(_is_removed, parent / name), _END_SECONDS, 0.001):
                raise SeamlessError(f"the processes of the sink {name} will not end")

    def shared_bytes(self) -> int:
        """What is charged to the container and to none of its sinks."""
        try:
            sinks_bytes = sum(cgroups.charged_bytes(self._memory / name) for name in self.names())
            return max(0, cgroups.charged_bytes(self._memory) - sinks_bytes)
        except OSError:
            return 0


def _is_removed(cgroup: Path) -> bool:
    with contextlib.suppress(OSError):
        for pid in cgroups.members(cgroup):
            os.kill(pid, signal.SIGKILL)
        cgroup.rmdir()
    return not cgroup.exists()
