"""The daemon's end of one API connection: JSON lines, with every wait bounded."""

import json
import select
import socket
import threading
import time
from contextlib import suppress

from seamless.protocol.codec import to_plain
from seamless.protocol.errors import BadMessage

MAX_REQUEST_BYTES = 64 * 1024


def encode_line(key: str, value: object) -> bytes:
    return json.dumps({key: to_plain(value)}, separators=(",", ":")).encode() + b"\n"


class ClientGone(Exception):
    """The client hung up or stopped reading. Not an `OSError`, so that the service's own are told apart from it."""


class Connection:
    def __init__(self, peer: socket.socket, timeout_seconds: float) -> None:
        self._peer = peer
        self._timeout_seconds = timeout_seconds
        self._lock = threading.Lock()
        self._unsent = b""  # the rest of an offered line
        self._offers_welcome = True

    def read_line(self) -> bytes:
        deadline = time.monotonic() + self._timeout_seconds
        data = b""
        while b"\n" not in data and len(data) <= MAX_REQUEST_BYTES:
            remaining = deadline - time.monotonic()
            if remaining <= 0 or not self._poll(select.POLLIN, remaining):
                raise BadMessage(f"no whole request came within {self._timeout_seconds:g} s; end it with a newline")
            try:
                part = self._peer.recv(MAX_REQUEST_BYTES)
            except OSError as error:
                raise ClientGone from error
            if not part:
                break
            data += part
        line = data.partition(b"\n")[0]
        if len(line) > MAX_REQUEST_BYTES:
            raise BadMessage(f"a request may have at most {MAX_REQUEST_BYTES} bytes")
        return line

    def offer(self, key: str, value: object) -> None:
        """Send a line if the client keeps up, else drop it. Any thread may call this; it never waits or raises."""
        with self._lock, suppress(OSError):
            if not self._offers_welcome:
                return
            line = self._unsent or encode_line(key, value)
            self._unsent = line[self._peer.send(line, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]

    def send(self, key: str, value: object) -> None:
        """Send a line, and end the offers."""
        with self._lock:
            self._offers_welcome = False
            unsent, self._unsent = self._unsent, b""
        try:
            self._peer.settimeout(self._timeout_seconds)
            self._peer.sendall(unsent + encode_line(key, value), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise ClientGone from error

    def hung_up(self, wait_seconds: float | None = 0) -> bool:
        """A client that has only shut down its sending side, as socat does, still listens."""
        return self._poll(select.POLLHUP, wait_seconds)

    def _poll(self, events: int, seconds: float | None) -> bool:
        poller = select.poll()
        poller.register(self._peer, events)
        return bool(poller.poll(None if seconds is None else seconds * 1000))
