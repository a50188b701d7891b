"""Callers and alarms, while a VM is trimmed or goes on to disk."""

import contextlib
import time

import pytest

from seamless.config.settings import VmSettings
from seamless.linux.waiting import wait_until
from seamless.network.frames import RST, SYN
from seamless.orchestrator.capacity import admission as admission_module
from seamless.orchestrator.cycle import parked_monitor
from seamless.orchestrator.cycle.deepen import deepen
from seamless.orchestrator.cycle.state import State
from seamless.swap_suspend.working_set import WorkingSet
from tests.unit.samples import tcp
from tests.unit.world import PATIENCE_SECONDS


def call_during_trims(world, monkeypatch, callers, then):
    """Returns the number of the trim that each caller's first packet arrived in, if it came before that trim ended."""
    trims, answered_in, to_vm = [], [], world.nic.to_vm

    def send(**segment):
        frame = tcp(80, seq=0, peer_port=40000 + len(trims), **segment)
        world.lifecycle.cycle.traffic.gate.from_network(world.nic, frame)

    def keep(_self, _pid, _most_pages, _empty, _has_room, proceed):
        trims.append("begun")
        if len(trims) <= callers:
            send(flags=SYN)
        proceed()
        trims[-1] = "ended"

    def receive(frame):
        to_vm(frame)
        if trims and trims[-1] == "begun" and len(trims) not in answered_in:
            answered_in.append(len(trims))
            world.lifecycle.cycle.host.workers.start("caller", lambda: send(**then))

    monkeypatch.setattr(WorkingSet, "keep", keep)
    monkeypatch.setattr(world.nic, "to_vm", receive)
    return answered_in


@pytest.mark.parametrize(("callers", "answered"), [(1, [1]), (9, [1, 2])])
def test_the_first_callers_go_before_the_trim_and_cannot_starve_it(world, monkeypatch, callers, answered):
    answered_in = call_during_trims(world, monkeypatch, callers, {"flags": RST})
    world.park("swap")
    assert answered_in == answered
    assert (world.lifecycle.cycle.course.state, world.events("turned_round")) == (State.PARKED, [])
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()


def test_a_request_during_the_trim_gets_a_whole_wake(world, monkeypatch):
    answered_in = call_during_trims(world, monkeypatch, 1, {"payload": b"GET /"})
    world.park("swap")
    world.assert_all_is_undone()
    assert (answered_in, world.history.wakes, world.events("turned_round")) == ([1], 1, [])


def test_a_caller_does_not_wait_for_the_wakes_of_other_vms(world, monkeypatch):
    monkeypatch.setattr(admission_module, "_MOST_YIELD_SECONDS", 10 * PATIENCE_SECONDS)
    world.lifecycle.park(VmSettings(strategy="swap", copies="off"), "a test", lambda *_: None)
    cycle = world.lifecycle.cycle
    with cycle.host.admission.hurrying():
        cycle.log.update(rest_since=time.time() - 9000)
        parked_monitor.look_at(cycle)
        time.sleep(0.05)
        assert not cycle.log.record.keeps_least
        cycle.triggers.need_upkeep("a test")
        assert wait_until(lambda: cycle.ran_seconds, PATIENCE_SECONDS)
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()


@pytest.mark.parametrize("work", ["a second trim", "going to disk"])
@pytest.mark.parametrize("cause", ["a backup", "somebody else resumed it"])
def test_an_alarm_is_kept_and_a_resume_noticed_while_a_parked_vm_waits_in_line(world, work, cause):
    world.park("swap")
    cycle, admission = world.lifecycle.cycle, world.lifecycle.cycle.host.admission
    with contextlib.ExitStack() as other_parks:
        for _ in range(cycle.host.settings.max_concurrent_parks):
            other_parks.enter_context(admission.parking(bool))
        waits, parking = [], admission.parking
        admission.parking = lambda proceed: waits.append(proceed) or parking(proceed)
        if work == "a second trim":
            cycle.log.update(rest_since=time.time() - 9000)
        else:
            world.settings = VmSettings(disk_after_seconds=0.01)
        parked_monitor.look_at(cycle)
        assert wait_until(lambda: waits, PATIENCE_SECONDS)
        if cause == "a backup":
            cycle.log.update(alarm_at=time.time(), alarm_cause=cause, alarm_for_work=False)
        else:
            world.machine.now, world.machine.revision = "running", lambda: 1
        world.assert_all_is_undone()
    assert world.history.last_wake.cause == cause


@pytest.mark.parametrize(("for_work", "lead_seconds"), [(True, 30), (False, 0)])
def test_going_on_to_disk_brings_the_alarm_for_work_forward(world, for_work, lead_seconds):
    world.park("swap")
    cycle, alarm_at = world.lifecycle.cycle, time.time() + 3600
    cycle.log.update(alarm_at=alarm_at, alarm_cause="a backup", alarm_for_work=for_work)
    cycle.triggers.have_done(lambda: deepen(cycle, "a test"))
    assert (world.machine.now, cycle.log.record.alarm_at) == ("saved", alarm_at - lead_seconds)
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()
