"""Learn at once that a file was opened or written. One inotify instance serves all, as a user may have only 128."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Callable, Iterator

from seamless.linux.libc import Call, syscall

_EVENT = struct.Struct("iIII")  # The watch of a file has no name after it.
_MODIFY, _OPEN = 0x2, 0x20


class FileWatch:
    def __init__(self) -> None:
        self._descriptor = syscall(Call.INOTIFY_INIT1, os.O_CLOEXEC)
        self._callbacks: dict[int, Callable[[], None]] = {}

    @contextlib.contextmanager
    def watching(self, path: str, on_touch: Callable[[], None]) -> Iterator[None]:
        watch = syscall(Call.INOTIFY_ADD_WATCH, self._descriptor, os.fsencode(path), _MODIFY | _OPEN)
        self._callbacks[watch] = on_touch
        try:
            yield
        finally:
            self._callbacks.pop(watch, None)
            with contextlib.suppress(OSError):  # The file has gone.
                syscall(Call.INOTIFY_RM_WATCH, self._descriptor, watch)

    def deliver(self) -> None:
        """Never returns."""
        while True:
            for watch, what, _, _ in _EVENT.iter_unpack(os.read(self._descriptor, 256 * _EVENT.size)):
                if what & (_MODIFY | _OPEN) and (callback := self._callbacks.get(watch)):
                    callback()
