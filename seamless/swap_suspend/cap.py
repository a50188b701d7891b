"""Push a VM's memory into swap through its cgroup, in a way that cannot kill it."""

import contextlib
import errno
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from seamless.linux import cgroups, procfs
from seamless.linux.libc import PAGE_BYTES
from seamless.protocol.errors import Refused
from seamless.swap_suspend import pages

_MIB = 1 << 20
_STEP_BYTES = 64 * _MIB
_FRUITLESS_STEPS, _FRUITLESS_STEPS_FAR_OFF = 4, 9  # Reclaim can stall for a second or two.
_FAR_OFF_BYTES = 36 * _MIB  # Page tables stay, and grow with the guest.
_WRITEBACK_SECONDS = 0.05  # A page can be freed only once the disk has it.
_MOST_WRITEBACK_SECONDS, _LOOK_SECONDS = 2, 0.003
_V1_LIMIT, _V1_OOM = "memory.limit_in_bytes", "memory.oom_control"
_ZSWAP_LIMIT, _SWAPPED = "memory.zswap.max", "memory.swap.current"
_SWAPPINESS, _WITH_SWAP = Path("/proc/sys/vm/swappiness"), " swappiness=60"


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
            limits = {name: _setting(cgroup / name) for name in ("memory.high", _ZSWAP_LIMIT)}
            return cls(str(cgroup), {name: value for name, value in limits.items() if value})
        oom_kill_disabled = (cgroup / _V1_OOM).read_text().split()[1]
        return cls(str(cgroup), {_V1_LIMIT: (cgroup / _V1_LIMIT).read_text().strip(), _V1_OOM: oom_kill_disabled})

    def charged_bytes(self) -> int:
        try:
            return cgroups.charged_bytes(self.cgroup)
        except OSError:  # The VM is on disk, or has ended.
            return 0

    def own_bytes(self) -> int:
        try:
            return cgroups.own_bytes(Path(self.cgroup))
        except OSError:
            return 0

    def nested_table_bytes(self) -> int:
        """KVM's page tables for the guest."""
        try:
            return cgroups.statistics(Path(self.cgroup)).get("sec_pagetables", 0)
        except OSError:
            return 0

    def swap_obstacle(self, needed_bytes: int) -> str:
        cgroup = Path(self.cgroup)
        if _setting(path := cgroup / "memory.swappiness") == "0":
            return f"its cgroup forbids swapping; raise {path}"
        for each in (cgroup, *cgroup.parents):
            if _setting(path := each / "memory.zswap.writeback") == "0":
                return f"its cgroup may swap only into the host's RAM; write 1 to {path}"
            if (limit := _setting(path := each / "memory.swap.max")).isdigit():
                # What the VM has in swap already is part of what it needs.
                others_bytes = int(_setting(each / _SWAPPED)) - int(_setting(cgroup / _SWAPPED))
                if (room_bytes := max(0, int(limit) - others_bytes)) < needed_bytes:
                    return f"it may swap {room_bytes // _MIB} MiB, and needs {needed_bytes // _MIB}; raise {path}"
        if _V1_LIMIT not in self.limits and _setting(_SWAPPINESS) == "0" and not self._takes_swappiness():
            return "vm.swappiness is 0, so this kernel would not swap it; run `sysctl vm.swappiness=1`"
        return ""

    def _takes_swappiness(self) -> bool:
        """Since Linux 6.11."""
        with contextlib.suppress(OSError):
            Path(self.cgroup, "memory.reclaim").write_text(f"0{_WITH_SWAP}")
            return True
        return False

    def squeeze(self, target_bytes: int, proceed: Callable[[], None]) -> None:
        """In steps, between which `proceed` may raise and the cap is lifted. Stops when it no longer helps."""
        fruitless, lowest = 0, self.charged_bytes()
        while (charged := self.charged_bytes()) > target_bytes + _MIB:
            if fruitless >= (_FRUITLESS_STEPS_FAR_OFF if charged > target_bytes + _FAR_OFF_BYTES else _FRUITLESS_STEPS):
                return
            proceed()
            self.squeeze_once(max(target_bytes, charged - _STEP_BYTES))
            fruitless = fruitless + 1 if self.charged_bytes() > lowest - _MIB else 0
            if fruitless:
                self._await_disk(fruitless * _WRITEBACK_SECONDS, proceed)
            lowest = min(lowest, self.charged_bytes())

    def squeeze_to_pages(self, pid: int, kept: Collection[int], floor_bytes: int, proceed: Callable[[], None]) -> None:
        """Take all but these pages. The kernel may take some of them too, and no other page stays in their place."""
        pages.page_out_all_but(pid, kept, proceed)
        pages.shield(pid, kept)
        self._await_disk(0, proceed)
        for _ in range(_FRUITLESS_STEPS):
            self.squeeze(target_bytes := floor_bytes + min(len(kept) * PAGE_BYTES, _swappable_bytes(pid)), proceed)
            if self.charged_bytes() > target_bytes + _MIB:
                return

    @contextlib.contextmanager
    def past_zswap(self) -> Iterator[None]:
        """Until the end of the block, or of a squeeze within it."""
        try:
            self._bypass_zswap()
            yield
        finally:
            self.lift()

    def _await_disk(self, least_seconds: float, proceed: Callable[[], None]) -> None:
        started = time.monotonic()
        while (seconds := time.monotonic() - started) < least_seconds or (
            seconds < _MOST_WRITEBACK_SECONDS and self._writeback_bytes() > _MIB // 2
        ):
            proceed()
            time.sleep(_LOOK_SECONDS)

    def _writeback_bytes(self) -> int:
        try:
            counts = cgroups.statistics(Path(self.cgroup))
        except OSError:
            return 0
        return counts.get("file_writeback", counts.get("total_writeback", 0))

    def _bypass_zswap(self) -> None:
        """Its pool is RAM, and is charged to the VM."""
        if _ZSWAP_LIMIT in self.limits:
            Path(self.cgroup, _ZSWAP_LIMIT).write_text("0")

    def squeeze_once(self, target_bytes: int) -> None:
        try:
            if (charged_bytes := self.charged_bytes()) > target_bytes:
                self._reclaim_to(target_bytes, charged_bytes)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EAGAIN, errno.EINTR):
                raise
        finally:
            self.lift()

    def _reclaim_to(self, size_bytes: int, charged_bytes: int) -> None:
        cgroup = Path(self.cgroup)
        self._bypass_zswap()
        if _V1_LIMIT in self.limits:
            (cgroup / _V1_OOM).write_text("1")  # At the limit QEMU waits for the lift instead of being killed.
            (cgroup / _V1_LIMIT).write_text(str(size_bytes))
        elif (cgroup / "memory.reclaim").exists():
            options = _WITH_SWAP if _setting(_SWAPPINESS) == "0" else ""
            (cgroup / "memory.reclaim").write_text(f"{charged_bytes - size_bytes}{options}")
        else:  # Before Linux 5.19. Never memory.max, which kills when reclaim falls short.
            (cgroup / "memory.high").write_text(str(size_bytes))

    def lift(self) -> None:
        for name, value in self.limits.items():
            with contextlib.suppress(FileNotFoundError):
                Path(self.cgroup, name).write_text(value)


def _swappable_bytes(pid: int) -> int:
    try:
        return procfs.swappable_bytes(pid)
    except (OSError, KeyError):  # The VM has ended.
        return 0


def _setting(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""


def _is_own(cgroup: Path, pid: int) -> bool:
    if cgroup in cgroups.hierarchies().values():
        return False
    names = set()
    for member in set(cgroups.members(cgroup)) - {pid}:
        with contextlib.suppress(OSError):
            names.add(procfs.text(f"/proc/{member}/comm").strip())
    return not names & {"libvirtd", "virtqemud"}
