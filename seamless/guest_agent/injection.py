"""Have a frozen original make system calls, so that it comes to no harm if the agent is killed meanwhile.

A call needs the cgroup thawed, and ptrace lets go when the agent ends. So every thread is first put into an endless
loop with its signals blocked, and each call returns into that loop. No thread can reach the program's own code until
the next agent repeats the graft, which sets all their registers. No signal is sent, so a parent notices nothing.
"""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass

from seamless.guest_agent.freezer import Original
from seamless.linux import procfs, ptrace
from seamless.linux.memory import Area, ProcessMemory, areas_of
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import ProcessDelta

_SLEEP = ptrace.SYSCALL_INSTRUCTION + bytes.fromhex("b822000000 ebf7")  # mov $SYS_pause, %eax; jmp to the call
_SPIN = ptrace.SYSCALL_INSTRUCTION + bytes.fromhex("f390 ebfc")  # pause; jmp to the pause
_LOOP_BYTES, _BUFFER_BYTES = 16, 112
_FILTERED = re.compile(r"\nSeccomp:\t[12]")


@dataclass(frozen=True)
class Site:
    """Code that makes way for the loop and a call's buffer. It is on record before it is first overwritten."""

    pid: int
    address: int
    code: bytes
    filtered: bool  # Without its tracer the process is under its own seccomp filter, which may kill it for sleeping.

    @classmethod
    def of(cls, pid: int, areas: list[Area] | None = None) -> Site:
        area = next((area for area in areas or areas_of(pid) if area.permissions in ("r-xp", "rwxp")), None)
        if not area:
            raise SeamlessError("it has no readable code of its own")
        with ProcessMemory(pid) as memory:
            code = memory.read(area.start, _LOOP_BYTES + _BUFFER_BYTES)
        statuses = (procfs.text(f"/proc/{tid}/status") for tid in procfs.threads(pid))
        return cls(pid, area.start, code, any(map(_FILTERED.search, statuses)))


def replay(original: Original, site: Site, memory: ProcessMemory, delta: ProcessDelta) -> list[int]:
    """Every thread must be seized. They are left frozen, and need the delta's registers and signal masks."""
    if any(len(call.buffer) > _BUFFER_BYTES for call in delta.calls):
        raise SeamlessError(f"a call's buffer is over {_BUFFER_BYTES} bytes")
    ptrace.write_code(original.pid, memory, site.address, _SPIN if site.filtered else _SLEEP)
    caller = delta.threads[-1]  # If the process is killed, a wait for its leader would also be one for the others.
    base, buffer_at, results = ptrace.Registers.from_buffer_copy(caller.registers), site.address + _LOOP_BYTES, []
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(ptrace.write_code, original.pid, memory, site.address, site.code)
        for thread in delta.threads:
            ptrace.divert(thread, site.address + len(ptrace.SYSCALL_INSTRUCTION))
        afterwards.callback(original.freeze)
        original.thaw()
        for call in delta.calls:
            if call.buffer:
                ptrace.write_code(original.pid, memory, buffer_at, call.buffer)
            results.append(ptrace.make_call(caller.tid, base, call, site.address, buffer_at))
    return results
