"""Frozen dataclasses to and from JSON, with every value checked against its annotation.

`bytes` travel beside the JSON, in one blob. Unknown keys are skipped and missing keys take their defaults, so a
field with a default can be added without a new protocol version.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import struct
import typing
from typing import Any, Callable, TypeVar

from seamless.protocol.errors import BadMessage

T = TypeVar("T")
_Decoder = Callable[[Any, bytes], Any]
_LENGTH = struct.Struct("!I")
_to_json = json.JSONEncoder(separators=(",", ":")).encode
MOST_VALUES = 1_000_000


def to_plain(value: Any, blob: bytearray | None = None) -> Any:
    """The value as dictionaries, lists and scalars. Its `bytes` are appended to `blob`."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, bytes):
        if blob is None:
            raise TypeError("bytes need a blob")
        blob += value
        return [len(blob) - len(value), len(value)]
    if isinstance(value, (tuple, list)):
        return [to_plain(item, blob) for item in value]
    items = value if isinstance(value, dict) else vars(value)
    return {key: to_plain(item, blob) for key, item in items.items()}


def from_plain(kind: type[T], plain: Any, blob: bytes = b"") -> T:
    return typing.cast(T, _decoder(typing.cast(Any, kind))(plain, blob))


def pack(value: Any) -> bytes:
    blob = bytearray()
    text = _to_json(to_plain(value, blob)).encode()
    return b"".join((_LENGTH.pack(len(text)), text, blob))


def unpack(kind: type[T], data: bytes) -> T:
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        if end > MOST_VALUES // 2 and _values_at_most(data, end) > MOST_VALUES:
            raise BadMessage(f"a message has more than {MOST_VALUES} values")
        plain = json.loads(data[_LENGTH.size : end])
    except (struct.error, ValueError, RecursionError) as error:
        raise BadMessage(f"a message is not valid JSON: {error}") from error
    blob = data[end:]
    # Fields could otherwise name the same bytes many times over, and so fill the receiver's memory.
    return from_plain(kind, plain, typing.cast(bytes, _SingleUseBlob(blob)))


def _values_at_most(data: bytes, end: int) -> int:
    """Parsed, a value of three bytes can take sixty, and no other thread runs meanwhile. An object costs double."""
    return sum(data.count(mark, _LENGTH.size, end) * cost for mark, cost in ((b",", 1), (b"[", 1), (b"{", 2)))


class _SingleUseBlob:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._unspent = len(data)

    def __getitem__(self, span: slice) -> bytes:
        part = self._data[span]
        self._unspent -= len(part)
        if self._unspent < 0:
            raise BadMessage("a message uses its bytes more than once")
        return part


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise BadMessage(f"expected {kinds[0].__name__}, got {type(value).__name__}")
    return value


def _bytes(value: Any, blob: bytes) -> bytes:
    if len(_expect(value, list)) != 2:
        raise BadMessage("expected an offset and a length")
    offset, length = (_expect(number, int) for number in value)
    part = blob[offset : offset + length] if offset >= 0 else None
    if part is None or len(part) != length:
        raise BadMessage("bytes lie outside the message")
    return part


def _int(value: Any, _blob: bytes) -> int:
    if not -(2**63) <= _expect(value, int) < 2**64:
        raise BadMessage("a number does not fit in 64 bits")
    return typing.cast(int, value)


def _float(value: Any, blob: bytes) -> float:
    number = float(_int(value, blob) if type(value) is int else _expect(value, float))
    if not math.isfinite(number):
        raise BadMessage("a number is not finite")
    return number


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    scalars: dict[Any, _Decoder] = {bytes: _bytes, int: _int, float: _float}
    if kind in scalars:
        return scalars[kind]
    if kind in (str, bool):
        return lambda value, _blob: _expect(value, kind)
    if dataclasses.is_dataclass(kind):
        return _dataclass_decoder(kind)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        item = _decoder(arguments[0])
        return lambda value, blob: tuple(item(each, blob) for each in _expect(value, list))
    if origin is dict:
        item = _decoder(arguments[1])
        return lambda value, blob: {key: item(each, blob) for key, each in _expect(value, dict).items()}
    if len(arguments) == 2 and arguments[1] is type(None):
        present = _decoder(arguments[0])
        return lambda value, blob: None if value is None else present(value, blob)
    raise TypeError(f"no codec for {kind}")


def _dataclass_decoder(kind: Any) -> _Decoder:
    fields = [(name, _decoder(hint)) for name, hint in typing.get_type_hints(kind).items()]

    def decode(value: Any, blob: bytes) -> Any:
        _expect(value, dict)
        decoded = {}
        for name, field in fields:
            if name in value:
                try:
                    decoded[name] = field(value[name], blob)
                except BadMessage as error:
                    raise BadMessage(f"{kind.__name__}.{name}: {error}") from None
        try:
            return kind(**decoded)
        except (TypeError, ValueError) as error:
            raise BadMessage(f"{kind.__name__}: {error}") from None

    return decode
