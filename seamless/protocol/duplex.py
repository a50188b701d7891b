"""A framed stream on which both ends ask and answer, many requests at a time."""

from __future__ import annotations

import contextlib
import itertools
import logging
import queue
import threading
import time
from typing import Any, Callable, Protocol, TypeVar

from seamless.protocol import framing
from seamless.protocol.caller import NoAnswer, read_reply
from seamless.protocol.errors import BadMessage

log = logging.getLogger(__name__)
T = TypeVar("T")
_MOST_UNANSWERED = 256


class Stream(Protocol):
    def recv(self, size: int, /) -> bytes: ...

    def sendall(self, data: bytes, /) -> None: ...


class Duplex:
    """Requests of the end that `leads` have odd serial numbers, and the other's have even ones."""

    def __init__(
        self, stream: Stream, peer: str, handlers: dict[type, Callable[[Any], object]], leads: bool, limit_bytes: int
    ) -> None:
        self._stream, self._peer, self._handlers, self._leads = stream, peer, handlers, leads
        self._reader = framing.Reader(limit_bytes)
        self._serials = itertools.count(2 + leads, 2)
        self._waiting: dict[int, queue.SimpleQueue[framing.Frame | None]] = {}
        self._outbox: queue.SimpleQueue[tuple[bytes, bool] | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_MOST_UNANSWERED)
        self.heard_at = time.monotonic()
        self.ended = threading.Event()

    def run(self) -> None:
        """Until the stream ends. To stop it, shut the stream down."""
        threading.Thread(target=self._write, name="duplex", daemon=True).start()
        try:
            while data := self._stream.recv(1 << 18):
                self.heard_at = time.monotonic()
                for frame in self._reader.feed(data):
                    self._dispatch(frame)
        except (OSError, EOFError, BadMessage) as error:
            log.warning("the link to %s failed: %s", self._peer, error)
        finally:
            self.ended.set()
            self._outbox.put(None)
            for waiter in list(self._waiting.values()):
                waiter.put(None)

    def _dispatch(self, frame: framing.Frame) -> None:
        if frame.serial % 2 == self._leads:
            if waiter := self._waiting.pop(frame.serial, None):
                waiter.put(frame)
        elif self._room.acquire(blocking=False):
            threading.Thread(target=self._answer, args=(frame,), name="duplex", daemon=True).start()
        else:
            raise BadMessage(f"it has more than {_MOST_UNANSWERED} requests under way")

    def _answer(self, frame: framing.Frame) -> None:
        self._outbox.put((framing.answer(frame, self._handlers, log.exception), True))

    def _write(self) -> None:
        """In a thread of its own, so that a link that has stalled holds no caller beyond its deadline."""
        with contextlib.suppress(OSError, EOFError):
            for data, is_answer in iter(self._outbox.get, None):
                self._stream.sendall(data)
                if is_answer:
                    self._room.release()

    def tell(self, request: object) -> None:
        """Send a request, and wait for nothing."""
        self._outbox.put((framing.encode(next(self._serials), request), False))

    def call(self, request: object, reply: type[T], timeout_seconds: float) -> T:
        serial = next(self._serials)
        waiter = self._waiting[serial] = queue.SimpleQueue()
        try:
            self._outbox.put((framing.encode(serial, request), False))
            frame = None if self.ended.is_set() else waiter.get(timeout=timeout_seconds)
        except queue.Empty:
            raise NoAnswer(f"{self._peer} did not answer within {timeout_seconds:.3g} s") from None
        finally:
            self._waiting.pop(serial, None)
        if frame is None:
            raise NoAnswer(f"the link to {self._peer} was lost")
        return read_reply(frame, reply, self._peer)
