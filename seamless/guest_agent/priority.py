"""While packets are held, the agent's work goes before the guest's own.

At a wake that matters most: setting the clock stirs up systemd and every timer that is overdue.
"""

import contextlib
import os
from collections.abc import Iterator

AGENT_PRIORITY = 2


def hurry(priority: int) -> None:
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(priority))


def relax() -> None:
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@contextlib.contextmanager
def hurrying() -> Iterator[None]:
    hurry(AGENT_PRIORITY)
    try:
        yield
    finally:
        relax()
