"""The seccomp filter, the sandbox's verdicts, and the calls and registers of a delta."""

import fcntl
import mmap
import os
import random
import socket
import struct
import termios
from ipaddress import ip_network

import pytest

from seamless.linux.libc import Call
from seamless.linux.memory import Area
from seamless.linux.ptrace import merge_fpu
from seamless.protocol.state import Descriptor, Identity, ReplayedCall, Span
from seamless.protocol.tracer import Restored
from seamless.sink import calls, delta
from seamless.sink.sandbox import Sandbox, Verdict
from tests.unit.samples import HEAP, PAGE, PEER, SHARED, packed

ALLOW, TRACE, X86_64, I386, X32_BIT = 0x7FFF0000, 0x7FF00000, 0xC000003E, 0x40000003, 0x40000000
STREAM, DATAGRAM, DUMMY, EPOLL = 3, 4, 5, 6
BUFFER, CODE, RESERVED = 0x1000, Span(0x400000, 0x401000), Span(0x900000, 0x904000)
READ_WRITE, ANONYMOUS = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
DESCRIPTORS = (Descriptor(STREAM, 31), Descriptor(DATAGRAM, 41), Descriptor(DUMMY), Descriptor(EPOLL, 0, ()))


def run_filter(number, second=0, architecture=X86_64):
    data = struct.pack("II7Q", number, architecture, 0, 0, second, 0, 0, 0, 0)
    program, at, accumulator = list(struct.iter_unpack("HBBI", calls.seccomp_filter())), 0, 0
    while True:
        code, if_true, if_false, operand = program[at]
        at += 1
        if code == 0x20:
            (accumulator,) = struct.unpack_from("I", data, operand)
        elif code == 0x54:
            accumulator &= operand
        elif code == 0x15:
            at += if_true if accumulator == operand else if_false
        else:
            assert code == 0x06
            return operand


def test_the_filter_allows_the_safe_calls_and_traces_every_other():
    results = {number: run_filter(number) for number in range(600)}
    assert set(results.values()) == {ALLOW, TRACE}
    allowed = {calls.NAMES[number] for number, result in results.items() if result == ALLOW}
    assert allowed == set(calls.ALWAYS)
    assert not allowed & {"read", "write", "openat", "accept4", "clone", "execve", "connect", "kill", "exit_group"}


def test_the_filter_allows_nothing_through_the_32_bit_entries():
    assert {run_filter(number, architecture=I386) for number in range(450)} == {TRACE | calls.FOREIGN_ENTRY}
    assert {run_filter(number | X32_BIT) for number in range(550)} == {TRACE}


def test_the_filter_allows_only_private_futexes_with_no_owner_and_no_timeout():
    allowed = {operation for operation in range(1024) if run_filter(202, operation) == ALLOW}
    assert allowed == {operation | flags for operation in (1, 3, 4, 5, 10) for flags in (128, 384)}


class Memory:
    def __init__(self, data=b"", areas=()):
        self.data, self.areas = data, lambda: list(areas)

    def read(self, address, length):
        if not BUFFER <= address <= BUFFER + len(self.data) - length:
            raise OSError("unmapped")
        return self.data[address - BUFFER :][:length]


def copy(descriptors=DESCRIPTORS):
    identity = Identity((70, 71), 1, 33, 34, 35, 36)
    return Restored(300, "app", (70, 71), identity, descriptors, (SHARED,), HEAP + PAGE, Span(0, 0))


def sandbox(data=b""):
    return Sandbox(copy(), Memory(data), {41}, [ip_network("127.0.0.0/8")], [CODE, RESERVED], [RESERVED])


def judge(box, name, *arguments, thread=0):
    return box.judge(name, (*arguments, 0, 0, 0, 0, 0, 0)[:6], thread)


@pytest.mark.parametrize(
    "call",
    [
        ("read", STREAM, BUFFER, 1),
        ("write", STREAM | 1 << 32, BUFFER, 1),
        ("sendto", DATAGRAM, BUFFER, 1),
        ("getsockopt", STREAM, socket.SOL_SOCKET, socket.SO_ERROR),
        ("ioctl", STREAM, termios.FIONREAD),
        ("epoll_ctl", EPOLL, 1, STREAM),
        ("brk", HEAP),
        ("mmap", 0, PAGE, READ_WRITE, ANONYMOUS),
        ("munmap", HEAP, PAGE),
        ("madvise", HEAP, PAGE, mmap.MADV_DONTNEED),
        ("mprotect", RESERVED.start, PAGE, READ_WRITE),
        ("futex", BUFFER, 1),
    ],
    ids=str,
)
def test_a_call_whose_effect_can_be_carried_home_runs(call):
    assert judge(sandbox(), *call).runs


@pytest.mark.parametrize(
    "call",
    [
        *((name, STREAM) for name in ("accept4", "openat", "clone", "execve", "connect", "kill", "exit", "close", "?")),
        ("read", DUMMY, BUFFER, 1),
        ("write", EPOLL, BUFFER, 1),
        ("write", STREAM, SHARED.start, 1),
        ("sendto", STREAM, BUFFER, 1, socket.MSG_OOB),
        ("sendmsg", DATAGRAM, 0xDEAD0000),
        ("ioctl", STREAM, termios.FIONBIO),
        ("fcntl", STREAM, fcntl.F_DUPFD),
        ("fcntl", STREAM, fcntl.F_SETFL, os.O_ASYNC),
        ("setsockopt", STREAM, socket.IPPROTO_TCP, 19, BUFFER, 4),
        ("epoll_ctl", DUMMY, 1, STREAM),
        ("mmap", 0, PAGE, READ_WRITE | mmap.PROT_EXEC, ANONYMOUS),
        ("mmap", HEAP, PAGE, READ_WRITE, ANONYMOUS | 0x10),
        ("mmap", 0, PAGE, READ_WRITE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS),
        ("mmap", 0, PAGE, READ_WRITE, mmap.MAP_PRIVATE, DUMMY),
        ("munmap", CODE.start - PAGE, 2 * PAGE),
        ("mremap", HEAP, PAGE, PAGE, 3),
        ("madvise", HEAP, PAGE, mmap.MADV_FREE),
        ("mprotect", SHARED.start, PAGE, READ_WRITE),
        ("mprotect", RESERVED.start, 5 * PAGE, READ_WRITE),
        ("futex", SHARED.start, 1),
        ("futex", BUFFER, 6),
        ("setitimer", 1, BUFFER),
    ],
    ids=str,
)
def test_any_other_call_stops_the_copy_and_is_not_replayed(call):
    box = sandbox(bytes(32))
    assert judge(box, *call) == Verdict()
    assert box.replayed_calls() == []


@pytest.mark.parametrize(("address", "runs"), [(PEER, True), ("127.0.0.53", False), ("::ffff:127.0.0.1", False)])
def test_a_datagram_for_the_guest_itself_stops_the_copy(address, runs):
    head = struct.pack("H6x", socket.AF_INET6) if ":" in address else struct.pack("H2x", socket.AF_INET)
    box = sandbox(struct.pack("Q", BUFFER + 8) + head + packed(address))
    assert judge(box, "sendto", DATAGRAM, BUFFER, 1, 0, BUFFER + 8).runs == runs
    assert judge(box, "sendmsg", DATAGRAM, BUFFER).runs == runs


def test_a_copy_is_told_its_originals_numbers():
    names = ("getpid", "gettid", "getppid", "getuid", "geteuid", "getgid", "getegid")
    assert [judge(sandbox(), name, thread=1).answer for name in names] == [70, 71, 1, 33, 34, 35, 36]


def test_only_the_last_setting_of_a_kind_is_replayed():
    box = sandbox(struct.pack("ii", 1, 0))
    for pointer in (BUFFER, BUFFER + 4):
        judge(box, "setsockopt", STREAM, socket.IPPROTO_TCP, socket.TCP_NODELAY, pointer, 4)
    judge(box, "alarm", 30)
    judge(box, "alarm", 0)
    assert box.replayed_calls() == [
        ReplayedCall(54, (STREAM, socket.IPPROTO_TCP, socket.TCP_NODELAY, 0, 4), bytes(4), 3),
        ReplayedCall(38, (0,), bytes(32), 1),
    ]


def area(start, pages, permissions="rw-p"):
    return Area(start, start + pages * PAGE, permissions, "00:00", 0, "")


def test_layout_calls_give_the_original_the_copys_mappings(monkeypatch):
    monkeypatch.setattr(delta, "page_runs", lambda *_: ())
    before = [area(HEAP, 1), area(0x700000, 3), area(RESERVED.start, 4, "---p")]
    baseline = delta.Baseline(copy(()), Memory(areas=before))
    assert baseline.layout_calls(before, HEAP + PAGE) == []
    after = [area(HEAP, 3), area(0x700000, 1), area(0x702000, 2), area(RESERVED.start, 1), area(0x901000, 3, "---p")]
    assert [(call.number, call.arguments[:2]) for call in baseline.layout_calls(after, HEAP + 2 * PAGE + 8)] == [
        (Call.MUNMAP, (0x701000, PAGE)),
        (Call.BRK, (HEAP + 2 * PAGE + 8,)),
        (Call.MPROTECT, (RESERVED.start, PAGE)),
        (Call.MMAP, (0x703000, PAGE)),
    ]


def test_a_delta_has_the_written_pages_and_zeroes_for_those_given_back(monkeypatch):
    runs = [(BUFFER, BUFFER + 3 * PAGE)]
    monkeypatch.setattr(delta, "page_runs", lambda *_: runs)
    memory = Memory(b"a" * 3 * PAGE, [area(BUFFER, 5)])
    baseline = delta.Baseline(copy(()), memory)
    memory.data = b"".join(byte * PAGE for byte in (b"?", b"a", b"b", b"\0", b"c"))
    runs[:] = [(BUFFER + PAGE, BUFFER + 5 * PAGE)]
    expected = {BUFFER: bytes(PAGE), BUFFER + 2 * PAGE: b"b" * PAGE, BUFFER + 4 * PAGE: b"c" * PAGE}
    assert baseline.changed_pages(memory.areas()) == expected


def xsave(fill, size, features):
    state = bytearray(fill * size)
    struct.pack_into("Q", state, 464, features)
    struct.pack_into("Q", state, 512, features)
    return bytes(state)


# The size of the area, its features, and where AVX-512 begins.
AVX_ONLY, INTEL, AMD = (832, 0x7, 832), (2696, 0x2E7, 1088), (2440, 0x2E7, 832)


@pytest.mark.parametrize("sink", [INTEL, AMD])
@pytest.mark.parametrize("guest", [AVX_ONLY, INTEL, AMD])
def test_vector_registers_move_and_protection_keys_stay(guest, sink):
    (size, features, start), theirs = guest, bytearray(xsave(b"c", *sink[:2]))
    theirs[sink[2] : sink[2] + 1600] = wide = random.Random(1).randbytes(1600)
    merged = merge_fpu(xsave(b"o", size, features), bytes(theirs))
    assert merged[576:] == (b"c" * 256 + b"o" * (start - 832) + wide + b"o" * 8)[: size - 576]
    assert merged[:416] == b"c" * 28 + b"oooo" + b"c" * 384
    assert struct.unpack_from("Q", merged, 512) == (features,)
