"""What of a guest's update reaches a copy."""

from dataclasses import replace

import pytest

from seamless.linux import ptrace, sockets
from seamless.protocol.errors import BadMessage, SeamlessError
from seamless.protocol.guest import UPDATE_LIMIT_BYTES
from seamless.protocol.state import (
    BlankSocket,
    Descriptor,
    Endpoint,
    Identity,
    ProcessUpdate,
    Rseq,
    SocketState,
    Span,
    ThreadState,
    Vitals,
    Watch,
)
from seamless.protocol.tracer import Restored
from seamless.sink.catch_up import as_updated

DESCRIPTORS = (Descriptor(3, socket=77), Descriptor(4, watches=()), Descriptor(5))
COPY = Restored(300, "app", (70,), Identity((70,), 1, 0, 0, 0, 0), DESCRIPTORS, (), 0x5000, Span(0, 0))
THREAD = ThreadState(70, bytes(ptrace.Registers(cs=ptrace.USER_CODE)), bytes(512), 0)
VITALS = Vitals((THREAD,), (Rseq(0x1000, 32, 1),), bytes(2048), bytes(32), 0x4010)
UPDATE = ProcessUpdate(VITALS, DESCRIPTORS, (0x1000,), bytes(4096))


def test_an_update_changes_the_watches_and_no_other_part_of_a_descriptor():
    watches = (Watch(3, 1, 0),)
    claimed = (Descriptor(3), Descriptor(4, watches=watches), Descriptor(5, socket=77, watches=watches))
    copy = as_updated(COPY, replace(UPDATE, descriptors=claimed))
    assert copy.descriptors == (DESCRIPTORS[0], claimed[1], DESCRIPTORS[2])
    assert (copy.brk, copy.rseqs) == (VITALS.brk, VITALS.rseqs)


@pytest.mark.parametrize(
    "change",
    [
        {"threads": (THREAD, THREAD)},
        {"threads": (replace(THREAD, registers=b"short"),)},
        {"threads": (replace(THREAD, registers=bytes(ptrace.Registers(cs=0x23))),)},
        {"threads": (replace(THREAD, fpu=bytes(520)),)},
        {"rseqs": ()},
        {"actions": bytes(4096)},
        {"alarm": b""},
        {"brk": 0x5001},
    ],
)
def test_vitals_that_do_not_fit_are_refused(change):
    with pytest.raises(BadMessage):
        as_updated(COPY, replace(UPDATE, vitals=replace(VITALS, **change)))


@pytest.mark.parametrize(("count", "size"), [(2, 4096), (UPDATE_LIMIT_BYTES // 4096 + 1, UPDATE_LIMIT_BYTES + 4096)])
def test_pages_that_do_not_fit_are_refused(count, size):
    with pytest.raises(BadMessage):
        as_updated(COPY, replace(UPDATE, page_addresses=(0,) * count, pages=bytes(size)))


@pytest.mark.parametrize(("stream", "address"), [(True, "127.0.0.1"), (False, "localhost")])
def test_a_sockets_state_opens_no_connection_and_looks_up_no_name(stream, address):
    state = SocketState(1, False, Endpoint(address, 0), Endpoint("127.0.0.1", 9), True, {}, None)
    with sockets.blank(BlankSocket(1, False, stream)) as link:
        with pytest.raises((SeamlessError, OSError), match=r"another kind|illegal IP address"):
            sockets.fill(link, state)
        assert link.getsockname()[1] == 0
