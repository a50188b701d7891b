"""Give the guest's free pages back to the host, so that they need not be written to swap.

The balloon is inflated and at once deflated: the pages stay unbacked until the guest next uses them. A parked VM is
therefore never short of memory, and a wake has no balloon to wait for. Only a balloon that gives way is used: a guest
can fill any margin faster than the host could notice.
"""

import math
import re
import time
from collections.abc import Callable

from seamless.hypervisor.machine import Hardware, Machine
from seamless.linux import procfs
from seamless.linux.waiting import wait_until
from seamless.protocol.guest import Memory

_MIB = 1 << 20
_RESERVE_BYTES = 64 * _MIB
_QEMU_OWN_BYTES = 96 * _MIB
_WORTHWHILE_BYTES = 160 * _MIB
_STALLED_SECONDS = 3
_SMALLEST_RAM_BYTES = 128 * _MIB
_MAPPING = re.compile(r"^\S+ rw-.*?^Size: +(\d+).*?^Rss: +(\d+).*?^Swap: +(\d+)", re.MULTILINE | re.DOTALL)


def _backed_bytes(pid: int) -> int:
    """Of the guest's RAM, in the host's RAM or swap. That is in QEMU's large mappings, less an emulator's code."""
    found = _MAPPING.findall(procfs.text(f"/proc/{pid}/smaps"))
    return sum(int(rss) + int(swap) for size, rss, swap in found if int(size) * 1024 >= _SMALLEST_RAM_BYTES) * 1024


def worthwhile_bytes(hardware: Hardware, guest: Memory) -> int:
    """How far to inflate. Only free pages are asked for, so the guest keeps its page cache."""
    if not (hardware.has_balloon and hardware.balloon_gives_way):
        return 0
    free = min(guest.free_bytes, hardware.memory_bytes)
    backed_but_free = _backed_bytes(hardware.pid) - (hardware.memory_bytes - free)
    spare = free - max(_RESERVE_BYTES, hardware.memory_bytes // 32)
    return spare // _MIB * _MIB if min(backed_but_free, spare) > _WORTHWHILE_BYTES else 0


def move(machine: Machine, left_bytes: int, proceed: Callable[[], None] = lambda: None) -> bool:
    """False if the guest stopped following, for want of a driver or because it needs the pages. `proceed` may raise."""
    machine.set_balloon(left_bytes)
    nearest, moved_at = math.inf, time.monotonic()

    def settled() -> bool:
        nonlocal nearest, moved_at
        proceed()
        if (distance := abs(machine.balloon_bytes() - left_bytes)) < nearest:
            nearest, moved_at = distance, time.monotonic()
        return not distance or distance > nearest or time.monotonic() - moved_at > _STALLED_SECONDS

    return wait_until(settled, 600, every_seconds=0.1) and not nearest


def bytes_to_swap(hardware: Hardware, guest: Memory) -> int:
    """What is in the host's RAM now and will still be in use after the balloon."""
    resident = procfs.swappable_bytes(hardware.pid)
    return min(resident, hardware.memory_bytes - worthwhile_bytes(hardware, guest) + _QEMU_OWN_BYTES)
