"""A VM's share of a busy host's CPUs, which is raised while a client waits for it to wake."""

import contextlib
import fnmatch
from dataclasses import dataclass
from pathlib import Path

from seamless.linux import cgroups, procfs

_FAVOUR = 100
_MOST = {"cpu.weight": 10_000, "cpu.shares": 262_144}  # on cgroup v2 and v1
_VM_CGROUPS = ("machine-qemu*.scope", "*.libvirt-qemu")  # as libvirt names them, with systemd and without


@dataclass(frozen=True)
class CpuWeight:
    """A weight that somebody else has set since the park is left alone. No method raises."""

    path: str
    usual: int

    @classmethod
    def of(cls, pid: int) -> "CpuWeight | None":
        """Of the cgroup that competes with the other VMs. QEMU's threads are in its descendants."""
        with contextlib.suppress(OSError, KeyError):
            found = cgroups.cgroups_of(pid)
            own = found.get("cpu") or found[cgroups.UNIFIED]
            for cgroup in (own, *own.parents):
                if any(fnmatch.fnmatchcase(cgroup.name, pattern) for pattern in _VM_CGROUPS):
                    paths = (cgroup / name for name in _MOST)
                    return next((cls(str(path), int(path.read_text())) for path in paths if path.exists()), None)
        return None

    @property
    def _favoured(self) -> int:
        return min(self.usual * _FAVOUR, _MOST[Path(self.path).name])

    def favour(self) -> None:
        self._change(self.usual, self._favoured)

    def restore(self) -> None:
        self._change(self._favoured, self.usual)

    def _change(self, expected: int, wanted: int) -> None:
        with contextlib.suppress(OSError):  # The VM has ended.
            if int(procfs.text(self.path)) == expected:
                Path(self.path).write_text(str(wanted))
