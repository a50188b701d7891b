"""The thread that reads a parked VM's taps and feeds its gate."""

import logging
import os
import select
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)
_FRAME_BYTES = 65600
_FRAMES_PER_TURN = 32


class Pump:
    def __init__(self, name: str) -> None:
        self._poll = select.epoll()
        self._consumers: dict[int, Callable[[bytes], None]] = {}
        self._stop = os.eventfd(0)
        self._poll.register(self._stop, select.EPOLLIN)
        self._last_frame = 0.0
        self._working = False
        self._thread = threading.Thread(target=self._run, name=f"gate of {name}", daemon=True)
        self._thread.start()

    def add(self, tap: int, consumer: Callable[[bytes], None]) -> None:
        self._consumers[tap] = consumer
        self._poll.register(tap, select.EPOLLIN)

    def _run(self) -> None:
        while True:
            ready = [tap for tap, _ in self._poll.poll()]
            self._working = True
            for tap in set(ready) - {self._stop}:
                try:
                    for _ in range(_FRAMES_PER_TURN):
                        self._consumers[tap](os.read(tap, _FRAME_BYTES))
                except (BlockingIOError, ConnectionRefusedError):  # The second is a tunnel whose far end is closed.
                    pass
                except OSError:  # The device was deleted.
                    self._poll.unregister(tap)
                except Exception:
                    log.exception("the gate failed on a frame")
                self._last_frame = time.monotonic()
            self._working = False
            if self._stop in ready:
                return

    def drain(self, quiet_seconds: float, most_seconds: float) -> None:
        """Wait for frames that were under way when the diversion ended."""
        start = time.monotonic()
        # On a busy host the thread may not have run at all, so silence alone proves nothing.
        while self._working or self._poll.poll(0) or time.monotonic() - max(start, self._last_frame) < quiet_seconds:
            if time.monotonic() - start > most_seconds:
                return
            time.sleep(quiet_seconds / 4)

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        self._poll.close()
        os.close(self._stop)
