"""As much of D-Bus as it takes to question a systemd manager over its private socket, where there is no bus daemon."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from seamless.protocol.errors import BadMessage, SeamlessError
from seamless.protocol.patience import Patience

MOST_BYTES = 4 << 20  # of all replies together; a timer takes about a kilobyte
_ORDER = b"l" if sys.byteorder == "little" else b"B"  # The peer is on this machine, and so has the same.
_CALL, _RETURN, _ERROR, _SIGNAL = 1, 2, 3, 4
_HEADER = struct.Struct("=cBBBIII")  # byte order, kind, flags, version, size of the body, serial, size of the fields
_REPLY_SERIAL = b"\5\1u\0"
_U32, _U64, _CREDENTIALS = struct.Struct("=I"), struct.Struct("=Q"), struct.Struct("=iII")


def string(text: bytes) -> bytes:
    return _U32.pack(len(text)) + text + b"\0"


def strings(*texts: bytes) -> bytes:
    items = joined(*map(string, texts))
    return _U32.pack(len(items)) + items


def joined(*values: bytes, alignment: int = 4) -> bytes:
    return b"".join([value + bytes(-len(value) % alignment) for value in values[:-1]]) + values[-1]


class Method:
    """A call with its arguments, marshalled once for all the objects that it is made on."""

    def __init__(self, interface: bytes, member: bytes, signature: bytes, *arguments: bytes) -> None:
        types = b"\x08\1g\0%c%b\0" % (len(signature), signature)
        self._fields = joined(b"\2\1s\0" + string(interface), b"\3\1s\0" + string(member), types, alignment=8)
        self._body = joined(*arguments)

    def message(self, path: bytes, serial: int) -> bytes:
        target = b"\1\1o\0" + string(path)
        fields = target + bytes(-len(target) % 8) + self._fields
        header = _HEADER.pack(_ORDER, _CALL, 0, 1, len(self._body), serial, len(fields))
        return header + fields + bytes(-len(fields) % 8) + self._body


def structs(body: bytes, types: str, at: int = 0) -> list[list[Any]]:
    """The array at `at`, whose structs have these of the types `s`, `o`, `u` and `t`. Strings stay bytes."""
    at += -at % 4
    (size,) = _U32.unpack_from(body, at)
    at = at + 11 & -8
    end, rows = at + size, []
    while at < end:
        at += -at % 8
        row: list[Any] = []
        for kind in types:
            if kind == "t":
                at = at + 15 & -8
                row += _U64.unpack_from(body, at - 8)
            else:
                at = at + 7 & -4
                (number,) = _U32.unpack_from(body, at - 4)
                row.append(number if kind == "u" else body[at : (at := at + number + 1) - 1])
        rows.append(row)
    if at != end or end > len(body):
        raise BadMessage("an array does not have the size that it states")
    return rows


def property_of(body: bytes, name: bytes, signature: bytes) -> Any:
    """One value in the reply to `GetAll`, of the type `t`, `s` or `a(…)`.

    A search is far cheaper than a walk through all values. The key has zero bytes in it, so no string can contain it.
    """
    key = b"%b%b\0%c%b\0" % (_U32.pack(len(name)), name, len(signature), signature)
    if (at := body.find(key)) < 0:
        raise BadMessage(f"there is no property {name.decode()} of the type {signature.decode()}")
    at += len(key)
    if signature == b"t":
        return _U64.unpack_from(body, at + 7 & -8)[0]
    if signature == b"s":
        at = at + 7 & -4
        return struct.unpack_from(f"{_U32.unpack_from(body, at - 4)[0]}sx", body, at)[0]
    return structs(body, signature[2:-1].decode(), at)


class Connection:
    def __init__(self, link: socket.socket, patience: Patience) -> None:
        self._link, self._patience = link, patience
        self._unread = bytearray()
        self._serial, self._left_bytes = 0, MOST_BYTES

    def authenticate(self) -> None:
        """No call may follow before the answer: systemd can overlook a message that it reads together with BEGIN."""
        self._send(b"\0AUTH EXTERNAL %b\r\nBEGIN\r\n" % str(os.geteuid()).encode().hex().encode())
        if self._take(3) != b"OK " or not self._take(34).endswith(b"\r\n"):  # Between them is the server's ID.
            raise BadMessage("it did not accept the connection")

    def call(self, method: Method, paths: Sequence[bytes], returns: bytes) -> list[bytes]:
        """The body of each object's reply, which has the signature `returns`. All calls go out in one write."""
        serials = range(self._serial + 1, self._serial + 1 + len(paths))
        self._serial += len(paths)
        self._send(b"".join(map(method.message, paths, serials)))
        types = b"\x08\1g\0%c%b\0" % (len(returns), returns)
        return [self._reply(serial, types) for serial in serials]

    def _reply(self, serial: int, types: bytes) -> bytes:
        kind = _SIGNAL
        while kind == _SIGNAL:  # systemd tells every private connection of every change.
            order, kind, _, version, body_size, _, fields_size = _HEADER.unpack(self._take(_HEADER.size))
            start = fields_size + 7 & -8
            if order != _ORDER or version != 1 or start + body_size > self._left_bytes:
                raise BadMessage("it sent too much, or what is no D-Bus message")
            rest = self._take(start + body_size)
        self._left_bytes -= len(rest)
        fields, body = rest[:start], rest[start:]
        if kind == _ERROR:
            raise BadMessage(f"it answered with the error {body[4:-1][:200].decode(errors='replace')!r}")
        if kind != _RETURN or _REPLY_SERIAL + _U32.pack(serial) not in fields or types not in fields:
            raise BadMessage("it sent another message than the reply that was due")
        return body

    def _send(self, data: bytes) -> None:
        while data:
            data = data[self._in_time(self._link.send, data, socket.MSG_NOSIGNAL) :]

    def _take(self, size: int) -> bytes:
        while len(self._unread) < size:
            if not (more := self._in_time(self._link.recv, 1 << 16)):
                raise ConnectionError("it closed the connection")
            self._unread += more
        taken = bytes(self._unread[:size])
        del self._unread[:size]
        return taken

    def _in_time(self, operation: Any, *arguments: object) -> Any:
        while seconds := self._patience.next_wait_seconds():
            if seconds != self._link.gettimeout():  # Setting it is a system call.
                self._link.settimeout(seconds)
            with contextlib.suppress(socket.timeout):
                return operation(*arguments)
        raise TimeoutError(f"no answer within {self._patience.allowed_seconds:.3g} s")


@contextlib.contextmanager
def connect(path: Path, uid: int, patience: Patience) -> Iterator[Connection]:
    """To a socket that `uid` owns and listens on. Any failure, also in reading a reply, is a `SeamlessError`."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as link:
            _reach(link, path, uid)
            connection = Connection(link, patience)
            connection.authenticate()
            yield connection
    except (OSError, BadMessage, struct.error) as error:
        raise SeamlessError(f"systemd could not be asked at {path}: {error}") from None


def _reach(link: socket.socket, path: Path, uid: int) -> None:
    """The user may replace the socket and its folder at any time, so neither may be a link, and both are held open."""
    with contextlib.ExitStack() as opened:
        opened.callback(os.close, folder := os.open(path.parent, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY))
        opened.callback(os.close, file := os.open(path.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder))
        facts = os.fstat(file)
        if not stat.S_ISSOCK(facts.st_mode) or facts.st_uid != uid:
            raise PermissionError(f"it is no socket of user {uid}")
        link.connect(f"/proc/self/fd/{file}")
    if _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1] != uid:
        raise PermissionError(f"another user than {uid} listens there")
