"""Push a VM's memory into swap through its cgroup, in a way that cannot kill it."""

import contextlib
import errno
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from seamless.linux import cgroups, procfs
from seamless.protocol.errors import Refused

_MIB = 1 << 20
_STEP_BYTES = 64 * _MIB
_FRUITLESS_STEPS, _FRUITLESS_STEPS_FAR_OFF = 4, 9  # Reclaim can stall for a second or two.
_FAR_OFF_BYTES = 36 * _MIB  # Page tables stay, and grow with the guest.
_WRITEBACK_SECONDS = 0.05  # A page can be freed only once the disk has it.
_V1_LIMIT, _V1_OOM = "memory.limit_in_bytes", "memory.oom_control"


@dataclass(frozen=True)
class Cap:
    """A VM's cgroup, with the limits that it had before the park."""

    cgroup: str
    limits: dict[str, str]

    @classmethod
    def of(cls, pid: int) -> "Cap":
        cgroup = cgroups.memory_cgroup(pid)
        # Without one of its own, QEMU is in libvirtd's cgroup or in the root, which are not ours to squeeze.
        if not _is_own(cgroup, pid):
            raise Refused("it has no memory cgroup; add `memory` to cgroup_controllers in libvirt's qemu.conf")
        if (cgroup / "memory.high").exists():
            return cls(str(cgroup), {"memory.high": (cgroup / "memory.high").read_text().strip()})
        oom_kill_disabled = (cgroup / _V1_OOM).read_text().split()[1]
        return cls(str(cgroup), {_V1_LIMIT: (cgroup / _V1_LIMIT).read_text().strip(), _V1_OOM: oom_kill_disabled})

    def charged_bytes(self) -> int:
        try:
            return cgroups.charged_bytes(Path(self.cgroup))
        except OSError:  # The VM is on disk, or has ended.
            return 0

    def swap_obstacle(self) -> str:
        for name in ("memory.swap.max", "memory.swappiness"):
            path = Path(self.cgroup, name)
            if path.exists() and path.read_text().strip() == "0":
                return f"its cgroup forbids swapping; raise {path}"
        return ""

    def squeeze(self, target_bytes: int, proceed: Callable[[], None]) -> None:
        """In steps, between which `proceed` may raise and the cap is lifted. Stops when it no longer helps."""
        fruitless, lowest = 0, self.charged_bytes()
        while (charged := self.charged_bytes()) > target_bytes + _MIB:
            if fruitless >= (_FRUITLESS_STEPS_FAR_OFF if charged > target_bytes + _FAR_OFF_BYTES else _FRUITLESS_STEPS):
                return
            proceed()
            try:
                self._reclaim_to(max(target_bytes, charged - _STEP_BYTES), charged)
            except OSError as error:
                if error.errno not in (errno.EBUSY, errno.EAGAIN, errno.EINTR):
                    raise
            finally:
                self.lift()
            fruitless = fruitless + 1 if self.charged_bytes() > lowest - _MIB else 0
            time.sleep(fruitless * _WRITEBACK_SECONDS)
            lowest = min(lowest, self.charged_bytes())

    def _reclaim_to(self, size_bytes: int, charged_bytes: int) -> None:
        cgroup = Path(self.cgroup)
        if _V1_LIMIT in self.limits:
            (cgroup / _V1_OOM).write_text("1")  # At the limit QEMU waits for the lift instead of being killed.
            (cgroup / _V1_LIMIT).write_text(str(size_bytes))
        elif (cgroup / "memory.reclaim").exists():
            (cgroup / "memory.reclaim").write_text(str(charged_bytes - size_bytes))
        else:  # Before Linux 5.19. Never memory.max, which kills when reclaim falls short.
            (cgroup / "memory.high").write_text(str(size_bytes))

    def lift(self) -> None:
        for name, value in self.limits.items():
            with contextlib.suppress(FileNotFoundError):
                Path(self.cgroup, name).write_text(value)


def _is_own(cgroup: Path, pid: int) -> bool:
    if cgroup in cgroups.hierarchies().values():
        return False
    names = set()
    for member in set(cgroups.members(cgroup)) - {pid}:
        with contextlib.suppress(OSError):
            names.add(procfs.text(f"/proc/{member}/comm").strip())
    return not names & {"libvirtd", "virtqemud"}
