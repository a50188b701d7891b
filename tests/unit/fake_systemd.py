"""A systemd manager's private socket, as far as timers go. It shares no code with the client that it tests."""

import contextlib
import os
import re
import socket
import struct
import threading
from dataclasses import dataclass
from pathlib import Path

NEVER = 2**64 - 1
RETURN, ERROR, SIGNAL = 2, 3, 4
ACCEPTED = b"OK " + b"0" * 32 + b"\r\n"


@dataclass(frozen=True)
class FakeTimer:
    """Its times are microseconds."""

    name: str
    state: str = "waiting"
    calendar: int = 0
    monotonic: int = 0
    last_trigger: int = 0
    triggers: tuple[tuple[str, int, int], ...] = ()

    def row(self) -> tuple:
        return (self.name, "A job", "loaded", "active", self.state, "", f"/unit/{self.name}", 0, "", "/")

    def properties(self) -> list:
        waits = self.state == "waiting"
        return [
            ("Unit", ("s", self.name.replace(".timer", ".service"))),
            ("TimersMonotonic", (["stt"], self.triggers)),
            ("TimersCalendar", (["sst"], [("OnCalendar", "Unit", 1)])),
            ("NextElapseUSecRealtime", ("t", self.calendar if waits else NEVER)),
            ("NextElapseUSecMonotonic", ("t", self.monotonic if waits else NEVER)),
            ("LastTriggerUSec", ("t", 1)),
            ("LastTriggerUSecMonotonic", ("t", self.last_trigger)),
        ]


def signature(kind: str | list[str]) -> str:
    """A list stands for an array of structs with those types."""
    return kind if isinstance(kind, str) else "a{sv}" if kind == ["sv"] else f"a({kind[0]})"


def put(data: bytearray, kind: str | list[str], value) -> bytearray:
    def align(size: int) -> int:
        data.extend(bytes(-len(data) % size))
        return len(data)

    if isinstance(kind, list):
        size_at = align(4)
        data += bytes(4)
        start = align(8)
        for row in value:
            align(8)
            for each in zip(kind[0], row, strict=True):
                put(data, *each)
        struct.pack_into("I", data, size_at, len(data) - start)
    elif kind == "v":
        put(put(data, "g", signature(value[0])), *value)
    elif kind in "sog":
        put(data, "y" if kind == "g" else "u", len(value.encode())).extend(value.encode() + b"\0")
    else:
        code = {"y": "B", "u": "I", "t": "Q"}[kind]
        align(struct.calcsize(code))
        data += struct.pack(code, value)
    return data


def message(message_kind: int, answers: int, kind: str | list[str], value) -> bytes:
    body = put(bytearray(), kind, value)
    header = bytearray(struct.pack("=cBBBII", b"l", message_kind, 1, 1, len(body), 1))
    put(header, ["yv"], [(5, ("u", answers)), (8, ("g", signature(kind)))])
    return bytes(header + bytes(-len(header) % 8) + body)


class FakeSystemd(contextlib.AbstractContextManager):
    def __init__(self, path: Path) -> None:
        self.timers: list[FakeTimer] = []
        self.greeting = ACCEPTED
        self.list_reply = lambda serial, rows: message(RETURN, serial, ["ssssssouso"], rows)
        self.timer_reply = lambda serial, properties: message(RETURN, serial, ["sv"], properties)  # None hangs up.
        self.connections = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        folder = os.open(path.parent, os.O_PATH)  # The whole path may be too long for an address.
        self._listener.bind(f"/proc/self/fd/{folder}/{path.name}")
        os.close(folder)
        self._listener.listen()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link, _ = self._listener.accept()
                self.connections += 1
                with contextlib.suppress(ConnectionError), link:
                    self._answer(link)

    def _answer(self, link: socket.socket) -> None:
        if not link.recv(4096).endswith(b"\r\nBEGIN\r\n"):  # systemd can overlook a message that follows it.
            return
        link.sendall(self.greeting)
        while header := link.recv(16, socket.MSG_WAITALL):
            body_size, serial, fields_size = struct.unpack("4xIII", header)
            call = link.recv(-(-fields_size // 8) * 8 + body_size, socket.MSG_WAITALL)
            if b"ListUnitsByPatterns\0" in call:
                reply = self.list_reply(serial, [each.row() for each in self.timers if each.state.encode() in call])
            else:
                name = re.search(b"/unit/([^\0]*)", call)[1].decode()
                reply = self.timer_reply(serial, next(each for each in self.timers if each.name == name).properties())
            if reply is None:
                return
            link.sendall(message(SIGNAL, serial, "s", "news") + reply)
