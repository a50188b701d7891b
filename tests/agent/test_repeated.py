"""Requests that the daemon sends again, because their answers were late."""

from seamless.guest_agent import hooks, schedule
from seamless.protocol.guest import BeforePark, Finish
from tests.driving import eventually


def test_a_repeated_finish_counts_the_park_and_runs_the_hooks_once(start_gateway, tell, monkeypatch):
    hooked, slept = [], []
    monkeypatch.setattr(hooks, "after_wake", lambda: hooked.append(True))
    monkeypatch.setattr(schedule, "catch_up", lambda seconds, _for_work: slept.append(seconds))
    for seconds in (60.0, 5.0):
        tell(BeforePark())
        tell(Finish(seconds))
        tell(Finish(seconds + 10))
    eventually(lambda: 5.0 in slept and 60.0 in slept)
    assert (sorted(slept), len(hooked)) == ([5.0, 60.0], 2)
