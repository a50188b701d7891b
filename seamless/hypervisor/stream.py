"""Split QEMU's migration stream into the guest's RAM, as a flat file, and a stream of all the rest.

Run as a program, so that its two million steps for 8 GiB do not hold up the daemon's threads:
`IMAGE HEADER_BYTES RAM_BYTES RAM REST`. The rest is appended to its file.
"""

import mmap
import os
import struct
import sys
from collections.abc import Callable

from seamless.linux.libc import PAGE_BYTES
from seamless.protocol.errors import SeamlessError

_START = b"QEVM\0\0\0\3"
_SECTION_START, _SECTION_PART, _SECTION_END, _SECTION_FULL, _SUBSECTION, _CONFIGURATION, _COMMAND = 1, 2, 3, 4, 5, 7, 8
_FOOTER, _FOOTER_BYTES = 0x7E, 5
_ZERO, _SIZES, _PAGE, _END, _SAME_BLOCK, _FLUSH = 0x2, 0x4, 0x8, 0x10, 0x20, 0x200
_CONFIGURED_BYTES = {b"configuration/target-page-bits": 4, b"configuration/uuid": 16}
_WORD = struct.Struct(">Q")
_PAGES_AT_ONCE = 512
_READ_BYTES = 64 << 20
_ZEROS = bytes(PAGE_BYTES)


class FlatRam:
    """Pages that are zero stay holes."""

    def __init__(self, descriptor: int, size_bytes: int) -> None:
        self._descriptor, self.size_bytes = descriptor, size_bytes
        self._run: list[bytes] = []
        self._start = self._next = self._highest = 0
        os.ftruncate(descriptor, size_bytes)

    def put(self, offset: int, page: bytes | None) -> None:
        if page is None and offset >= self._highest:
            return
        if offset != self._next or len(self._run) == _PAGES_AT_ONCE:
            self.flush()
            self._start = offset
        self._run.append(page or _ZEROS)
        self._next = offset + PAGE_BYTES
        if self._next > self._highest:
            self._highest = self._next

    def flush(self) -> None:
        data, self._run = b"".join(self._run), []
        if self._next > self.size_bytes or os.pwrite(self._descriptor, data, self._start) != len(data):
            raise SeamlessError("a page lies beyond the guest's RAM, or the disk is full")


class Splitter:
    """Without `ram`, it only makes a stream that was saved with x-ignore-shared fit a QEMU that lacks that."""

    def __init__(self, stream: bytes | mmap.mmap, at: int, ram: FlatRam | None = None) -> None:
        self._stream, self._at, self._ram = stream, at, ram
        self._rest = bytearray()
        self._ignores_shared = False
        self._main = self._block = b""
        self.on_progress: Callable[[int], None] = lambda _: None

    def rest(self) -> bytes:
        if self._keep(len(_START)) != _START:
            raise SeamlessError("QEMU's stream is of a version that is not known")
        while (kind := self._keep(1)[0]) != _SECTION_FULL:
            if kind == _CONFIGURATION:
                self._configuration()
            elif kind == _COMMAND:
                self._keep(int.from_bytes(self._keep(4)[2:]))
            elif kind in (_SECTION_START, _SECTION_PART, _SECTION_END):
                self._section(kind)
            else:
                raise SeamlessError(f"QEMU's stream has a part of the unknown kind {kind}")
        if self._ram:
            self._ram.flush()
        return bytes(self._rest) + self._stream[self._at :]

    def _take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._stream):
            raise SeamlessError("QEMU's stream is cut short")
        return self._stream[self._at - count : self._at]

    def _keep(self, count: int) -> bytes:
        self._rest += (data := self._take(count))
        return data

    def _keep_name(self) -> bytes:
        return self._keep(self._keep(1)[0])

    def _configuration(self) -> None:
        self._keep(int.from_bytes(self._keep(4)))
        while self._stream[self._at] == _SUBSECTION:
            kept_bytes = len(self._rest)
            self._keep(1)
            name = self._keep_name()
            self._keep(4)
            if name in _CONFIGURED_BYTES:
                self._keep(_CONFIGURED_BYTES[name])
                continue
            count = int.from_bytes(self._keep(4)) if name == b"configuration/capabilities" else 0
            if count != 1 or self._keep_name() != b"x-ignore-shared":
                raise SeamlessError(f"QEMU's stream has a {name!r} that is not known")
            del self._rest[kept_bytes:]
            self._ignores_shared = True

    def _section(self, kind: int) -> None:
        self._keep(4)
        if kind == _SECTION_START:
            if (name := self._keep_name()) != b"ram":
                raise SeamlessError(f"QEMU's stream has the section {name!r} beside the RAM")
            self._keep(8)
        while self._record():
            pass
        if self._stream[self._at] == _FOOTER:
            self._keep(_FOOTER_BYTES)

    def _record(self) -> bool:
        """False after the section's last."""
        kept_bytes = len(self._rest)
        offset, flags = divmod(int.from_bytes(self._keep(8)), PAGE_BYTES)
        if flags == _SIZES:
            self._sizes(offset * PAGE_BYTES)
        elif flags & ~_SAME_BLOCK in (_ZERO, _PAGE):
            self._block = self._block if flags & _SAME_BLOCK else self._keep_name()
            data = self._keep(PAGE_BYTES if flags & _PAGE else 1)
            if self._ram and self._block == self._main:
                del self._rest[kept_bytes:]
                self._ram.put(offset * PAGE_BYTES, data if flags & _PAGE else None)
                self._pages(self._ram)
        elif flags not in (_END, _FLUSH):
            raise SeamlessError(f"QEMU's stream has pages of the unknown kind {flags:#x}")
        return flags != _END

    def _pages(self, ram: FlatRam) -> None:
        """Those of the same block that follow, which is nearly all of the stream."""
        stream, at, word, put = self._stream, self._at, _WORD.unpack_from, ram.put
        last = min(len(stream) - PAGE_BYTES - 8, at + _READ_BYTES)
        while at < last:
            (address,) = word(stream, at)
            flags = address & 0xFFF
            if flags == _PAGE | _SAME_BLOCK:
                put(address - flags, stream[at + 8 : at + 8 + PAGE_BYTES])
                at += 8 + PAGE_BYTES
            elif flags == _ZERO | _SAME_BLOCK:
                put(address - flags, None)
                at += 9
            else:
                break
        self._at = at
        self.on_progress(at)

    def _sizes(self, left_bytes: int) -> None:
        while left_bytes > 0:
            name, size_bytes = self._keep_name(), int.from_bytes(self._keep(8))
            self._take(8 * self._ignores_shared)  # the block's address in the guest
            left_bytes -= size_bytes
            if self._ram and name.endswith(b".ram") and size_bytes == self._ram.size_bytes:
                self._main = name
        if self._ram and not self._main:
            raise SeamlessError("the guest's RAM is not one block")


def _split(image: str, header_bytes: str, ram_bytes: str, ram_path: str, rest_path: str) -> None:
    """It leaves little in the page cache, as a host that parks a VM is short of memory."""
    with open(image, "rb") as source, open(ram_path, "r+b") as ram, open(rest_path, "ab") as rest:
        stream, dropped = mmap.mmap(source.fileno(), 0, prot=mmap.PROT_READ), 0
        stream.madvise(mmap.MADV_SEQUENTIAL)

        def drop(at: int, least_bytes: int = _READ_BYTES) -> None:
            nonlocal dropped
            if at - dropped >= least_bytes:
                dropped = at
                stream.madvise(mmap.MADV_DONTNEED, 0, at)
                os.fdatasync(ram)
                for file, count in ((source, at), (ram, 0)):
                    os.posix_fadvise(file.fileno(), 0, count, os.POSIX_FADV_DONTNEED)

        splitter = Splitter(stream, int(header_bytes), FlatRam(ram.fileno(), int(ram_bytes)))
        splitter.on_progress = drop
        rest.write(splitter.rest())
        drop(len(stream), 0)


if __name__ == "__main__":
    try:
        _split(*sys.argv[1:])
    except (SeamlessError, OSError) as error:
        sys.exit(str(error))
