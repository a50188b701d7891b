"""Write out the RAM that a VM has brought from its last QEMU.

Those pages stay charged to that QEMU's cgroup, which is gone, so no cap reaches them. Once they are in swap, the kernel
gives them to whoever is short of memory, at no cost. It does not count them as available before that.
"""

import contextlib
import ctypes
import mmap
import re
from array import array
from collections.abc import Callable

from seamless.hypervisor.ram_file import ram_area
from seamless.linux import libc
from seamless.linux.libc import PAGE_BYTES
from seamless.swap_suspend.pages import PAGE_OUT, read_back

_POPULATE_READ = 22
_STEP_BYTES = 32 << 20
_RESIDENT = re.compile(b"\1+")


def page_out(pid: int, ram_bytes: int, proceed: Callable[[], None]) -> None:
    """The kernel takes only pages that one process maps, so those that QEMU has not touched are mapped here."""
    if not (area := ram_area(pid, ram_bytes)):
        return
    with contextlib.suppress(OSError), open(area.file_in(pid), "r+b") as file:
        for offset in range(0, ram_bytes, _STEP_BYTES):
            proceed()
            size_bytes = min(_STEP_BYTES, ram_bytes - offset)
            with mmap.mmap(file.fileno(), size_bytes, offset=offset) as piece:
                for run in _RESIDENT.finditer(_residence(piece)):
                    piece.madvise(_POPULATE_READ, run.start() * PAGE_BYTES, len(run[0]) * PAGE_BYTES)
                piece.madvise(PAGE_OUT)
            read_back(pid, [array("Q", (area.start + offset, size_bytes))], PAGE_OUT)


def _residence(piece: mmap.mmap) -> bytes:
    flags = ctypes.create_string_buffer(len(piece) // PAGE_BYTES)
    libc.syscall(libc.Call.MINCORE, ctypes.addressof(ctypes.c_char.from_buffer(piece)), len(piece), flags)
    return flags.raw
