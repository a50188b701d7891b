"""Hold a VM awake with nothing of a park left on it, so that libvirt may migrate or save it."""

import contextlib
from collections.abc import Iterator

from seamless.orchestrator.cycle.lifecycle import Lifecycle
from seamless.protocol.errors import SeamlessError

_TIDY_SECONDS = 120


@contextlib.contextmanager
def at_rest(lifecycle: Lifecycle, reason: str) -> Iterator[None]:
    with lifecycle.keep_awake(reason):
        # A woken VM serves while its diversion and its sink are still being removed.
        if (cycle := lifecycle.cycle) and not cycle.ended.wait(_TIDY_SECONDS):
            raise SeamlessError(f"the last wake of {lifecycle.vm.name} is not tidied up; see the daemon's log")
        yield
