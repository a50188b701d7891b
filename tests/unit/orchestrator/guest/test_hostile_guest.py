"""What a lying guest sends is refused promptly, and in bounded memory."""

import contextlib
import dataclasses
import hashlib
import itertools
import socket
import struct
import threading
import time
import tracemalloc
import zlib

import pytest

from seamless.orchestrator.guest.agent_link import AgentLink
from seamless.orchestrator.guest.vetting import vet
from seamless.protocol import codec, framing, guest
from seamless.protocol.caller import NoAnswer
from seamless.protocol.errors import BadMessage, Refused, SeamlessError
from seamless.protocol.inventory import Inventory, Route
from seamless.protocol.state import Endpoint, MappedFile
from seamless.sink import file_cache
from seamless.sink.file_cache import FileCache
from seamless.sink.rebuild import rebuild
from tests.unit import samples
from tests.unit.samples import HEAP, INVENTORY, PAGE, PROGRAM, core, field, mm, pagemap, vma

pytestmark = pytest.mark.timeout(60)
MIB = 1 << 20
LARGEST = 16 * MIB - 100


@contextlib.contextmanager
def within(most_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def header(serial, kind, length):
    fields = struct.pack("!8sQ24sI", b"\xf5SEaML\x00\x01", serial, kind, length)
    return fields + struct.pack("!I", zlib.crc32(fields))


def body(text):
    return struct.pack("!I", len(text)) + text


@contextlib.contextmanager
def agent_that_sends(folder, reply):
    """`reply` is given the request's serial number, and yields what to send."""

    def serve():
        with listener.accept()[0] as link, contextlib.suppress(OSError):
            (request,) = framing.Reader(MIB).feed(link.recv(MIB))
            for data in reply(request.serial):
                link.sendall(data)

    agent = AgentLink("vm1")
    agent.use(str(folder / "agent"), 1)
    with socket.create_server(str(folder / "agent"), family=socket.AF_UNIX) as listener:
        server = threading.Thread(target=serve, daemon=True)
        server.start()
        try:
            yield agent
        finally:
            agent.use("", 0)
            server.join()


def dripping(serial):
    yield header(serial, b"Chunk", MIB)
    while True:
        time.sleep(0.02)
        yield b"x"


NO_ANSWERS = {
    "oversized": (lambda serial: [header(serial, b"Chunk", 16 * MIB + 1)], 30, "over the limit"),
    "cut short": (lambda serial: [header(serial, b"Chunk", 9), b"half"], 30, "closed the connection"),
    "slow": (dripping, 0.3, "within"),
    "endless noise": (lambda _: itertools.repeat(bytes(1 << 16)), 0.3, "within"),
    "endless markers": (lambda _: itertools.repeat(b"\xf5SEaML\x00\x01" * 999), 0.3, "within"),
    "endless stale answers": (lambda serial: itertools.repeat(header(serial ^ 1, b"Done", 0) * 999), 0.3, "within"),
}


@pytest.mark.parametrize("case", NO_ANSWERS)
def test_an_oversized_slow_or_endless_answer_is_given_up(tmp_path, case):
    reply, timeout_seconds, complaint = NO_ANSWERS[case]
    with agent_that_sends(tmp_path, reply) as agent, within(4 * MIB), pytest.raises(NoAnswer, match=complaint):
        agent.ask(guest.Read("file", 0, 1), guest.Chunk, timeout_seconds)


MALFORMED = {
    "empty lists": lambda: b"[" + b"[]," * (LARGEST // 3) + b"0]",
    "empty objects": lambda: b'{"sockets":[' + b"{}," * (LARGEST // 3) + b"0]}",
    "short strings": lambda: b'{"cpu_flags":[' + b'"ab",' * (LARGEST // 5) + b"0]}",
    "deep": lambda: b"[" * 500_000,
    "one long number": lambda: b"9" * LARGEST,
    "not text": lambda: b"\xff" * 99,
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_answer_costs_a_few_times_its_size(tmp_path, case):
    sent = body(MALFORMED[case]())
    hostile = agent_that_sends(tmp_path, lambda serial: [header(serial, b"Inventory", len(sent)), sent])
    with hostile as agent, within(80 * MIB), pytest.raises(BadMessage):
        agent.ask(guest.Discover(), Inventory)


def test_the_costliest_message_that_is_parsed_at_all_is_bounded():
    nested = b'{"":' * 100 + b"0" + b"}" * 100 + b","
    sent = body(b"[" + nested * (codec.MOST_VALUES // 202) + b"0]")
    with within(128 * MIB), pytest.raises(BadMessage, match="expected dict"):
        codec.unpack(Inventory, sent)


def test_a_failure_is_cut_to_a_length_that_can_be_logged(tmp_path):
    hostile = agent_that_sends(tmp_path, lambda serial: [framing.encode(serial, framing.Failure("x" * MIB))])
    with hostile as agent, pytest.raises(SeamlessError, match=r"^x{1000}$"):
        agent.ask(guest.Hello(), guest.Done)


def inventory_with(part, **changes):
    return dataclasses.replace(INVENTORY, **{part: (dataclasses.replace(getattr(INVENTORY, part)[0], **changes),)})


FALSE_INVENTORIES = {
    "sockets": lambda: dataclasses.replace(INVENTORY, sockets=INVENTORY.sockets * 7000),
    "inhibitors": lambda: dataclasses.replace(INVENTORY, inhibitors=("x",) * 5000),
    "CPU flags": lambda: dataclasses.replace(INVENTORY, cpu_flags=("x",) * 5000),
    "files": lambda: inventory_with("processes", files=INVENTORY.processes[0].files * 200_000),
    "long name": lambda: inventory_with("processes", name="x" * MIB),
    "long file key": lambda: inventory_with("processes", files=(MappedFile("x" * MIB, 1, "source", ()),)),
    "long interface name": lambda: inventory_with("interfaces", name="x" * MIB),
    "long address": lambda: inventory_with("interfaces", addresses=("1:" * 4 * MIB,)),
    "long scope": lambda: inventory_with("sockets", local=Endpoint("fe80::1%" + "x" * MIB, 22)),
    "port": lambda: inventory_with("sockets", local=Endpoint(samples.VM, 1 << 16)),
    "next hop": lambda: inventory_with("interfaces", routes=(Route("::/0", "nowhere", 1),)),
}


@pytest.mark.parametrize("case", FALSE_INVENTORIES)
def test_a_false_inventory_is_refused(case):
    inventory = FALSE_INVENTORIES[case]()
    with within(4 * MIB), pytest.raises((BadMessage, Refused)):
        vet(inventory)


def test_the_largest_honest_inventory_is_taken():
    process = dataclasses.replace(INVENTORY.processes[0], files=INVENTORY.processes[0].files * 40)
    large = dataclasses.replace(INVENTORY, sockets=(samples.connection(22),) * 20_000, processes=(process,) * 1000)
    vet(received := codec.unpack(Inventory, codec.pack(large)))
    assert received == large


BLOATED = {
    "padded core": lambda: {"cores": (core(extra=field(99, 0) * MIB),)},
    "padded mm": lambda: {"mm": mm(field(99, 0) * 5 * MIB)},
    "mappings": lambda: {"mm": mm(vma(0, 0) * 65_000)},
    "padded page map": lambda: {"pagemap": pagemap((HEAP, 2), extra=field(99, 0) * 5 * MIB)},
    "empty runs of pages": lambda: {"pagemap": pagemap((HEAP, 0), (HEAP, 2))},
    "endless run of pages": lambda: {"pagemap": pagemap((HEAP, 1 << 52)), "pages_bytes": PAGE << 52},
    "entry longer than its image": lambda: {"mm": mm()[:8] + b"\xff" * 4},
    "field longer than its entry": lambda: {"mm": mm(samples.varint(14 << 3 | 2) + samples.varint(1 << 62))},
    "registers": lambda: {"cores": (core(extra=field(9, 0) * 999),)},
}


@pytest.mark.parametrize("case", BLOATED)
def test_a_bloated_image_is_refused_before_it_is_unpacked(case):
    process = samples.process_image(**BLOATED[case]())
    with within(MIB), pytest.raises(BadMessage):
        rebuild(process, 300, {PROGRAM: 7}, {})


def stored(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("extra_bytes", [-1, 1])
def test_a_file_that_is_not_the_size_it_claims_is_refused_and_never_held_in_memory(tmp_path, extra_bytes):
    def read(_source, offset, length):
        return bytes(length + (extra_bytes if offset >= 32 * MIB else 0))

    with within(8 * MIB), pytest.raises(BadMessage, match="changed size"):
        FileCache(tmp_path).obtain("vm-a", MappedFile("key", file_cache.BYTES_PER_VM, "source", ()), read)
    assert not stored(tmp_path)


def test_a_file_is_stored_under_its_true_hash_whatever_hash_it_claims(tmp_path):
    claimed = hashlib.sha256(b"honest").hexdigest()
    cache = FileCache(tmp_path)
    cache.obtain("vm-a", MappedFile(claimed, 6, "source", ()), lambda *_: b"poison")
    assert [path.name for path in stored(tmp_path / "by-hash")] == [hashlib.sha256(b"poison").hexdigest()]
    assert cache.obtain("vm-b", MappedFile(claimed, 6, "source", ()), lambda *_: b"honest").read_bytes() == b"honest"


def test_a_vm_that_churns_its_files_does_not_fail_anothers(tmp_path, monkeypatch):
    monkeypatch.setattr(file_cache, "BYTES_PER_VM", 20 * 8)
    monkeypatch.setattr(file_cache.os, "fsync", lambda _: None)
    cache, obtained = FileCache(tmp_path), []

    def churn(vm):
        for number in range(150):
            content = f"{vm}{number:7}".encode()
            obtained.append(cache.obtain(vm, MappedFile(str(number), 8, "", ()), lambda *_, sent=content: sent))

    threads = [threading.Thread(target=churn, args=(vm,)) for vm in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(obtained) == 450
