"""Where a process's cgroups are in the file system, on cgroup v1, v2 and the hybrid of both."""

from __future__ import annotations

import functools
from pathlib import Path

from seamless.linux import procfs

UNIFIED = ""  # The v2 hierarchy has no controller name in /proc/PID/cgroup.


@functools.cache
def hierarchies() -> dict[str, Path]:
    """Mount points by mount option; a v1 hierarchy's options include its controllers."""
    found: dict[str, Path] = {}
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, target, kind, options = line.split()[:4]
        if kind in ("cgroup", "cgroup2"):
            found.update(dict.fromkeys(options.split(",") if kind == "cgroup" else [UNIFIED], Path(target)))
    return found


def cgroups_of(pid: int) -> dict[str, Path]:
    """The process's cgroup directories, by controller."""
    found = {}
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            if controller in hierarchies():
                found[controller] = hierarchies()[controller] / path.lstrip("/")
    return found


def memory_cgroup(pid: int) -> Path:
    cgroups = cgroups_of(pid)
    if "memory" in cgroups:
        return cgroups["memory"]
    # On v2 the process may be in a child of the cgroup that is charged, as QEMU is in libvirt's `emulator`.
    lineage = (cgroups[UNIFIED], *cgroups[UNIFIED].parents)
    return next((cgroup for cgroup in lineage if (cgroup / "memory.current").exists()), hierarchies()[UNIFIED])


def charged_bytes(cgroup: Path | str) -> int:
    """The cgroup's whole charge. Unlike RSS, this counts the swap cache, file cache and kernel memory."""
    names = ("memory.usage_in_bytes", "memory.current")
    likely, other = names if "memory" in hierarchies() else reversed(names)
    try:
        return int(procfs.text(f"{cgroup}/{likely}"))
    except FileNotFoundError:
        return int(procfs.text(f"{cgroup}/{other}"))


def statistics(cgroup: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, (cgroup / "memory.stat").read_text().splitlines())}


def own_bytes(cgroup: Path) -> int:
    """Its charge without the cache of files that it has not mapped, which the kernel would give to anybody in need."""
    counts = statistics(cgroup)
    names = ("file", "file_mapped") if "file" in counts else ("total_cache", "total_mapped_file")
    return max(0, charged_bytes(cgroup) - max(0, counts[names[0]] - counts[names[1]]))


def members(cgroup: Path) -> list[int]:
    """On v2 the kernel lists one that has just been reaped as 0, which `kill` would take for our own group."""
    return [int(pid) for pid in (cgroup / "cgroup.procs").read_text().split() if pid != "0"]
