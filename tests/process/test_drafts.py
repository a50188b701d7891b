"""A gateway serves while its draft is restored, and is frozen only to bring the copy up to date."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.driving import ask, eventually
from tests.victims import tracer_pid


@contextlib.contextmanager
def after_the_draft(host, vm):
    """The block runs while a park waits with a restored draft."""
    host.arm("park.drafted", 2)
    with ThreadPoolExecutor() as pool:
        parking = pool.submit(vm.park)
        eventually(lambda: host.fired("park.drafted"))
        yield
        parking.result()


def assert_a_write_goes_home(vm, link):
    assert ask(link, "set colour blue") == "stored"
    vm.stays_parked()
    vm.wake()
    assert ask(link, "get colour") == "blue"


def test_what_a_gateway_does_after_its_draft_is_in_its_copy(host, vm):
    vm.start_gateway("store.py", "epoll", "secret")
    link, other = vm.connect(7000), vm.connect(7000)
    assert (ask(link, "secret a"), ask(other, "ping")) == ("a", "pong")
    with after_the_draft(host, vm):
        lines = ("set colour red", "secret abc", "alarm 1000", "mute", "no-delay 1", f"handler {signal.SIGALRM:d}")
        *_, handler = (ask(link, line) for line in lines)
    lines = ("get colour", "secret", "alarm-left", "no-delay", f"handler {signal.SIGALRM:d}", "mute")
    assert [ask(link, line) for line in lines] == ["red", "4", "1000.0", "1", handler, "done"]
    assert (int(handler, 16) != 0, ask(other, "ping")) == (True, "pong")
    assert ask(link, "spoil-core") == "spoilt"
    eventually(lambda: int(ask(link, "core")) < os.cpu_count(), 3)
    assert_a_write_goes_home(vm, link)


def test_a_draft_that_is_outdated_is_taken_again(host, vm):
    vm.start_gateway("store.py", "threads")
    link = vm.connect(7000)
    with after_the_draft(host, vm):
        digest = ask(link, "grow 3")
    assert ask(link, "digest") == digest
    assert_a_write_goes_home(vm, link)


def test_a_gateway_that_outdates_every_draft_is_copied_in_one_freeze(vm):
    vm.start_gateway("store.py", "epoll", "restless", "secret")
    link = vm.connect(7000)
    *_, handler = (ask(link, line) for line in ("secret ab", "alarm 1000", f"handler {signal.SIGALRM:d}"))
    vm.park()
    lines = ("secret", "alarm-left", f"handler {signal.SIGALRM:d}", "spoil-core")
    assert [ask(link, line) for line in lines] == ["2", "1000.0", handler, "spoilt"]
    eventually(lambda: int(ask(link, "core")) < os.cpu_count(), 3)
    assert_a_write_goes_home(vm, link)


@pytest.mark.parametrize("feature", ["", "restless"])
def test_a_freeze_is_called_off_while_the_sink_still_hangs(vm, feature):
    vm.start_gateway("store.py", "epoll", feature)
    vm.policy(hold_deadline="2s")
    link, tracer = vm.connect(7000), eventually(tracer_pid)
    os.kill(tracer, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            parking = pool.submit(vm.park)
            eventually(
                lambda: vm.run("cat /run/seamless-agent/groups/*/group 2>&1 | grep -ac '\"code\"' || true") == "1"
            )
            link.settimeout(10)
            assert (ask(link, "ping"), parking.done()) == ("pong", False)
        finally:
            os.kill(tracer, signal.SIGCONT)
        parking.result()
    assert "longer than hold_deadline" in vm.gateway("python3").reason
    assert ask(link, "ping") == "pong"
