"""Classic BPF, in which the kernel is told which frames to keep."""

import contextlib
import ctypes
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

LOAD_WORD, LOAD_HALF, LOAD_BYTE, LOAD_LENGTH = 0x20, 0x28, 0x30, 0x80
LOAD_WORD_AT_X, LOAD_HALF_AT_X, LOAD_BYTE_AT_X = 0x40, 0x48, 0x50
SET_X, SET_X_TO_IPV4_HEADER_LENGTH, SET_X_TO_STORED = 0x01, 0xB1, 0x61
STORE, AND, XOR_X, RETURN = 0x02, 0x54, 0xAC, 0x06
IF_EQUAL, IF_GREATER, IF_ANY_BIT = 0x15, 0x25, 0x45
_JUMP = 0x05
_INSTRUCTION, _PROGRAM = struct.Struct("HBBI"), struct.Struct("HP")  # struct sock_filter and struct sock_fprog


class Op(NamedTuple):
    code: int
    constant: int = 0
    skip_if_true: int = 0
    skip_if_false: int = 0


DROP = Op(RETURN, 0)


def when(test: int, constant: int, *body: Op) -> list[Op]:
    # A conditional jump spans at most 255 instructions, and a plain one any number.
    return [Op(test, constant, skip_if_true=1), Op(_JUMP, len(body)), *body]


def assemble(program: Iterable[Op]) -> bytes:
    return b"".join(_INSTRUCTION.pack(op.code, op.skip_if_true, op.skip_if_false, op.constant) for op in program)


@contextlib.contextmanager
def reference_to(program: bytes) -> Iterator[bytes]:
    """What the kernel takes to attach it. It is valid inside the block."""
    code = ctypes.create_string_buffer(program)
    yield _PROGRAM.pack(len(program) // _INSTRUCTION.size, ctypes.addressof(code))
