"""The asking end of a framed unix socket: the daemon's link to an agent or to the tracer."""

from __future__ import annotations

import secrets
import socket
import threading
import time
from typing import TypeVar

from seamless.protocol import codec, framing
from seamless.protocol.errors import BadMessage, Refused, SeamlessError

T = TypeVar("T")
_FAILURE_CHARACTERS = 1000


class NoAnswer(SeamlessError):
    """The request may or may not have been carried out."""


def read_reply(frame: framing.Frame, reply: type[T], peer: str) -> T:
    if frame.kind == framing.Failure.__name__:
        failure = codec.unpack(framing.Failure, frame.body)
        raise (Refused if failure.refused else SeamlessError)(failure.message[:_FAILURE_CHARACTERS])
    if frame.kind != reply.__name__:
        raise BadMessage(f"{peer} sent {frame.kind!r} where {reply.__name__} was due")
    return codec.unpack(reply, frame.body)


class Caller:
    """Connects when first used, and again after a failure. One request is under way at a time."""

    def __init__(self, path: str, peer: str, limit_bytes: int) -> None:
        self.path = path
        self._peer = peer
        self._reader = framing.Reader(limit_bytes)
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()

    def call(self, request: object, reply: type[T], timeout_seconds: float) -> T:
        deadline = time.monotonic() + timeout_seconds
        if not self._lock.acquire(timeout=timeout_seconds):
            raise NoAnswer(f"{self._peer} is still busy with an earlier request")
        try:
            frame = self._exchange(request, deadline)
        except (OSError, BadMessage) as error:
            self.close()
            cause = f"within {timeout_seconds:.3g} s" if isinstance(error, socket.timeout) else f"({error})"
            raise NoAnswer(f"{self._peer} did not answer {cause}") from None
        finally:
            self._lock.release()
        return read_reply(frame, reply, self._peer)

    def _exchange(self, request: object, deadline: float) -> framing.Frame:
        def link() -> socket.socket:
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                raise socket.timeout
            if self._socket is None:
                self._socket = socket.socket(socket.AF_UNIX)
                self._socket.settimeout(remaining)
                self._socket.connect(self.path)
            self._socket.settimeout(remaining)
            return self._socket

        serial = secrets.randbits(64)
        message = framing.encode(serial, request)
        try:
            link().sendall(message)
        except BrokenPipeError:  # The peer was restarted since the last request.
            self.close()
            link().sendall(message)
        while data := link().recv(1 << 18):
            for frame in self._reader.feed(data):
                if frame.serial == serial:
                    return frame
        raise ConnectionResetError("it closed the connection")

    def close_unless_busy(self) -> None:
        if self._lock.acquire(blocking=False):
            self.close()
            self._lock.release()

    def close(self) -> None:
        link, self._socket = self._socket, None
        if link:
            link.close()
        self._reader.reset()
