"""Keep a long-lived service's own memory small."""

import contextlib
import ctypes
import gc

_libc = ctypes.CDLL(None)


def give_back() -> None:
    """Quick once `gc.freeze` has set aside what was imported.

    Python collects cycles by the count of objects and not by their size, and glibc keeps what each thread once used.
    """
    gc.collect()
    with contextlib.suppress(AttributeError):  # Another libc.
        _libc.malloc_trim(0)
