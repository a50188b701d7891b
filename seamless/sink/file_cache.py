"""The programs and libraries that copies map, as their guests sent them.

A file is stored once, under a hash that this module computes. Each VM has a directory of hard links to the files that
it sent itself, and can name no others, so it can neither read nor poison another's.
"""

import contextlib
import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from seamless.protocol.errors import BadMessage
from seamless.protocol.guest import READ_LIMIT_BYTES
from seamless.protocol.state import MappedFile

Reader = Callable[[str, int, int], bytes]  # source, offset, length
BYTES_PER_VM = 1 << 30
_FILES_PER_VM = 4096
_UNUSED_SECONDS = 30 * 86400


def chunks(read: Reader, source: str, size_bytes: int) -> Iterator[bytes]:
    for offset in range(0, size_bytes, READ_LIMIT_BYTES):
        length = min(READ_LIMIT_BYTES, size_bytes - offset)
        data = read(source, offset, length)
        if len(data) != length:
            raise BadMessage("a file changed size while the guest was sending it")
        yield data


class FileCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._contents = folder / "by-hash"
        self._contents.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._lock = threading.Lock()
        for draft in folder.glob("tmp*"):  # from a daemon that was killed
            draft.unlink()
        self._collect()

    def obtain(self, vm_uuid: str, file: MappedFile, read: Reader) -> Path:
        link = self._folder / vm_uuid / hashlib.sha256(file.key.encode(errors="replace")).hexdigest()
        if link.exists():
            os.utime(link)
            return link
        if not 0 <= file.size_bytes <= BYTES_PER_VM:
            raise BadMessage(f"it maps a file of {file.size_bytes} bytes, which is too large to copy to the host")
        link.parent.mkdir(exist_ok=True, mode=0o700)
        self._make_room(link.parent, file.size_bytes)
        with tempfile.NamedTemporaryFile(dir=self._folder) as draft:
            digest = hashlib.sha256()
            for data in chunks(read, file.source, file.size_bytes):
                digest.update(data)
                draft.write(data)
            draft.flush()
            os.fsync(draft.fileno())
            os.chmod(draft.name, 0o500)  # The kernel wants a copy's program to be executable.
            with self._lock:
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, self._contents / digest.hexdigest())
                os.link(self._contents / digest.hexdigest(), link)
        return link

    def _make_room(self, granted: Path, size_bytes: int) -> None:
        evicted = False
        with self._lock:  # Another VM's thread may be collecting, which walks these links too.
            newest_first = sorted(granted.iterdir(), key=lambda link: -link.stat().st_mtime)
            for count, link in enumerate(newest_first, 1):
                size_bytes += link.stat().st_size
                if size_bytes > BYTES_PER_VM or count >= _FILES_PER_VM:
                    link.unlink()
                    evicted = True
        if evicted:
            self._collect()

    def _collect(self) -> None:
        with self._lock:
            for link in self._folder.glob("*/*"):
                if link.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                    link.unlink()
            for content in self._contents.iterdir():
                if content.stat().st_nlink == 1:
                    content.unlink()

    def size_bytes(self) -> int:
        with self._lock:
            return sum(content.stat().st_size for content in self._contents.iterdir())
