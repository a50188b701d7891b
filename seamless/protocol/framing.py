"""Requests and replies on a byte stream.

A serial channel has no connections: whoever opens it may find half a message from before. So each frame begins with
a marker and a checked header, and a reader skips whatever precedes one.
"""

from __future__ import annotations

import struct
import zlib
from dataclasses import dataclass
from typing import Any, Callable

from seamless.protocol import codec
from seamless.protocol.errors import BadMessage, Refused, SeamlessError

_MARKER = b"\xf5SEaML\x00\x01"
_FIELDS = struct.Struct("!8sQ24sI")  # marker, serial number, the message's type, its length
_HEADER_BYTES = _FIELDS.size + 4


@dataclass(frozen=True)
class Failure:
    message: str
    refused: bool = False


@dataclass(frozen=True)
class Frame:
    serial: int
    kind: str
    body: bytes


def encode(serial: int, message: object) -> bytes:
    body = codec.pack(message)
    fields = _FIELDS.pack(_MARKER, serial, type(message).__name__.encode(), len(body))
    return fields + zlib.crc32(fields).to_bytes(4, "big") + body


class Reader:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._buffer = bytearray()

    @property
    def mid_frame(self) -> bool:
        return bool(self._buffer)

    def reset(self) -> None:
        self._buffer.clear()

    def feed(self, data: bytes) -> list[Frame]:
        buffer = self._buffer
        frames: list[Frame] = []
        buffer += data
        while (start := buffer.find(_MARKER)) >= 0:
            del buffer[:start]
            if len(buffer) < _HEADER_BYTES:
                return frames
            if zlib.crc32(buffer[: _FIELDS.size]).to_bytes(4, "big") != buffer[_FIELDS.size : _HEADER_BYTES]:
                del buffer[:1]
                continue
            _, serial, kind, length = _FIELDS.unpack_from(buffer)
            if length > self._limit_bytes:
                buffer.clear()
                raise BadMessage(f"a message of {length} bytes is over the limit of {self._limit_bytes}")
            end = _HEADER_BYTES + length
            if len(buffer) < end:
                return frames
            frames.append(Frame(serial, kind.rstrip(b"\0").decode("latin-1"), bytes(buffer[_HEADER_BYTES:end])))
            del buffer[:end]
        del buffer[: 1 - len(_MARKER)]
        return frames


def answer(frame: Frame, handlers: dict[type, Callable[[Any], object]], report: Callable[[str], None]) -> bytes:
    """The reply to a request. Any error becomes a `Failure`; `report` is called while handling an unexpected one."""
    try:
        kind = next((kind for kind in handlers if kind.__name__ == frame.kind), None)
        if kind is None:
            raise Refused(f"this release does not know the request {frame.kind}; upgrade it")
        reply = handlers[kind](codec.unpack(kind, frame.body))
    except SeamlessError as error:
        reply = Failure(str(error), isinstance(error, Refused))
    except Exception as error:
        report(f"{frame.kind} failed")
        reply = Failure(f"{frame.kind} failed: {type(error).__name__}: {error}")
    return encode(frame.serial, reply)
