"""Take a copy that CRIU left stopped, and put it under the seccomp filter before it runs an instruction of its own."""

import mmap

from seamless.linux import procfs, ptrace
from seamless.linux.libc import PAGE_BYTES, Call
from seamless.linux.memory import ProcessMemory
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import ProcessUpdate, ReplayedCall
from seamless.protocol.tracer import Restored
from seamless.sink import calls, catch_up
from seamless.sink.delta import initial_watches

_TIMESPEC_BYTES = 16


def confine(copy: Restored, tids: list[int], memory: ProcessMemory, update: ProcessUpdate | None) -> int:
    """Returns the address of a timeout of zero, which the copy cannot overwrite."""
    if len(tids) != len(copy.tids) or not wait_until(lambda: procfs.are_all(tids, "T"), 2, 0.001):
        raise SeamlessError("its copy began to run before it could be confined")
    for tid in tids:
        ptrace.seize_stopped(tid, ptrace.O_TRACESECCOMP | ptrace.O_EXITKILL)
    caller = tids[-1]  # If the copy is killed, a wait for its leader would also be one for the others.
    if update:
        catch_up.set_vitals(caller, memory, update.vitals)
    page = ReplayedCall(Call.MMAP, (0, PAGE_BYTES, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    address, *watched = ptrace.make_calls(caller, memory, [page, *initial_watches(copy)])
    if address < 0 or any(watched):
        raise SeamlessError("its epoll registrations cannot be reproduced in a copy")
    memory.write(address, program := calls.seccomp_filter())
    if any(ptrace.make_calls(caller, memory, calls.install_filter(address, len(program)))):
        raise SeamlessError("its copy could not be confined with seccomp")
    for tid, rseq in zip(tids, copy.rseqs, strict=False):  # Not earlier: with one, a thread can divert a call.
        register = ReplayedCall(Call.RSEQ, (rseq.address, rseq.size_bytes, 0, rseq.signature))
        if rseq.address and any(ptrace.make_calls(tid, memory, [register])):
            raise SeamlessError("its restartable sequences (rseq) cannot be reproduced in a copy")
    if update:
        catch_up.set_state(tids, memory, update)
    return address + PAGE_BYTES - _TIMESPEC_BYTES
