"""Keep a long-lived service's own memory small."""

import contextlib
import ctypes
import gc

_libc = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Before threads start. glibc would give them heaps of their own, whose free ends `give_back` cannot reach."""
    with contextlib.suppress(AttributeError):  # Another libc.
        _libc.mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Quick once `gc.freeze` has set aside what was imported.

    Python collects cycles by the count of objects and not by their size, and glibc keeps what was once used.
    """
    gc.collect()
    with contextlib.suppress(AttributeError):  # Another libc.
        _libc.malloc_trim(0)
