"""Make a copy's vDSO ask the kernel for the time, so that the tracer can answer."""

import struct
from collections.abc import Iterator

from seamless.linux.memory import ProcessMemory
from seamless.linux.ptrace import SYSCALL_INSTRUCTION, write_code
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import Span
from seamless.sink import calls

_MOST_BYTES = 1 << 16
_SECTION, _SYMBOL = struct.Struct("4xI16xQQI20x"), struct.Struct("I4xQ8x")
_DYNAMIC_SYMBOLS = 11


def divert_clocks(pid: int, memory: ProcessMemory, vdso: Span) -> list[Span]:
    """Returns the code that it wrote, up to each return. In the guest, each of these begins the real function."""
    if vdso.start == vdso.end:
        return []
    try:
        offsets = dict(_symbols(memory.read(vdso.start, min(vdso.end - vdso.start, _MOST_BYTES))))
        entries = {name: vdso.start + offsets[f"__vdso_{name}".encode()] for name in calls.CLOCKS}
    except (struct.error, LookupError):
        raise SeamlessError("its kernel's clock code (vDSO) is of a kind that a copy cannot use") from None
    written = []
    for name, entry in entries.items():
        code = b"\xb8" + calls.NUMBERS[name].to_bytes(4, "little") + SYSCALL_INSTRUCTION  # mov $number, %eax
        write_code(pid, memory, entry, code + b"\xc3")  # ret
        written.append(Span(entry, entry + len(code)))
    return written


def _symbols(image: bytes) -> Iterator[tuple[bytes, int]]:
    table_at, count = struct.unpack_from("40xQ12xH", image)
    sections = list(_SECTION.iter_unpack(image[table_at : table_at + count * _SECTION.size]))
    _, start, size, strings = next((each for each in sections if each[0] == _DYNAMIC_SYMBOLS), (0, 0, 0, 0))
    for name, value in _SYMBOL.iter_unpack(image[start : start + size]):
        if value < len(image):
            yield image[sections[strings][1] + name :][:64].partition(b"\0")[0], value
