"""A restore in a thread of its own, so that a freeze can be called off whatever the sink is doing."""

import threading
import time
from collections.abc import Callable

from seamless.orchestrator.sinks.sites import Site
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import Update
from seamless.service.workers import Workers
from seamless.sink.file_cache import Reader
from seamless.sink.host import Restoration

_LOOK_SECONDS = 0.02


class Restoring:
    def __init__(self, site: Site, read: Reader, workers: Workers) -> None:
        self._site, self._read, self._workers = site, read, workers
        self._waits = threading.Event()  # for an update, or no longer for anything
        self._answered, self._ended = threading.Event(), threading.Event()
        self._update: Update | None = None
        self._error: Exception | None = None
        self._is_started = self._is_called_off = False

    def start(self, job: Restoration) -> None:
        self._workers.start("restore", self._run, job)
        self._is_started = True

    def _run(self, job: Restoration) -> None:
        try:
            self._site.restore(job, self._read_unless_called_off, self._ask_for_update)
        except Exception as error:
            self._error = error
        self._ended.set()
        self._waits.set()

    def _read_unless_called_off(self, source: str, offset: int, length: int) -> bytes:
        if self._is_called_off:
            raise SeamlessError("copying it was called off")
        return self._read(source, offset, length)

    def _ask_for_update(self) -> Update:
        self._waits.set()
        self._answered.wait()
        if not self._update:
            raise SeamlessError("copying it was called off")
        return self._update

    def await_draft(self, seconds: float, proceed: Callable[[], None]) -> None:
        """Until its copies wait for their update."""
        deadline = time.monotonic() + seconds
        while not self._waits.wait(_LOOK_SECONDS):
            proceed()
            if time.monotonic() > deadline:
                raise SeamlessError(f"its copy was not ready within {seconds:g} s")
        if self._ended.is_set():
            raise self._error or SeamlessError("its copy was not brought up to date")

    def give(self, update: Update) -> None:
        self._update = update
        self._answered.set()

    def is_done_by(self, deadline: float) -> bool:
        """Whether the copies are in the sandbox. Raises what the restore raised."""
        is_done = self._ended.wait(max(0, deadline - time.monotonic()))
        if self._error:
            raise self._error
        return is_done

    def call_off(self) -> None:
        self._is_called_off = True
        self._answered.set()

    def join(self) -> None:
        """A restore that fails kills what is new in its sink, so the next one must wait for it."""
        if self._is_started:
            self._ended.wait()
