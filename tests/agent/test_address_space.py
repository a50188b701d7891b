"""The pages of a draft and of its update together are the process's memory, however that was changed."""

import subprocess
import sys

import pytest

from seamless.guest_agent.address_space import AddressSpace
from seamless.linux.libc import PAGE_BYTES
from seamless.linux.memory import ProcessMemory

PAGES = 64
PROGRAM = f"""
import ctypes, mmap, os
memory = mmap.mmap(-1, {PAGES * PAGE_BYTES}, mmap.MAP_PRIVATE | 0x4000)
memory[0], memory[20 * 4096], _ = 1, 0, memory[40 * 4096]
os.write(1, ctypes.addressof(ctypes.c_char.from_buffer(memory)).to_bytes(8, "little"))
while True:
    verb, page = os.read(0, 2)
    if verb:
        memory[page * 4096] = verb
    else:
        memory.madvise(mmap.MADV_DONTNEED, page * 4096, 4096)
    os.write(1, b".")
"""
WRITTEN, ZEROED, ONLY_READ, UNTOUCHED = 0, 20, 40, 60


@pytest.mark.parametrize("page", [WRITTEN, ZEROED, ONLY_READ, UNTOUCHED])
@pytest.mark.parametrize("change", ["write", "drop", "write from outside"])
def test_no_change_is_missed(tmp_path, page, change):
    with subprocess.Popen([sys.executable, "-ISc", PROGRAM], stdin=-1, stdout=-1, bufsize=0) as process:

        def tell(verb, page):
            process.stdin.write(bytes([verb, page]))
            assert process.stdout.read(1) == b"."

        try:
            start = int.from_bytes(process.stdout.read(8), "little")
            for _ in range(100):  # From then on the interpreter itself has no page fault.
                tell(1, WRITTEN), tell(0, 1)
            space = AddressSpace(process.pid, tmp_path / "pages")
            list(space.keep())
            with ProcessMemory(process.pid) as memory:
                if change == "write from outside":
                    memory.write(start + page * PAGE_BYTES, b"X")
                else:
                    tell(7 if change == "write" else 0, page)
                assert space.has_its_layout()
                pages = dict(space.changed_pages())
                with space.file.open("rb") as file:
                    kept = {
                        at: file.read(PAGE_BYTES)
                        for span in space.kept
                        for at in range(span.start, span.end, PAGE_BYTES)
                    }
                for address in range(start, start + PAGES * PAGE_BYTES, PAGE_BYTES):
                    assert {**kept, **pages}.get(address, bytes(PAGE_BYTES)) == memory.read(address, PAGE_BYTES)
        finally:
            process.kill()
