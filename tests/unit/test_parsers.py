"""Properties of the parsers. `scripts/fuzz` calls the tests over and over, so they take no fixtures."""

import contextlib
import copy
import dataclasses
import json
import mmap
import struct
import typing

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seamless.network import frames
from seamless.orchestrator.api.request import OPERATIONS, STRATEGIES, VM_OPERATIONS, parse_request
from seamless.orchestrator.guest.vetting import vet
from seamless.protocol import codec, framing, guest, idle
from seamless.protocol import criu_schemas as schemas
from seamless.protocol import criu_wire as wire
from seamless.protocol.errors import BadMessage, Refused
from seamless.protocol.inventory import Inventory
from seamless.protocol.state import Delta, Snapshot, Span, Update
from seamless.protocol.tracer import Exported
from seamless.sink.delta import subtract
from seamless.sink.rebuild import NOBODY, rebuild
from tests.unit import samples

quick = settings(max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck))
NUMBERS = st.integers(-(2**63), 2**64 - 1)
SCALARS = {
    int: NUMBERS,
    float: st.floats(allow_nan=False, allow_infinity=False),
    str: st.text(max_size=5),
    bytes: st.binary(max_size=8),
    bool: st.booleans(),
    type(None): st.none(),
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def values(kind):
    if kind in SCALARS:
        return SCALARS[kind]
    if dataclasses.is_dataclass(kind):
        return st.builds(kind, **{name: values(hint) for name, hint in typing.get_type_hints(kind).items()})
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        return st.lists(values(arguments[0]), max_size=2).map(tuple)
    if origin is dict:
        return st.dictionaries(*map(values, arguments), max_size=2)
    return st.one_of(*map(values, arguments))


@st.composite
def mutated(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(1, 3))):
        at, new = draw(st.integers(0, len(data))), draw(st.binary(max_size=4))
        data[at : at + draw(st.just(len(new)) | st.integers(0, len(data)))] = new
    return bytes(data)


@st.composite
def misshapen(draw, message):
    """Still JSON, with one value replaced at any depth."""
    blob = bytearray()
    root = [codec.to_plain(message, blob)]
    holder, key = root, 0
    while isinstance(inner := holder[key], (dict, list)) and inner and draw(st.integers(0, 5)):
        holder, key = inner, draw(st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner))))
    holder[key] = draw(JSON)
    text = json.dumps(root[0]).encode()
    return struct.pack("!I", len(text)) + text + blob


def check_message(message, data):
    kind, packed = type(message), codec.pack(message)
    assert codec.unpack(kind, packed) == message
    with contextlib.suppress(BadMessage):
        result = codec.unpack(kind, data.draw(misshapen(message) | mutated(st.just(packed)) | st.binary()))
        assert codec.unpack(kind, codec.pack(result)) == result


AGENT_KINDS = (
    *(Inventory, Snapshot, Update, guest.Greeting, guest.Memory, guest.Chunk, guest.Confirmation),
    *(idle.Usage, idle.Schedule, framing.Failure),
)


@quick
@given(st.one_of(*map(values, AGENT_KINDS)), st.data())
def test_agent_messages_round_trip_and_damaged_ones_are_sound_or_refused(message, data):
    check_message(message, data)


@quick
@given(misshapen(samples.INVENTORY) | mutated(st.just(codec.pack(samples.INVENTORY))))
def test_a_damaged_inventory_is_refused_or_has_real_addresses(packed):
    try:
        vet(inventory := codec.unpack(Inventory, packed))
    except (BadMessage, Refused):
        return
    assert all(samples.packed(each.local.address) for each in inventory.sockets)


REQUESTS = st.fixed_dictionaries(
    {"version": st.just(1), "op": st.sampled_from(OPERATIONS), "vm": st.just("vm1") | st.text(max_size=3)},
    optional={
        "strategy": st.sampled_from(STRATEGIES),
        "dry_run": st.booleans(),
        "follow": st.booleans(),
        "reason": st.text(st.characters(), max_size=3),
        "changes": st.dictionaries(st.just("idle_after") | st.text(max_size=2), st.none() | st.text(max_size=3)),
    },
)


@quick
@given(
    REQUESTS.flatmap(misshapen).map(lambda packed: packed[4:])
    | mutated(REQUESTS.map(lambda request: json.dumps(request).encode()))
)
def test_a_damaged_api_request_is_sound_or_refused(line):
    try:
        request = parse_request(line)
    except BadMessage:
        return
    assert request.op in OPERATIONS
    assert request.vm is not None or request.op not in VM_OPERATIONS
    assert request.strategy in (None, *STRATEGIES)
    assert f"{request.vm}{request.reason}{''.join(request.changes)}".isprintable()


@quick
@given(values(Delta) | values(guest.Graft) | values(Exported), st.data())
def test_deltas_round_trip_and_damaged_ones_are_sound_or_refused(message, data):
    check_message(message, data)


@quick
@given(st.lists(st.tuples(st.integers(-2, 9), st.integers(-2, 9)), max_size=4))
def test_a_message_yields_no_more_bytes_than_it_holds(spans):
    text = json.dumps(spans).encode()
    with contextlib.suppress(BadMessage):
        parts = codec.unpack(tuple[bytes, ...], struct.pack("!I", len(text)) + text + bytes(8))
        assert sum(map(len, parts)) <= 8


SPANS = st.lists(st.builds(lambda start, size: Span(start, start + size), st.integers(0, 40), st.integers(0, 12)))


@quick
@given(SPANS, SPANS)
def test_subtracting_spans_is_subtracting_their_addresses(spans, holes):
    def addresses(some):
        return {address for span in some for address in range(span.start, span.end)}

    assert addresses(subtract(spans, holes)) == addresses(spans) - addresses(holes)


EMPTY_FRAME = framing.encode(1, guest.Done())


def feed(reader, stream, step):
    return [frame for at in range(0, len(stream), step) for frame in reader.feed(stream[at : at + step])]


@quick
@given(
    st.lists(st.tuples(st.binary(max_size=9), st.binary() | st.just(EMPTY_FRAME))),
    st.integers(0, 40),
    st.integers(1, 99),
)
def test_framing_finds_each_frame_among_junk_however_it_is_cut(parts, stale_bytes, step):
    stream = b"".join(
        junk + EMPTY_FRAME[:stale_bytes] + framing.encode(serial, guest.Chunk(data))
        for serial, (junk, data) in enumerate(parts)
    )
    found = [
        (each.serial, codec.unpack(guest.Chunk, each.body).data) for each in feed(framing.Reader(1 << 20), stream, step)
    ]
    assert found == [(serial, data) for serial, (_, data) in enumerate(parts)]


STREAMS = st.lists(st.binary(max_size=80).map(lambda data: framing.encode(1, guest.Chunk(data)))).map(b"".join)


@quick
@given(mutated(STREAMS), st.integers(1, 99))
def test_framing_keeps_its_limit_and_answers_whatever_it_finds(stream, step):
    unexpected = []
    with contextlib.suppress(BadMessage):
        for frame in feed(framing.Reader(64), stream, step):
            assert len(frame.body) <= 64
            answer = framing.answer(frame, {guest.Chunk: lambda _: guest.Done()}, unexpected.append)
            assert [reply.serial for reply in framing.Reader(1 << 20).feed(answer)] == [frame.serial]
    assert unexpected == []


IPV6 = {"vm": samples.VM6, "peer": samples.PEER6}
FRAMES = (
    samples.tcp(22, b"data", stamp=1),
    samples.tcp(22, stamp=1, **IPV6),
    samples.tagged(samples.udp(53)),
    samples.ping(),
    samples.arp(samples.VM),
    samples.ip(0, b"\x3a" + bytes(7) + b"\x87" + bytes(23), **IPV6),
)


@quick
@given(st.binary() | mutated(st.sampled_from(FRAMES)))
def test_any_ethernet_frame_can_be_read_and_described(frame):
    packet = frames.parse(frame)
    assert packet.frame == frame
    assert len(packet.payload) <= packet.length
    assert packet.describe().isprintable()
    if packet.kind is frames.Kind.TCP and not packet.tagged:
        reply = frames.parse(frames.tcp_reply(packet, frames.RST, packet.ack, 0, 0, 1))
        assert reply.outbound_flow() == packet.inbound_flow()


WORDS = st.integers(0, 2**32 - 1)


@quick
@given(st.sampled_from([{}, IPV6]), WORDS, WORDS, st.none() | WORDS, st.binary())
def test_an_ethernet_frame_that_we_write_reads_back_despite_padding(ends, seq, ack, stamp, payload):
    asked = frames.parse(samples.tcp(22, stamp=5, **ends))
    reply = frames.parse(frames.tcp_reply(asked, frames.ACK, seq, ack, 9, stamp, payload) + bytes(6))
    assert (reply.seq, reply.ack, reply.window, reply.timestamp, reply.payload) == (seq, ack, 9, stamp, payload)


def messages(schema):
    def one(field):
        if isinstance(field.kind, dict):
            return messages(field.kind)
        return st.integers(0, 2**64 - 1) if field.kind is int else st.binary()

    return st.fixed_dictionaries(
        {name: st.lists(one(field), max_size=2) if field.most else one(field) for name, field in schema.items()}
    )


@quick
@given(st.one_of(st.tuples(st.just(schema), messages(schema)) for schema in (schemas.GUEST_MM, schemas.FILE)))
def test_an_image_entry_round_trips(pair):
    schema, message = pair
    assert wire.first_entry(wire.Magic.MM, schema, wire.image(wire.Magic.MM, [wire.encode(schema, message)])) == message


SOUND = samples.process_image()
EDGES = st.sampled_from((0, samples.PROGRAM, samples.HEAP, samples.SHARED.start, 1 << 47, 1 << 63, 1 << 64))
IMAGE_NUMBERS = st.integers(0, 2**64 - 1) | st.builds(
    lambda edge, pages: (edge + pages * samples.PAGE) % 2**64, EDGES, st.integers(-5, 5)
)


@st.composite
def doctored(draw, magic, schema, image, first=0):
    """Still well-formed, with values changed, repeated or left out at any depth. Most damage to bytes is not."""
    entries = list(wire.entries(magic, image))
    found = [wire.decode(schema, entry) for entry in entries[first:]]
    for _ in range(draw(st.integers(1, 3))):
        holder, key = found, draw(st.integers(0, len(found) - 1))
        while isinstance(inner := holder[key], (dict, list)) and inner and (holder is found or draw(st.integers(0, 7))):
            holder, key = inner, draw(st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner))))
        if isinstance(inner, int):
            holder[key] = draw(IMAGE_NUMBERS)
        elif isinstance(holder, list) and draw(st.booleans()):
            holder.append(copy.deepcopy(inner))
        elif holder is not found:
            del holder[key]
    return wire.image(magic, [*map(bytes, entries[:first]), *(wire.encode(schema, each) for each in found)])


CORES = mutated(st.just(SOUND.cores[0])) | doctored(wire.Magic.CORE, schemas.GUEST_CORE, SOUND.cores[0])
MMS = mutated(st.just(SOUND.mm)) | doctored(wire.Magic.MM, schemas.GUEST_MM, SOUND.mm) | st.binary()
PAGEMAPS = mutated(st.just(SOUND.pagemap)) | doctored(wire.Magic.PAGEMAP, schemas.PAGEMAP_ENTRY, SOUND.pagemap, 1)
SHARED = values(tuple[Span, ...]) | st.builds(Span, IMAGE_NUMBERS, IMAGE_NUMBERS).map(lambda span: (span,))


@quick
@given(
    st.fixed_dictionaries({"cores": CORES.map(lambda core: (core,))})
    | st.fixed_dictionaries({"mm": MMS})
    | st.fixed_dictionaries({"pagemap": PAGEMAPS})
    | st.fixed_dictionaries({"shared": SHARED, "name": st.text(st.characters())})
)
def test_a_damaged_image_is_rebuilt_without_privilege_or_refused(changes):
    try:
        images = rebuild(dataclasses.replace(SOUND, **changes), 300, {samples.PROGRAM: 7}, {}).images
    except BadMessage:
        return
    core = wire.first_entry(wire.Magic.CORE, schemas.CORE, images["core-300.img"])
    assert (core["thread_core"]["creds"]["euid"], core["thread_core"]["creds"]["cap_prm"]) == (NOBODY, [0, 0])
    assert core["thread_info"]["gpregs"]["cs"] == 0x33
    areas = wire.first_entry(wire.Magic.MM, {"vmas": schemas.GUEST_MM["vmas"]}, images["mm-300.img"])["vmas"]
    assert all(area["start"] < area["end"] <= 1 << 47 and not area["flags"] & mmap.MAP_SHARED for area in areas)
    _, *entries = wire.entries(wire.Magic.PAGEMAP, images["pagemap-300.img"])
    runs = [wire.decode(schemas.PAGEMAP_ENTRY, entry) for entry in entries]
    assert sum(run["nr_pages"] for run in runs) * samples.PAGE == SOUND.pages_bytes
    for run in runs:
        assert run["nr_pages"]
        assert any(area["start"] <= run["vaddr"] < area["end"] for area in areas)
