"""Which processes need a copy."""

from seamless.guest_agent import readiness
from seamless.guest_agent.freezer import Original
from seamless.linux import ptrace
from tests.driving import eventually


def test_a_process_that_waits_for_something_else_is_known_to_after_earlier_freezes(start_gateway):
    pid = start_gateway("elsewhere").pid
    (original := Original.of(pid)).enclose()
    for _ in range(3):
        poll = eventually(lambda: readiness.current_poll(pid), 10)  # A second look could find it running.
        original.freeze()
        is_restarted = readiness.current_call(pid)[0] == ptrace.RESTART_SYSCALL
        verdicts = [readiness.may_wait_for(pid, *each) for each in (([0], poll), ([0, 3], poll), ([0], []))]
        original.thaw()
        assert verdicts == [False, True, is_restarted]
    assert is_restarted
