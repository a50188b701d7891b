"""Find a file system that is frozen, as by fsfreeze or by qemu-guest-agent for a snapshot.

The kernel has no way to ask, short of freezing it. So a thread begins a write that can only fail, and is watched: on a
frozen file system it waits until the thaw.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading

from seamless.linux import procfs
from seamless.protocol.patience import Patience

_FREEZABLE = frozenset(
    ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "jfs", "nilfs2", "reiserfs", "gfs2", "ocfs2", "bcachefs")
)
_IMPOSSIBLE_NAME = "x" * 4000  # Too long for any of those, which is found out after the wait and before any I/O.
_WAITING_FOR_THAW = "percpu_rwsem_wait"
_LOOK_SECONDS = 0.02
_PATIENCE_SECONDS = 5  # for a kernel that does not say what a thread waits for
_SHOWN_CHARACTERS = 200
_ESCAPE = re.compile(r"\\([0-7]{3})")


class _Probe(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="fs-freeze", daemon=True)
        self.mount_point = ""
        self.patience = Patience(_PATIENCE_SECONDS, lambda: not self._is_blocked())

    def run(self) -> None:
        for mount_points in _mount_points():
            for self.mount_point in mount_points:
                if _begin_write(self.mount_point):
                    break

    def _is_blocked(self) -> bool:
        """In the kernel, and not merely short of a CPU."""
        with contextlib.suppress(OSError):  # It has ended.
            return procfs.thread_state(self.native_id or 0) == "D"
        return False

    def waits_for_thaw(self) -> bool:
        with contextlib.suppress(OSError):  # It has ended.
            return procfs.text(f"/proc/self/task/{self.native_id}/wchan").startswith(_WAITING_FOR_THAW)
        return False


def _mount_points() -> list[list[str]]:
    """Of each file system that can be frozen."""
    topmost = {}
    for line in procfs.text("/proc/thread-self/mountinfo").split("\n")[:-1]:
        words = line.split(" ")
        mount_point = _ESCAPE.sub(lambda found: chr(int(found[1], 8)), words[4])
        topmost[mount_point] = (words[2], words[words.index("-") + 1])
    by_device: dict[str, list[str]] = {}
    for mount_point, (device, kind) in topmost.items():
        if kind in _FREEZABLE:
            by_device.setdefault(device, []).append(mount_point)
    return list(by_device.values())


def _begin_write(mount_point: str) -> bool:
    """False if the mount point is a file, or is gone."""
    try:
        folder = os.open(mount_point, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        os.rmdir(_IMPOSSIBLE_NAME, dir_fd=folder)
    os.close(folder)
    return True


_waiting: list[_Probe] = []  # Nothing can end that wait, so there is never more than one.


def frozen_filesystems() -> tuple[str, ...]:
    """The first that is found, as an inhibitor."""
    if _waiting and (found := _watch(_waiting[0])):
        return found
    _waiting[:] = [_Probe()]
    _waiting[0].start()
    return _watch(_waiting[0])


def _watch(probe: _Probe) -> tuple[str, ...]:
    while True:
        probe.join(_LOOK_SECONDS)
        frozen = probe.waits_for_thaw()  # Read first: a thread that is exiting may wait in the same function.
        if not probe.is_alive():
            return ()
        if frozen or not probe.patience.next_wait_seconds():
            state = "is frozen" if frozen else "is frozen or does not respond"
            return (f"the file system at {probe.mount_point[:_SHOWN_CHARACTERS]} {state}",)
