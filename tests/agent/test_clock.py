"""Setting the guest's wall clock."""

import time

import pytest

from seamless.guest_agent.requests import Requests
from seamless.protocol.guest import SetClock


@pytest.mark.parametrize(("host_is_ahead_seconds", "is_set"), [(60, True), (1, True), (-0.01, False), (-3600, True)])
def test_a_request_that_is_merely_late_does_not_put_the_clock_back(monkeypatch, host_is_ahead_seconds, is_set):
    times = []
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    monkeypatch.setattr(time, "clock_settime_ns", lambda _clock, unix_ns: times.append(unix_ns))
    Requests(keep_clock=False).handlers()[SetClock](SetClock(wanted := 10**18 + int(host_is_ahead_seconds * 1e9)))
    assert times == [wanted] * is_set
