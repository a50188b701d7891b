"""CRIU's image files: protocol buffers, read and written by field number against a schema.

Reading keeps only the fields that the schema names, so nothing unknown can pass through to CRIU.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from seamless.protocol.errors import BadMessage

Message = dict[str, Any]
_COMMON_MAGIC = 0x54564319
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5


class Magic(enum.IntEnum):
    INVENTORY = 0x58313116
    PSTREE = 0x50273030
    FDINFO = 0x56213732
    PAGEMAP = 0x56084025
    CORE = 0x55053847
    IDS = 0x54432030
    FS = 0x51403912
    MM = 0x57492820
    FILES = 0x56303138


@dataclass(frozen=True)
class Field:
    number: int
    kind: type[int] | type[bytes] | Schema = int
    most: int = 0  # above 0 the field repeats, up to this often
    required: bool = True


Schema = Mapping[str, Field]


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return value % 2**64, at + shift + 1
    raise BadMessage("a CRIU image has a number without an end")


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            value, at = _varint(data, at)
            yield tag >> 3, value
            continue
        if tag & 7 == _DELIMITED:
            length, at = _varint(data, at)
        elif tag & 7 in (_FIXED_64, _FIXED_32):
            length = 8 if tag & 7 == _FIXED_64 else 4
        else:
            raise BadMessage("a CRIU image has a field of an unknown kind")
        if length > len(data) - at:
            raise BadMessage("a CRIU image ends in the middle of a field")
        yield tag >> 3, data[at : at + length]
        at += length


def decode(schema: Schema, data: memoryview) -> Message:
    names = {field.number: name for name, field in schema.items()}
    message: Message = {name: [] for name, field in schema.items() if field.most}
    for number, raw in _fields(data):
        if number not in names:
            continue
        name = names[number]
        field = schema[name]
        if isinstance(raw, int) != (field.kind is int):
            raise BadMessage(f"a CRIU image's {name} is of the wrong kind")
        value: Any = raw
        if isinstance(raw, memoryview):
            value = decode(field.kind, raw) if isinstance(field.kind, Mapping) else bytes(raw)
        if not field.most:
            message[name] = value
        elif len(message[name]) < field.most:
            message[name].append(value)
        else:
            raise BadMessage(f"a CRIU image has more than {field.most} of {name}")
    for name, field in schema.items():
        if field.required and name not in message:
            raise BadMessage(f"a CRIU image lacks its {name}")
    return message


def _number(value: int) -> bytes:
    value %= 2**64
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])


def encode(schema: Schema, message: Message) -> bytes:
    parts = []
    for name, content in message.items():
        field = schema[name]
        for value in content if field.most else [content]:
            if field.kind is int:
                parts += [_number(field.number << 3 | _VARINT), _number(value)]
            else:
                body = encode(field.kind, value) if isinstance(field.kind, Mapping) else value
                parts += [_number(field.number << 3 | _DELIMITED), _number(len(body)), body]
    return b"".join(parts)


def entries(magic: Magic, image: bytes) -> Iterator[memoryview]:
    if image[:8] != struct.pack("II", _COMMON_MAGIC, magic):
        raise BadMessage(f"the guest's {magic.name.lower()} image is not one of CRIU's")
    rest = memoryview(image)[8:]
    while rest:
        end = 4 + int.from_bytes(rest[:4], "little")
        if end > len(rest):
            raise BadMessage(f"the guest's {magic.name.lower()} image is cut short")
        yield rest[4:end]
        rest = rest[end:]


def first_entry(magic: Magic, schema: Schema, image: bytes) -> Message:
    return decode(schema, next(entries(magic, image), memoryview(b"")))


def image(magic: Magic, bodies: Iterable[bytes]) -> bytes:
    head = struct.pack("I", magic) if magic is Magic.INVENTORY else struct.pack("II", _COMMON_MAGIC, magic)
    return head + b"".join(struct.pack("I", len(body)) + body for body in bodies)
