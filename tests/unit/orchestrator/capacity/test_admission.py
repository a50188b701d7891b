"""How parks and wakes share the host."""

import threading

import pytest

from seamless.config.settings import DaemonSettings
from seamless.orchestrator.capacity import admission
from seamless.orchestrator.capacity.admission import Admission
from seamless.protocol.errors import Refused
from seamless.service.workers import Workers


def crowded(available_bytes, parked):
    """Each park frees 100 bytes, and a wake must leave 50."""

    def park(name, _reason):
        if name == "inhibited":
            raise Refused("the guest inhibits parking")
        parked.append(name)

    settings = DaemonSettings(memory_reserve_bytes=50, max_concurrent_parks=2)
    idlest = ["inhibited", "a", "b", "c"]
    return Admission(lambda: settings, lambda: available_bytes + 100 * len(parked), lambda: idlest, park, Workers())


@pytest.mark.parametrize(("needed_bytes", "expected"), [(50, ""), (51, "a"), (250, "ab"), (9000, "abc")])
def test_the_idlest_are_parked_before_a_wake_until_it_fits(needed_bytes, expected):
    parked = []
    with crowded(100, parked).waking("vm", needed_bytes):
        assert parked == list(expected)


def test_wakes_that_need_no_room_leave_no_promises_behind(monkeypatch):
    monkeypatch.setattr(admission, "FAULTING_IN_SECONDS", 0)
    host = crowded(100, [])
    for _ in range(10):
        with host.waking("vm", 0):
            assert len(host._promises) == 1


def test_memory_is_promised_to_one_wake_at_a_time():
    parked = []
    host = crowded(150, parked)
    with host.waking("vm", 80), host.waking("other", 80):
        assert parked == ["a"]


def test_a_park_over_the_limit_waits_and_can_be_called_off():
    def called_off():
        raise InterruptedError

    host = crowded(0, [])
    for _ in range(2):
        with host.parking(called_off), host.parking(called_off), pytest.raises(InterruptedError):
            host.parking(called_off).__enter__()


def test_a_park_yields_until_the_wake_is_over(monkeypatch):
    monkeypatch.setattr(admission, "_MOST_YIELD_SECONDS", 600)
    host = crowded(0, [])
    park = threading.Thread(target=host.yield_to_wakes, daemon=True)
    with host.waking("vm", 0):
        park.start()
        park.join(0.05)
        assert park.is_alive()
    park.join(60)
    assert not park.is_alive()


def test_a_wake_that_fails_leaves_no_claim():
    parked = []
    host = crowded(150, parked)
    with pytest.raises(Refused), host.waking("vm", 80):
        raise Refused
    with host.waking("vm", 80):
        assert parked == []


def test_others_still_yield_between_a_handshake_and_its_wake(monkeypatch):
    monkeypatch.setattr(admission, "_HANDSHAKE_SECONDS", 600)
    host, looks = crowded(0, []), []
    with host.hurrying():
        pass
    host.yield_to_wakes(lambda: looks.append(True) or len(looks) == 3)
    assert len(looks) == 3


def test_a_park_that_waits_in_line_and_yields_holds_up_no_wake():
    host, ended = crowded(0, []), []

    def wake():
        with host.waking("vm", 0):
            pass

    def proceed():
        (thread := threading.Thread(target=wake, daemon=True)).start()
        thread.join(10)
        ended.append(not thread.is_alive())
        raise InterruptedError

    with host.parking(bool), host.parking(bool), pytest.raises(InterruptedError):
        host.parking(proceed).__enter__()
    assert ended == [True]
