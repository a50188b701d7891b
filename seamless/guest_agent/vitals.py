"""Read a frozen original's registers, and have it ask the kernel for what /proc does not show."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import signal

from seamless.guest_agent.freezer import Original
from seamless.guest_agent.groups import Group
from seamless.guest_agent.injection import Site, replay
from seamless.linux import procfs, ptrace
from seamless.linux.libc import PAGE_BYTES, Call
from seamless.linux.memory import ProcessMemory
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import Delta, ProcessDelta, ReplayedCall, ThreadState, Vitals

_ANSWER_BYTES = 32  # of a signal's action, and of the alarm
_SIGNALS = 64
_BRK = ReplayedCall(Call.BRK, (0,))


def read_vitals(group: Group, original: Original, site: Site, status: dict[str, str]) -> Vitals:
    """It is left as it was. Meanwhile its own state is kept as a delta, which the next agent would graft."""
    with ProcessMemory(original.pid) as memory, contextlib.ExitStack() as attached:
        tids = procfs.threads(original.pid)
        for tid in tids:
            ptrace.seize_stopped(tid, ptrace.O_SUSPEND_SECCOMP)
            attached.callback(ptrace.detach, tid)
        threads = tuple(ptrace.thread_state(tid, ptrace.registers(tid), tid) for tid in tids)
        page = ptrace.Registers.from_buffer_copy(threads[0].registers).rsp & -PAGE_BYTES
        as_it_was = ProcessDelta(threads, (_BRK,), (page,), memory.read(page, PAGE_BYTES))
        group.keep_delta(Delta((as_it_was,)))
        try:
            memory.write(page, bytes(PAGE_BYTES))
            brk, *results = replay(original, site, memory, ProcessDelta(threads, _questions(page, status), (), b""))
            written = memory.read(page, (_SIGNALS + 1) * _ANSWER_BYTES)
        finally:
            memory.write(page, as_it_was.pages)
            for thread in threads:
                ptrace.put_back(thread)
            group.drop_delta()
        if any(results):
            raise SeamlessError("its signal handlers and its alarm cannot be read")
        rseqs = tuple(map(ptrace.rseq, tids))
    return Vitals(tuple(map(_for_copy, threads)), rseqs, written[:-_ANSWER_BYTES], written[-_ANSWER_BYTES:], brk)


def _questions(page: int, status: dict[str, str]) -> tuple[ReplayedCall, ...]:
    # SIGCHLD's flags matter even with the default action.
    asked = int(status["SigCgt"], 16) | int(status["SigIgn"], 16) | 1 << signal.SIGCHLD - 1
    places = range(page, page + PAGE_BYTES, _ANSWER_BYTES)
    return (
        _BRK,
        *(ReplayedCall(Call.RT_SIGACTION, (at + 1, 0, places[at], 8)) for at in range(_SIGNALS) if asked >> at & 1),
        ReplayedCall(Call.GETITIMER, (signal.ITIMER_REAL, places[_SIGNALS])),
    )


def _for_copy(thread: ThreadState) -> ThreadState:
    registers = ptrace.Registers.from_buffer_copy(thread.registers)
    if registers.orig_rax == ptrace.RESTART_SYSCALL and registers.rax in ptrace.INTERRUPTED:
        registers.rax, registers.orig_rax = 2**64 - errno.EINTR, ptrace.NO_CALL  # Only this kernel knows what it was.
    registers.settle()
    return dataclasses.replace(thread, registers=bytes(registers))
