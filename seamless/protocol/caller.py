"""The asking end of a framed unix socket: the daemon's link to an agent or to the tracer."""

from __future__ import annotations

import contextlib
import secrets
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from seamless.protocol import codec, framing
from seamless.protocol.errors import BadMessage, Refused, SeamlessError
from seamless.protocol.patience import Patience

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

    def call(
        self, request: object, reply: type[T], timeout_seconds: float, works: Callable[[], bool] = lambda: False
    ) -> T:
        """Time does not count while the peer `works`."""
        patience = Patience(timeout_seconds, works)
        while not self._lock.acquire(timeout=(seconds := patience.next_wait_seconds())):
            if not seconds:
                raise NoAnswer(f"{self._peer} is still busy with an earlier request")
        try:
            frame = self._exchange(request, patience)
        except (OSError, BadMessage) as error:
            self.close()
            cause = f"within {patience.allowed_seconds:.3g} s" if isinstance(error, socket.timeout) else f"({error})"
            raise NoAnswer(f"{self._peer} did not answer {cause}") from None
        finally:
            self._lock.release()
        return read_reply(frame, reply, self._peer)

    def _exchange(self, request: object, patience: Patience) -> framing.Frame:
        serial = secrets.randbits(64)
        message = framing.encode(serial, request)
        try:
            self._send(message, patience)
        except BrokenPipeError:  # The peer was restarted since the last request.
            self.close()
            self._send(message, patience)
        while data := self._patiently(socket.socket.recv, 1 << 18, patience):
            for frame in self._reader.feed(data):
                if frame.serial == serial:
                    return frame
        raise ConnectionResetError("it closed the connection")

    def _send(self, message: bytes, patience: Patience) -> None:
        rest = memoryview(message)
        while rest:
            rest = rest[self._patiently(socket.socket.send, rest, patience) :]

    def _patiently(self, action: Callable[[socket.socket, Any], T], argument: object, patience: Patience) -> T:
        while seconds := patience.next_wait_seconds():
            if self._socket is None:
                self._socket = socket.socket(socket.AF_UNIX)
                self._socket.settimeout(seconds)
                self._socket.connect(self.path)
            self._socket.settimeout(seconds)
            with contextlib.suppress(socket.timeout):
                return action(self._socket, argument)
        raise socket.timeout

    def close_unless_busy(self) -> None:
        if self._lock.acquire(blocking=False):
            self.close()
            self._lock.release()

    def close(self) -> None:
        link, self._socket = self._socket, None
        if link:
            link.close()
        self._reader.reset()
