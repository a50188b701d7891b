"""`seamless lab down`. It trusts no record of what was started, so it works after a crash."""

import contextlib
import functools
import os
import shutil
import signal
from pathlib import Path

from seamless.lab import layout
from seamless.linux import cgroups
from seamless.linux.programs import run
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError


def lab_cgroups() -> list[Path]:
    return sorted({root.resolve() / layout.CGROUP for root in cgroups.hierarchies().values()})


def _cgroup_tree() -> list[Path]:
    """Children before their parents."""
    return [Path(folder) for root in lab_cgroups() for folder, _, _ in os.walk(root, topdown=False)]


def _namespaces() -> list[Path]:
    return sorted(layout.netns_path("").glob(layout.netns_name("*")))


def _processes() -> set[int]:
    """The lab's are those in its network namespaces or its cgroups."""
    # A name that a crash left without its namespace is a plain file, whose inode could be any namespace's number.
    namespace_device = os.stat("/proc/self/ns/net").st_dev
    ours = {f"net:[{facts.st_ino}]" for facts in map(os.stat, _namespaces()) if facts.st_dev == namespace_device}
    found: set[int] = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "ns/net") in ours:
                found.add(int(process.name))
    for cgroup in _cgroup_tree():
        with contextlib.suppress(OSError):
            found.update(cgroups.members(cgroup))
    return found - {0, os.getpid()}


def _kill_all() -> bool:
    processes = _processes()
    for pid in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return not processes


def _remove_cgroups() -> bool:
    for cgroup in _cgroup_tree():
        with contextlib.suppress(OSError):
            cgroup.rmdir()
    return not _cgroup_tree()


def _remove(folder: Path) -> bool:
    shutil.rmtree(folder, ignore_errors=True)  # The last threads of a killed service may still be at work in it.
    return not folder.exists()


def take_down() -> None:
    if not wait_until(_kill_all, 60, every_seconds=0.05) or not wait_until(_remove_cgroups, 30):
        raise SeamlessError(f"the lab's processes {sorted(_processes())} will not end; run `seamless lab down` again")
    for namespace in _namespaces():
        run("ip", "netns", "delete", namespace.name)
    if str(layout.SWAP_FILE) in Path("/proc/swaps").read_text().split():
        run("swapoff", layout.SWAP_FILE, timeout=600)
    if layout.RUN.is_mount():
        run("umount", "--lazy", layout.RUN)
    for folder in (layout.STATE, layout.RUN):
        if not wait_until(functools.partial(_remove, folder), 5):
            raise SeamlessError(f"{folder} cannot be removed; see whether something is mounted in it")
