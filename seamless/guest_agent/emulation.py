"""What the agent does differently on an emulated CPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from seamless.linux import libc, procfs

_ADDR_NO_RANDOMIZE, _QUERY = 0x40000, 0xFFFFFFFF
_CLOCKS = Path("/sys/devices/system/clocksource/clocksource0/available_clocksource")


@functools.cache
def _is_emulated() -> bool:
    try:
        return "QEMU" in procfs.fields("/proc/cpuinfo")["model name"] and "kvm-clock" not in _CLOCKS.read_text()
    except (OSError, KeyError):
        return False


@contextlib.contextmanager
def fixed_addresses() -> Iterator[None]:
    """Programs that this thread starts meanwhile load where they did last time.

    QEMU translates code anew for each address. A program at a new one at each park would be slower, and would fill the
    cache of translations, whose flush makes the host forget which pages a wake needs.
    """
    before = libc.syscall(libc.Call.PERSONALITY, _QUERY)
    if _is_emulated():
        libc.syscall(libc.Call.PERSONALITY, before | _ADDR_NO_RANDOMIZE)
    try:
        yield
    finally:
        libc.syscall(libc.Call.PERSONALITY, before)
