"""Describe a process in CRIU's images, with those fields alone that a sink takes from a guest."""

from __future__ import annotations

import functools
import mmap
import struct
from collections.abc import Iterable, Iterator

from seamless.guest_agent.address_space import AddressSpace
from seamless.linux import procfs, ptrace
from seamless.linux.libc import PAGE_BYTES
from seamless.linux.memory import Area
from seamless.protocol import criu_schemas as schemas
from seamless.protocol import criu_wire as wire
from seamless.protocol.criu_wire import Magic, Message
from seamless.protocol.state import Rseq, ThreadState, Vitals

_IN_STAT = {
    "start_code": 23,
    "end_code": 24,
    "start_stack": 25,
    "start_data": 42,
    "end_data": 43,
    "start_brk": 44,
    "arg_start": 45,
    "arg_end": 46,
    "env_start": 47,
    "env_end": 48,
}
_KINDS = {"[stack]": schemas.STACK, "[heap]": schemas.HEAP, "[vdso]": schemas.VDSO, "[vvar]": schemas.VVAR}
_FLAGS = {"gd": schemas.MAP_GROWSDOWN, "nr": schemas.MAP_NORESERVE}
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
_FXSAVE = struct.Struct("4H2Q2I32I64I96x")
_INITIAL_FPU = _FXSAVE.pack(0x37F, 0, 0, 0, 0, 0, 0x1F80, 0, *[0] * 96)
_KILL_AND_STOP = (9, 19)


def landmarks(pid: int) -> dict[str, int]:
    """Where its code, data, stack and arguments lie."""
    stat = procfs.text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return {name: int(stat[at]) for name, at in _IN_STAT.items()}


def blank_vitals(tids: Iterable[int], space: AddressSpace, marks: dict[str, int]) -> Vitals:
    """For a draft, whose copy does not run with them."""
    registers = bytes(ptrace.Registers(rsp=marks["start_stack"], cs=ptrace.USER_CODE, orig_rax=ptrace.NO_CALL))
    threads = tuple(ThreadState(tid, registers, _INITIAL_FPU, 0) for tid in tids)
    brk = max((area.end for area in space.areas if area.name == "[heap]"), default=marks["start_brk"])
    return Vitals(threads, (Rseq(),) * len(threads), bytes(32 * 64), bytes(32), brk)


@functools.lru_cache(maxsize=8)  # A draft's are the same at each park.
def cores(vitals: Vitals) -> tuple[bytes, ...]:
    actions = (vitals.actions[at * 32 : (at + 1) * 32] for at in range(64) if at + 1 not in _KILL_AND_STOP)
    task = {
        "blk_sigset": vitals.threads[0].signal_mask,
        "timers": {
            name: _words(schemas.INTERVAL, vitals.alarm if name == "real" else bytes(32)) for name in schemas.TIMERS
        },
        "sigactions": [_words(schemas.ACTION, each) for each in actions],
    }
    first, *others = map(_core, vitals.threads, vitals.rseqs)
    return tuple(_image(Magic.CORE, schemas.GUEST_CORE, core) for core in ({**first, "tc": task}, *others))


def _words(schema: wire.Schema, data: bytes) -> Message:
    return dict(zip(schema, memoryview(data).cast("Q")))


def _core(thread: ThreadState, rseq: Rseq) -> Message:
    """A copy neither ends a thread nor takes a signal, so it needs no robust list and no second stack."""
    registers, tls = _words(schemas.REGISTERS, thread.registers), [dict.fromkeys(schemas.TLS, 0)] * 3
    own: Message = {"futex_rla": 0, "futex_rla_len": 0, "blk_sigset": thread.signal_mask}
    own["rseq"] = dict(zip(schemas.RSEQ, (rseq.address, rseq.size_bytes, rseq.signature))) if rseq.address else None
    info = {"clear_tid_addr": 0, "gpregs": registers, "fpregs": _fpu(thread.fpu), "tls": tls}
    return {"thread_info": info, "thread_core": {name: value for name, value in own.items() if value is not None}}


def _fpu(state: bytes) -> Message:
    legacy = _FXSAVE.unpack_from(state)
    fpu: Message = {**dict(zip(schemas.FPU, legacy[:8])), "st_space": legacy[8:40], "xmm_space": legacy[40:]}
    if len(state) > _FXSAVE.size:
        saved, avx, avx_512 = ptrace.vector_registers(state)
        words = memoryview(avx_512).cast("Q")
        fpu["xsave"] = {"xstate_bv": saved, "ymmh_space": memoryview(avx.ljust(256, b"\0")).cast("I")}
        fpu["xsave"].update(opmask_reg=words[:8], zmm_upper=words[8:72], hi16_zmm=words[72:])
    return fpu


def mm(space: AddressSpace, marks: dict[str, int], brk: int) -> bytes:
    head = wire.encode(schemas.GUEST_MM, {**marks, "brk": brk})
    return wire.image(Magic.MM, [b"".join((head, *_mappings(space)))])


def _mappings(space: AddressSpace) -> Iterator[bytes]:
    """Since Linux 6.13 the vDSO's data has a second mapping, which CRIU takes as part of the first."""
    rest = {area.start: area.end for area in space.areas if area.name == "[vvar_vclock]"}
    for area, flags in zip(space.areas, space.flags):
        if not area.shared and area.start not in rest and area.name != "[vsyscall]":
            yield _mapping(area, rest.get(area.end, area.end), tuple(flags))


@functools.lru_cache(maxsize=1024)  # Most are the same at the next park.
def _mapping(area: Area, end: int, flags: tuple[str, ...]) -> bytes:
    kind = schemas.FILE_PRIVATE if area.inode else schemas.ANONYMOUS | _KINDS.get(area.name, 0)
    mapping = {
        "start": area.start,
        "end": end,
        "pgoff": area.offset,
        "shmid": 0,
        "fd": -1,
        "status": schemas.REGULAR | kind,
        "prot": sum(_PROTECTIONS.get(letter, 0) for letter in area.permissions),
        "flags": sum(_FLAGS.get(flag, 0) for flag in flags),
    }
    return wire.encode(schemas.GUEST_MM, {"vmas": [mapping]})


def pagemap(space: AddressSpace) -> bytes:
    runs = ({"vaddr": span.start, "nr_pages": (span.end - span.start) // PAGE_BYTES} for span in space.kept)
    head = wire.encode(schemas.PAGEMAP_HEAD, {"pages_id": 1})
    return wire.image(Magic.PAGEMAP, (head, *(wire.encode(schemas.PAGEMAP_ENTRY, run) for run in runs)))


def _image(magic: Magic, schema: wire.Schema, message: Message) -> bytes:
    return wire.image(magic, [wire.encode(schema, message)])
