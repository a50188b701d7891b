"""A wake that goes wrong is reported as it is, its caller gets an answer, and nothing is given up early."""

import threading
import time

import pytest

from seamless.linux.waiting import wait_until
from seamless.orchestrator.cycle import lifecycle, resume, wake
from seamless.orchestrator.cycle.state import Course, State, Transition
from seamless.protocol.errors import Refused, RolledBack, SeamlessError
from tests.unit.world import PATIENCE_SECONDS, PAUSING


def no_more_threads(monkeypatch):
    def start(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)


@pytest.mark.parametrize("strategy", PAUSING)
def test_a_wake_needs_no_new_thread(world, monkeypatch, strategy):
    world.park(strategy)
    no_more_threads(monkeypatch)
    world.send(80)
    world.assert_all_is_undone()


def test_a_park_without_a_thread_changes_nothing(world, monkeypatch):
    no_more_threads(monkeypatch)
    with pytest.raises(SeamlessError, match="no thread can be started"):
        world.park("swap")
    assert world.lifecycle.cycle is None
    world.assert_all_is_undone()


def test_a_wake_that_raises_is_failed_and_is_tried_again(world, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError("no memory")

    world.park("swap")
    with monkeypatch.context() as broken:
        broken.setattr(wake, "resume", out_of_memory)
        with pytest.raises(SeamlessError, match="vm did not come back: no memory; the daemon keeps trying"):
            world.lifecycle.wake("a test")
        assert (world.lifecycle.cycle.course.state, world.machine.now, world.events("woke")) == ("failed", "paused", [])
    world.assert_all_is_undone()
    assert len(world.events("wake_failed")) == len(world.events("woke")) == 1


def test_a_caller_is_answered_while_libvirt_stays_away(world, monkeypatch):
    monkeypatch.setattr(resume, "_PATIENCE_SECONDS", 0.05)
    world.park("ram")
    world.on_point = lambda name: name == "libvirt.running"
    with pytest.raises(SeamlessError, match=r"did not come back: libvirt\.running failed; the daemon keeps trying"):
        world.lifecycle.wake("a test")
    with pytest.raises(Refused, match=r"libvirt\.running failed"):
        world.park("ram")
    world.on_point = lambda _: False
    world.assert_all_is_undone()


@pytest.mark.parametrize("way_out", ["seamless wake", "virsh start"])
def test_a_vm_that_cannot_be_restored_waits_for_the_operator_with_its_copies(world, way_out):
    world.park("disk")
    world.on_point = lambda name: name == "libvirt.restore"
    with pytest.raises(SeamlessError, match="its saved state is intact, so mend that and run `seamless wake vm`"):
        world.lifecycle.wake("a test")
    world.send(22)
    time.sleep(0.1)
    assert (world.points.count("libvirt.restore"), world.events("woke"), world.history.wakes) == (3, [], 0)
    world.on_point = lambda _: False
    if way_out == "virsh start":
        world.machine.now = "running"
        world.lifecycle.cycle.triggers.attention.set()
    else:
        world.lifecycle.wake("mended")
    world.assert_all_is_undone()
    assert world.events("connections_lost") == []


@pytest.mark.parametrize("state", ["stopped", "running"])
def test_a_restore_that_costs_the_saved_state_is_failed_too(world, state):
    world.park("disk")
    world.on_point = lambda name: name == "libvirt.restore" and not setattr(world.machine, "now", "stopped")
    with pytest.raises(SeamlessError, match="its saved state is gone"):
        world.lifecycle.wake("a test")
    world.machine.now = state
    world.lifecycle.wake("once more")
    assert wait_until(lambda: not world.lifecycle.cycle, PATIENCE_SECONDS)
    assert (world.events("woke"), len(world.events("stopped")), len(world.events("connections_lost"))) == ([], 1, 2)


def test_an_undo_that_keeps_failing_answers_those_who_wait_for_it(world):
    world.on_point = lambda name: name in ("park.guard.before", "switch.release")
    stuck = r"undoing the step divert fails: switch\.release failed; the daemon keeps trying"
    with pytest.raises(SeamlessError, match=stuck) as failure:
        world.park("swap")
    assert not isinstance(failure.value, RolledBack)
    with pytest.raises(SeamlessError, match=stuck), world.lifecycle.keep_awake("a backup"):
        pytest.fail("the block ran")
    world.on_point = lambda _: False
    world.assert_all_is_undone()


def test_a_park_that_hangs_answers_with_what_it_is_doing(world, monkeypatch):
    monkeypatch.setattr(lifecycle, "_PARK_SECONDS", 0.01)
    hung, over = threading.Event(), threading.Event()
    world.on_point = lambda name: name == "libvirt.paused" and (hung.set() or not over.wait())
    with pytest.raises(SeamlessError, match="vm is parking"):
        world.park("ram")
    assert hung.wait(PATIENCE_SECONDS)
    with pytest.raises(SeamlessError, match="the daemon is still pausing the VM"):
        world.park("ram")
    over.set()
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()


@pytest.mark.parametrize("point", ["wake.graft", "tracer.Export", "wake.grafted"])
def test_one_groups_error_holds_up_no_other_and_loses_nothing(world, caplog, point):
    errors = [OSError("no buffer space")] * 2

    def on_point(name):
        if name == point and errors:
            raise errors.pop()

    world.park("ram")
    world.on_point = on_point
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()
    assert (errors, world.events("connections_lost"), world.points.count(point)) == ([], [], 4)
    caplog.clear()  # These errors are unexpected ones, and so are logged with their tracebacks.


def test_a_cycle_takes_only_the_transitions_that_it_has():
    with pytest.raises(RuntimeError, match="parked cannot serve"):
        Course("vm", State.PARKED).move(Transition.SERVE)
