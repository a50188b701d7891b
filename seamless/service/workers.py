"""The one owner of a service's threads."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from seamless.protocol.errors import SeamlessError

log = logging.getLogger(__name__)
T = TypeVar("T")


class NoThread(SeamlessError):
    """The host is out of memory, or the service is at its limit of tasks."""


class Workers:
    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._loops: list[threading.Thread] = []

    def start(self, name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
        """A task that ends by itself, or with the process. Raises `NoThread`."""
        thread = threading.Thread(target=work, args=arguments, name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise NoThread(f"no thread can be started ({error}); free some memory, or raise TasksMax") from error
        return thread

    def run(self, name: str, loop: Callable[[], object]) -> None:
        """A loop that ends when it is told to, and that `stop` waits for."""
        self._loops.append(self.start(name, loop))

    def every(self, name: str, seconds: float, work: Callable[[], object]) -> None:
        """Now, and then after each pause, until `stop`. A failure is logged, and the next round comes all the same."""

        def loop() -> None:
            while not self.stopping.is_set():
                try:
                    work()
                except Exception:
                    log.exception("unexpected failure in the %s", name)
                self.stopping.wait(seconds)

        self.run(name, loop)

    def ahead(self, name: str, work: Callable[[], T]) -> Callable[[], T]:
        """Begin the work now, and return what waits for its result. Without a thread, that does the work itself."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        try:
            self.start(name, run)
        except NoThread:
            return work
        return result.result

    def stop(self, patience_seconds: float = 2) -> None:
        """End the loops. One that hangs in a call is left to end with the process."""
        self.stopping.set()
        deadline = time.monotonic() + patience_seconds
        for thread in self._loops:
            thread.join(max(0, deadline - time.monotonic()))
