"""Stop a thread, read and write its state, and have it make a system call."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import struct
from collections.abc import Iterable

from seamless.linux import libc
from seamless.linux.memory import ProcessMemory
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import ReplayedCall, Rseq, ThreadState

_POKETEXT, _GETREGS, _SETREGS, _DETACH, _SYSCALL = 4, 12, 13, 17, 24
_GETREGSET, _SETREGSET, _SEIZE, _INTERRUPT, _GETSIGMASK, _SETSIGMASK = 0x4204, 0x4205, 0x4206, 0x4207, 0x420A, 0x420B
_GET_RSEQ_CONFIGURATION = 0x420F
_NT_PRFPREG, _NT_X86_XSTATE = 2, 0x202
O_TRACESYSGOOD, O_TRACESECCOMP, O_EXITKILL, O_SUSPEND_SECCOMP = 1, 1 << 7, 1 << 20, 1 << 21
EVENT_SECCOMP, EVENT_STOP = 7, 128
SYSCALL_STOP = signal.SIGTRAP | 0x80
WAIT_ALL = 0x40000000
NO_CALL = 2**64 - 1
SYSCALL_INSTRUCTION = b"\x0f\x05"
# EINTR, and the kernel's own codes for a call that it means to restart.
INTERRUPTED = frozenset(2**64 - code for code in (4, 512, 513, 514, 516))
RESTART_SYSCALL = 219
_ALL_SIGNALS = 2**64 - 1
USER_CODE, USER_DATA = 0x33, 0x2B  # the segments of a 64-bit process

# In an XSAVE area: where the legacy registers end, the features that the kernel enabled, and those that are saved.
_FXSAVE_REGISTERS, _FXSAVE_BYTES, _ENABLED_AT, _SAVED_AT, _EXTENDED_AT = 416, 512, 464, 512, 576
_MXCSR_MASK = slice(28, 32)
_AVX_END, _INTEL_AVX_512_AT, _AVX_512_BYTES = 832, 1088, 1600
_X87_AND_SSE, _AVX, _AVX_512 = 0b11, 0b100, 0b1110_0000
_VECTOR_FEATURES = _X87_AND_SSE | _AVX | _AVX_512  # Protection keys stay the original's.
_FPU_BUFFER_BYTES = 16384


class Registers(ctypes.Structure):
    rax: int
    orig_rax: int
    _fields_ = tuple(
        (name, ctypes.c_ulong)
        for name in "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss "  # noqa: SIM905
        "fs_base gs_base ds es fs gs".split()
    )

    @property
    def arguments(self) -> tuple[int, ...]:
        return (self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9)

    def set_argument(self, index: int, value: int) -> None:
        setattr(self, ("rdi", "rsi", "rdx", "r10", "r8", "r9")[index], value)

    def rewind(self) -> None:
        """Step back to before the system call."""
        self.rip -= len(SYSCALL_INSTRUCTION)
        self.rax, self.orig_rax = self.orig_rax, NO_CALL

    def settle(self) -> None:
        """Make the registers mean the same in any thread: rewind an interrupted call, and leave none under way."""
        if self.orig_rax != NO_CALL and self.rax in INTERRUPTED:
            self.rewind()
        self.orig_rax = NO_CALL


def _ptrace(request: int, tid: int, address: object = 0, data: object = 0) -> None:
    libc.syscall(libc.Call.PTRACE, request, tid, address, data)


def interrupt(tid: int) -> None:
    _ptrace(_INTERRUPT, tid)


def detach(tid: int) -> None:
    """From a stopped thread, and from a leader last. One that was killed is reaped, so that its parent hears."""
    try:
        _ptrace(_DETACH, tid)
    except ProcessLookupError:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(tid, WAIT_ALL)
        raise


def wait(tid: int) -> int:
    status = os.waitpid(tid, WAIT_ALL)[1]
    if not os.WIFSTOPPED(status):
        raise ProcessLookupError(f"thread {tid} ended")
    return status


def seize_stopped(tid: int, options: int) -> None:
    """Attach to a thread that is frozen or stopped, and so has no signal to take first."""
    _ptrace(_SEIZE, tid, 0, options | O_TRACESYSGOOD)
    interrupt(tid)
    wait(tid)


def registers(tid: int) -> Registers:
    found = Registers()
    _ptrace(_GETREGS, tid, 0, ctypes.byref(found))
    return found


def set_registers(tid: int, values: Registers) -> None:
    _ptrace(_SETREGS, tid, 0, ctypes.byref(values))


def _signal_mask(tid: int) -> int:
    mask = ctypes.c_ulong()
    _ptrace(_GETSIGMASK, tid, 8, ctypes.byref(mask))
    return mask.value


def _set_signal_mask(tid: int, mask: int) -> None:
    _ptrace(_SETSIGMASK, tid, 8, ctypes.byref(ctypes.c_ulong(mask)))


def rseq(tid: int) -> Rseq:
    """Linux before 5.13 does not tell."""
    found = ctypes.create_string_buffer(24)
    with contextlib.suppress(OSError):
        _ptrace(_GET_RSEQ_CONFIGURATION, tid, len(found), found)
    return Rseq(*struct.unpack_from("QII", found))


def _register_set(request: int, tid: int, kind: int, data: bytes) -> bytes:
    buffer = ctypes.create_string_buffer(data, len(data))
    vector = (ctypes.c_ulong * 2)(ctypes.addressof(buffer), len(data))
    _ptrace(request, tid, kind, vector)
    return buffer.raw[: vector[1]]


_fpu_shape: list[tuple[int, int]] = []  # This CPU's kind of register set and its size, once they are known.


def _fpu(tid: int) -> bytes:
    if _fpu_shape:
        return _register_set(_GETREGSET, tid, _fpu_shape[0][0], bytes(_fpu_shape[0][1]))
    try:
        kind, state = _NT_X86_XSTATE, _register_set(_GETREGSET, tid, _NT_X86_XSTATE, bytes(_FPU_BUFFER_BYTES))
    except OSError:  # A CPU without XSAVE.
        kind, state = _NT_PRFPREG, _register_set(_GETREGSET, tid, _NT_PRFPREG, bytes(_FXSAVE_BYTES))
    _fpu_shape.append((kind, len(state)))
    return state


def _avx_512_part(state: bytes) -> slice:
    """Intel leaves room for MPX before it, and AMD does not."""
    start = _INTEL_AVX_512_AT if len(state) >= _INTEL_AVX_512_AT + _AVX_512_BYTES else _AVX_END
    return slice(start, start + _AVX_512_BYTES)


def vector_registers(state: bytes) -> tuple[int, bytes, bytes]:
    """Of an XSAVE area: the features that it has saved, the upper halves of AVX, and the part of AVX-512."""
    (saved,) = struct.unpack_from("Q", state, _SAVED_AT)
    return saved, state[_EXTENDED_AT:_AVX_END], state[_avx_512_part(state)] if saved & _AVX_512 else b""


def merge_fpu(own: bytes, other: bytes) -> bytes:
    """Another CPU's floating-point and vector registers, in the shape of this CPU's."""
    merged = bytearray(own)
    merged[:_FXSAVE_REGISTERS] = other[:_FXSAVE_REGISTERS]
    merged[_MXCSR_MASK] = own[_MXCSR_MASK]
    if len(own) > _FXSAVE_BYTES:
        enabled, saved = (struct.unpack_from("Q", own, at)[0] for at in (_ENABLED_AT, _SAVED_AT))
        theirs = struct.unpack_from("Q", other, _SAVED_AT)[0] if len(other) > _FXSAVE_BYTES else 0
        # Without their bits the kernel would reset the legacy registers, MXCSR among them.
        moved = (theirs | _X87_AND_SSE) & _VECTOR_FEATURES & enabled
        struct.pack_into("Q", merged, _SAVED_AT, saved & ~_VECTOR_FEATURES | moved)
        if moved & _AVX:
            merged[_EXTENDED_AT:_AVX_END] = other[_EXTENDED_AT:_AVX_END]
        if moved & _AVX_512:
            merged[_avx_512_part(own)] = other[_avx_512_part(other)]
    return bytes(merged)


def thread_state(tid: int, values: Registers, known_as: int) -> ThreadState:
    return ThreadState(known_as, bytes(values), _fpu(tid), _signal_mask(tid))


def put_back(state: ThreadState) -> None:
    """What `divert` and `make_call` change."""
    set_registers(state.tid, Registers.from_buffer_copy(state.registers))
    _set_signal_mask(state.tid, state.signal_mask)


def set_thread_state(state: ThreadState) -> None:
    put_back(state)
    fpu = merge_fpu(_fpu(state.tid), state.fpu)
    _register_set(_SETREGSET, state.tid, _NT_X86_XSTATE if len(fpu) > _FXSAVE_BYTES else _NT_PRFPREG, fpu)


def write_code(tid: int, memory: ProcessMemory, address: int, data: bytes) -> None:
    """Into a mapping that is not writable. The bytes up to the next multiple of eight may be zeroed."""
    try:
        memory.write(address, data)
    except OSError:  # The kernel was booted with proc_mem.force_override=never.
        for at in range(0, len(data), 8):
            _ptrace(_POKETEXT, tid, address + at, int.from_bytes(data[at : at + 8], "little"))


def divert(state: ThreadState, address: int) -> None:
    """If the thread is let go, it runs the code at `address`, and no signal handler."""
    values = Registers.from_buffer_copy(state.registers)
    values.rip, values.orig_rax = address, NO_CALL
    _set_signal_mask(state.tid, _ALL_SIGNALS)
    set_registers(state.tid, values)


def make_call(tid: int, base: Registers, call: ReplayedCall, instruction_at: int, buffer_at: int) -> int:
    """Leaves the thread just after the instruction. A failed call's result is `-errno`."""
    arguments = [*call.arguments, *[0] * (6 - len(call.arguments))]
    if call.buffer:
        arguments[call.buffer_argument] = buffer_at
    values = Registers.from_buffer_copy(base)
    values.rip, values.rax, values.orig_rax = instruction_at, call.number, NO_CALL
    values.rdi, values.rsi, values.rdx, values.r10, values.r8, values.r9 = arguments
    set_registers(tid, values)
    _run_to_call_boundary(tid)
    _run_to_call_boundary(tid)
    return ctypes.c_long(registers(tid).rax).value


def make_calls(tid: int, memory: ProcessMemory, calls: Iterable[ReplayedCall]) -> list[int]:
    """Have a stopped thread make system calls, and leave it as it was. Only for one that dies with its tracer."""
    vdso = next(area for area in memory.areas() if area.name == "[vdso]")
    gadget = vdso.start + memory.read(vdso.start, vdso.end - vdso.start).index(SYSCALL_INSTRUCTION)
    before, mask, results = registers(tid), _signal_mask(tid), []
    before.settle()
    _set_signal_mask(tid, _ALL_SIGNALS)
    try:
        for call in calls:
            scratch = (before.rsp - len(call.buffer)) & ~15
            overwritten = memory.read(scratch, len(call.buffer))
            memory.write(scratch, call.buffer)
            try:
                results.append(make_call(tid, before, call, gadget, scratch))
            finally:
                memory.write(scratch, overwritten)
    finally:
        set_registers(tid, before)
        _set_signal_mask(tid, mask)
    return results


def _run_to_call_boundary(tid: int) -> None:
    for _ in range(8):  # A stop that was pending from the attach may come first.
        _ptrace(_SYSCALL, tid)
        if os.WSTOPSIG(wait(tid)) == SYSCALL_STOP:
            return
    raise SeamlessError(f"thread {tid} would not make a system call")
