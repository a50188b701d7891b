"""Bring the copy of a draft up to date. The update is a guest's, so it gives values and never the calls to make."""

import dataclasses
import signal
import struct

from seamless.linux import ptrace
from seamless.linux.libc import PAGE_BYTES, Call
from seamless.linux.memory import ProcessMemory
from seamless.protocol.errors import BadMessage
from seamless.protocol.guest import UPDATE_LIMIT_BYTES
from seamless.protocol.state import ProcessUpdate, ReplayedCall, Vitals
from seamless.protocol.tracer import Restored

_STRUCT_BYTES, _SIGNALS = 32, 64
_REGISTERS_BYTES = len(bytes(ptrace.Registers()))
_FXSAVE_BYTES, _LEAST_XSAVE_BYTES = 512, 576


def as_updated(copy: Restored, update: ProcessUpdate) -> Restored:
    """Raises `BadMessage` unless the update fits the copy."""
    vitals = update.vitals
    if not (
        len(vitals.threads) == len(vitals.rseqs) == len(copy.tids)
        and all(len(each.registers) == _REGISTERS_BYTES for each in vitals.threads)
        and all(len(each.fpu) == _FXSAVE_BYTES or len(each.fpu) >= _LEAST_XSAVE_BYTES for each in vitals.threads)
        and (len(vitals.actions), len(vitals.alarm)) == (_SIGNALS * _STRUCT_BYTES, _STRUCT_BYTES)
        and len(update.page_addresses) * PAGE_BYTES == len(update.pages) <= UPDATE_LIMIT_BYTES
        and -vitals.brk // PAGE_BYTES == -copy.brk // PAGE_BYTES
    ):
        raise BadMessage("its final checkpoint does not match the one taken just before")
    if any(ptrace.Registers.from_buffer_copy(each.registers).cs != ptrace.USER_CODE for each in vitals.threads):
        raise BadMessage("it is not a 64-bit process")
    watches = {each.number: each.watches for each in update.descriptors}
    descriptors = tuple(
        each if each.watches is None else dataclasses.replace(each, watches=watches.get(each.number) or ())
        for each in copy.descriptors
    )
    return dataclasses.replace(copy, descriptors=descriptors, brk=vitals.brk, rseqs=vitals.rseqs)


def set_vitals(tid: int, memory: ProcessMemory, vitals: Vitals) -> None:
    """All but the threads' own, before the copy is under its filter."""
    actions = enumerate((each for (each,) in struct.iter_unpack(f"{_STRUCT_BYTES}s", vitals.actions)), 1)
    calls = (
        ReplayedCall(Call.BRK, (vitals.brk,)),
        *(ReplayedCall(Call.RT_SIGACTION, (number, 0, 0, 8), each, 1) for number, each in actions if any(each)),
        ReplayedCall(Call.SETITIMER, (signal.ITIMER_REAL,), vitals.alarm, 1),
    )
    brk, *results = ptrace.make_calls(tid, memory, calls)
    if brk != vitals.brk or any(results):
        raise BadMessage("its heap, signal handlers or alarm cannot be reproduced in a copy")


def set_state(tids: list[int], memory: ProcessMemory, update: ProcessUpdate) -> None:
    """Its pages and registers. They could divert an injected call, so they come after the last."""
    for index, address in enumerate(update.page_addresses):
        memory.write(address, update.pages[index * PAGE_BYTES : (index + 1) * PAGE_BYTES])
    for tid, thread in zip(tids, update.vitals.threads, strict=True):
        registers = ptrace.Registers.from_buffer_copy(thread.registers)
        registers.ss, registers.orig_rax = ptrace.USER_DATA, ptrace.NO_CALL
        registers.ds = registers.es = registers.fs = registers.gs = 0
        ptrace.set_thread_state(dataclasses.replace(thread, tid=tid, registers=bytes(registers)))
