"""The tracer's halt, on an ordinary process that is killed in the middle of it."""

import os
import signal
from types import SimpleNamespace

import pytest

from seamless.linux import procfs, ptrace
from seamless.sink.copy import Copy


@pytest.mark.timeout(20)
def test_a_copy_that_is_killed_with_a_thread_halted_does_not_hang_the_tracer(start_gateway):
    leader, other = procfs.threads(start_gateway("threads").pid)
    for tid in (leader, other):
        ptrace.seize_stopped(tid, 0)
    copy = Copy.__new__(Copy)
    copy.restored, copy._running, copy._halted = SimpleNamespace(pid=leader), {leader}, {other: None}
    os.kill(leader, signal.SIGKILL)
    copy.halt()
    assert (copy.ended, procfs.start_time(leader)) == (True, 0)
