"""The agent's main loop: answer the daemon on the channel, and thaw what it abandons."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Iterator

from seamless.guest_agent import clocksource, graft, groups, login_notice, park_request, priority, user_server
from seamless.guest_agent.requests import Requests
from seamless.linux import procfs, systemd
from seamless.linux.libc import PAGE_BYTES
from seamless.protocol import framing, guest, idle
from seamless.protocol.errors import BadMessage
from seamless.protocol.guest import ABANDONED_SECONDS
from seamless.protocol.patience import STRETCH

log = logging.getLogger(__name__)
_REQUEST_LIMIT_BYTES = 1 << 31
_READ_BYTES, _MOST_PIECES = 1 << 16, 256
_STALLED_FRAME_SECONDS = 2
_TICK_SECONDS = 5
_STUCK_SECONDS = 45
# These do not show that the daemon knows of the frozen gateways. After a revert to a snapshot it does not.
_ASKED_OUTSIDE_PARKS = frozenset(kind.__name__ for kind in (guest.Hello, idle.GetUsage))
_ASKED_OF_ANY_GUEST = _ASKED_OUTSIDE_PARKS | {
    kind.__name__ for kind in (guest.Discover, guest.GetMemory, idle.GetSchedule, idle.Identify, idle.StartUpdates)
}


class _Server:
    def __init__(self, keep_clock: bool) -> None:
        requests = Requests(keep_clock)
        self._handlers, self._head_start = requests.handlers(), requests.head_start
        self._last_tick = time.monotonic()
        self._silent_seconds = 0.0
        self._daemon_is_parking = False

    def tick(self) -> None:
        """A daemon that has only stalled may still have copies with writes to bring home, so it is waited for."""
        # Only time in which the guest ran counts, even if its clock leaps over a pause.
        self._silent_seconds += min(time.monotonic() - self._last_tick, _TICK_SECONDS + 1)
        self._last_tick = time.monotonic()
        self._head_start.seconds_left()
        if self._silent_seconds > ABANDONED_SECONDS and not self._daemon_is_parking:
            self._silent_seconds = 0
            if groups.frozen_groups():
                log.error("the host has left server processes stopped for %d s: letting them go on", ABANDONED_SECONDS)
            priority.relax()
            graft.finish()
            clocksource.return_to_tsc()

    def feed_watchdog(self, interval_seconds: float) -> None:
        """From a thread, because one request may take longer than the watchdog's period."""
        while True:
            since_tick = time.monotonic() - self._last_tick
            if since_tick < _STUCK_SECONDS or (since_tick < _STUCK_SECONDS * STRETCH and _is_at_work()):
                systemd.notify("WATCHDOG=1")
            time.sleep(interval_seconds)

    def converse(self, channel: int) -> None:
        """Until the daemon hangs up."""
        try:
            self._converse(channel)
        finally:
            self._daemon_is_parking = False

    def _converse(self, channel: int) -> None:
        reader = framing.Reader(_REQUEST_LIMIT_BYTES)
        while True:
            self.tick()
            patience = self._head_start.seconds_left() or _TICK_SECONDS
            if not select.select([channel], [], [], _STALLED_FRAME_SECONDS if reader.mid_frame else patience)[0]:
                reader.reset()
                continue
            data = _read_all(channel)
            if not data:
                return
            for frame in reader.feed(data):
                _write(channel, framing.answer(frame, self._handlers, log.exception))
                if frame.kind not in _ASKED_OF_ANY_GUEST:
                    self._last_tick, self._silent_seconds = time.monotonic(), 0
                    self._daemon_is_parking = frame.kind != guest.Finish.__name__
                elif frame.kind in _ASKED_OUTSIDE_PARKS:
                    self._daemon_is_parking = False


def _is_at_work() -> bool:
    """Of the main thread, and of the programs that it waits for."""
    pid, *descendants = procfs.family(os.getpid())
    return procfs.thread_is_at_work(pid) or procfs.is_at_work(descendants)


def _read_all(channel: int) -> bytes:
    """A serial port gives one page at a time."""
    pieces = [os.read(channel, _READ_BYTES)]
    with contextlib.suppress(BlockingIOError):
        while len(pieces[-1]) == PAGE_BYTES and len(pieces) < _MOST_PIECES:
            pieces.append(os.read(channel, _READ_BYTES))
    return b"".join(pieces)


def _write(channel: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(channel, rest) :]
        except BlockingIOError:
            if not select.select([], [channel], [], _TICK_SECONDS)[1]:
                raise BrokenPipeError("the daemon stopped reading") from None


def _channels(path: str) -> Iterator[int | None]:
    """Each connection's descriptor, and None now and then while there is none.

    A path that ends in .sock is a unix socket to listen on, for a guest that is a container and has no serial port.
    """
    if path.endswith(".sock"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        listener = socket.create_server(path, family=socket.AF_UNIX)
        while True:
            yield listener.accept()[0].detach() if select.select([listener], [], [], _TICK_SECONDS)[0] else None
    while True:
        try:
            yield os.open(path, os.O_RDWR)
        except OSError:  # The channel is not plugged in yet.
            yield None
        time.sleep(0.25)  # A port gives no event when the host connects.


def serve(channel: str, keep_clock: bool) -> None:
    logging.basicConfig(format="%(message)s")
    server = _Server(keep_clock)
    park_request.take_requests()
    graft.recover()
    user_server.start()
    login_notice.post()
    # A full collection would touch every object's page, and on the wake path most of those are in the host's swap.
    gc.freeze()
    systemd.notify("READY=1")
    if interval_seconds := systemd.watchdog_interval_seconds():
        threading.Thread(target=server.feed_watchdog, args=(interval_seconds,), daemon=True).start()
    for descriptor in _channels(channel):
        server.tick()
        if descriptor is not None:
            try:
                os.set_blocking(descriptor, False)
                server.converse(descriptor)
            except (OSError, BadMessage) as error:
                log.warning("the channel failed: %s", error)
            finally:
                os.close(descriptor)
