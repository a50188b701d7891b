"""Whether the guest can spare the memory that a checkpoint takes, and later its graft. Both lie on a tmpfs."""

from __future__ import annotations

import os

from seamless.linux import procfs

_MIB = 1 << 20
_MEMORY_MARGIN_BYTES = 32 * _MIB
_RUN_MARGIN_BYTES = 4 * _MIB  # The guest's own services write there too.


def shortage(size_bytes: int) -> str:
    """Why a process with this much memory of its own cannot have a checkpoint, or nothing."""
    run = os.statvfs("/run")
    if (free_bytes := run.f_bavail * run.f_frsize) < size_bytes + _RUN_MARGIN_BYTES:
        return f"the guest's /run has only {free_bytes // _MIB} MiB free, too little to copy it; make room there"
    # A graft has its delta both in the agent and in a file.
    if is_running_out(2 * size_bytes):
        return "the guest has too little memory available to copy it; give the VM more"
    return ""


def is_running_out(needed_bytes: int = 0) -> bool:
    return procfs.meminfo_bytes("MemAvailable") < needed_bytes + _MEMORY_MARGIN_BYTES


def private_bytes(status: dict[str, str]) -> int:
    return sum(procfs.size_bytes(status.get(name, "0")) for name in ("RssAnon", "VmSwap"))
