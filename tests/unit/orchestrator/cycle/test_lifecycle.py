"""The lifecycle under concurrent requests, traffic and faults."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from seamless.linux import procfs
from seamless.linux.waiting import wait_until
from seamless.orchestrator.cycle import chores, parked_monitor, strategies
from seamless.orchestrator.cycle import cycle as cycle_module
from seamless.orchestrator.cycle.cycle import Vm
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.cycle.steps import copy
from seamless.orchestrator.guest import agent
from seamless.protocol import guest
from seamless.protocol.api import STRATEGIES
from seamless.protocol.errors import Refused, RolledBack
from seamless.swap_suspend import working_set
from seamless.swap_suspend.cap import Cap
from seamless.swap_suspend.working_set import WorkingSet
from tests.driving import eventually
from tests.unit import world as world_module
from tests.unit.world import PATIENCE_SECONDS, PAUSING, PlainGuest


@pytest.mark.parametrize("strategy", PAUSING)
def test_a_keepalive_goes_to_the_copy_and_a_new_connection_wakes_the_vm(world, strategy):
    world.park(strategy)
    world.send(22)
    assert world.machine.now == ("saved" if strategy == "disk" else "paused")
    assert (list(world.tracer.copies.values()), world.delivered) == (["running"] * 2, [1])
    assert wait_until(lambda: world.nic.is_filtered, PATIENCE_SECONDS)
    world.send(80)
    world.assert_all_is_undone()
    assert (world.history.wakes, world.history.last_wake.kind) == (1, "traffic")


@pytest.mark.parametrize(("cause", "drafts"), [("outdated", 4), ("old agent", 0), ("old sink server", 0)])
def test_without_a_draft_that_fits_a_group_is_checkpointed_in_one_freeze(world, monkeypatch, cause, drafts):
    world.agent.outdates_drafts = cause == "outdated"
    world.site.takes_drafts = lambda: cause != "old sink server"
    monkeypatch.setattr(world_module, "INVENTORY", replace(world_module.INVENTORY, makes_drafts=cause != "old agent"))
    world.park("swap")
    asked = Counter(world.points)
    assert (asked["agent.Draft"], asked["agent.Checkpoint"], asked["agent.WarmUp"]) == (drafts, 2, cause == "old agent")
    assert (list(world.tracer.copies.values()), world.events("guarded")) == (["running"] * 2, [])
    world.send(80)
    world.assert_all_is_undone()
    assert world.points.count("tracer.Export") == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("trouble", ["failure", "traffic"])
def test_trouble_at_each_point_of_a_cycle_leaves_nothing_behind(world, strategy, trouble):
    def go_round():
        with contextlib.suppress(Refused, RolledBack):
            world.park(strategy)
        world.lifecycle.wake("a test")
        world.assert_all_is_undone()

    go_round()
    for troubled in range(len(world.points)):
        passed = itertools.count()

        def on_point(_name, passed=passed, troubled=troubled):
            if next(passed) == troubled:
                world.send(22)
                if trouble == "failure":
                    return True
                world.send(80)
            return False

        world.on_point = on_point
        go_round()


@pytest.mark.parametrize(("tables_mib", "kept_mib"), [(2, 51), (14, 61)])
def test_a_large_guests_page_tables_leave_its_wake_as_much_room(world, monkeypatch, tables_mib, kept_mib):
    read, fields = [], procfs.fields
    monkeypatch.setattr(procfs, "fields", lambda path: fields(path) | {"VmPTE": f"{tables_mib << 10} kB"})
    mapped = list(range(0, 80 << 20, 4096))
    monkeypatch.setattr(working_set, "mapped_pages", lambda _: list(mapped))
    monkeypatch.setattr(Cap, "squeeze_to_pages", lambda *_: mapped.clear())
    monkeypatch.setattr(working_set, "map_pages", lambda *_: None)
    monkeypatch.setattr(working_set, "read_back", lambda _, vectors: read.extend(sum(each[1::2]) for each in vectors))
    monkeypatch.setattr(Cap, "charged_bytes", lambda _: sum(read))
    world.park("swap")
    assert sum(read) >> 20 == kept_mib
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()


@pytest.mark.parametrize(("client", "weight"), [(True, "10000"), (False, "100")])
def test_a_vm_goes_first_only_while_a_client_waits_for_it(world, client, weight):
    world.park("swap")
    seen = {}
    world.on_point = lambda name: seen.update({name: world.weight.read_text()})
    world.send(80) if client else world.lifecycle.wake("a test")
    world.assert_all_is_undone()
    assert (seen["libvirt.running"], seen["agent.Finish"]) == (weight, "100")


@pytest.mark.parametrize("cause", ["the container for its copies ended", "a backup"])
def test_what_gives_no_event_is_found_on_the_rounds(world, monkeypatch, cause):
    world.park("swap")
    cycle, asleep = world.lifecycle.cycle, threading.Event()
    monkeypatch.setattr(chores, "tend", lambda _: asleep.set() or threading.TIMEOUT_MAX)
    cycle.triggers.attention.set()
    assert asleep.wait(PATIENCE_SECONDS)
    time.sleep(0.05)
    if cause == "a backup":
        cycle.log.update(alarm_at=time.time(), alarm_cause=cause, alarm_for_work=False)
    else:
        world.site.trouble = lambda _: cause
    parked_monitor.look_at(cycle)
    world.assert_all_is_undone()
    assert world.history.last_wake.cause == cause


def test_a_squeezed_vm_runs_on_with_nothing_around_it_and_can_be_paused_from_there(world):
    world.park("squeeze")
    world.send(80)
    assert (world.machine.now, world.site.running, world.delivered) == ("running", set(), [1])
    assert [point for point in world.points if point.startswith("agent.")] == []
    world.park("swap")
    assert (world.machine.now, world.history.wakes, world.events("woke")) == ("paused", 0, [])
    world.park("squeeze")
    assert (world.machine.now, world.site.running) == ("running", set())
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()


def test_a_round_keeps_the_rehearsal_until_it_ends(world, monkeypatch):
    monkeypatch.setattr(WorkingSet, "is_rehearsed", True)
    for _ in range(3):
        world.park("swap")
        cycle = world.lifecycle.cycle
        cycle.triggers.wake_for("upkeep", "a test")
        cycle.course.wait(lambda cycle=cycle: cycle.course.state is State.ENDED, PATIENCE_SECONDS)
    assert world.points.count("agent.Rehearse") == 1
    world.lifecycle.end_round()
    world.park("swap")
    assert world.points.count("agent.Rehearse") == 2
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()


def test_a_vm_that_has_slept_for_an_hour_is_trimmed_once_more_to_less(world, monkeypatch):
    limits = []
    monkeypatch.setattr(WorkingSet, "keep", lambda _self, _pid, most_pages, *_: limits.append(most_pages))
    world.park("swap")
    cycle = world.lifecycle.cycle
    for seconds, trims in ((3500, 1), (3700, 2), (9000, 2)):
        cycle.log.update(rest_since=time.time() - seconds)
        parked_monitor.look_at(cycle)
        for _ in range(2):  # The second errand follows whatever the first has roused the VM's thread to.
            cycle.triggers.have_done(lambda: None)
            time.sleep(0.05)
        eventually(lambda trims=trims: len(limits) == trims)
    assert limits[1] < limits[0] * 0.4
    assert cycle.course.state is State.PARKED
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()


def test_every_strategy_that_can_be_named_exists():
    assert tuple(strategies.STRATEGIES) == (*STRATEGIES, strategies.UPGRADE_NAME)


@pytest.mark.parametrize(("strategy", "makes_room"), [("swap", True), ("disk", True), ("ram", False)])
def test_room_is_made_only_for_a_vm_that_gave_its_memory_up(world, monkeypatch, strategy, makes_room):
    monkeypatch.setattr(Cap, "own_bytes", lambda _: 100 << 20)
    world.park(strategy)
    world.available_bytes = 0
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()
    assert bool(world.displaced) == makes_room


@pytest.mark.parametrize("strategy", PAUSING)
def test_steps_that_a_guest_cannot_do_are_left_out(world, monkeypatch, strategy):
    monkeypatch.setattr(Vm, "guest", lambda _, hardware, *__, **___: PlainGuest(hardware))
    world.park(strategy)
    assert {"sink", "copy"}.isdisjoint(world.history.park_phases)
    world.send(80)
    world.assert_all_is_undone()
    assert (world.history.wakes, [point for point in world.points if point.startswith("agent.")]) == (1, [])


def test_a_vm_is_kept_awake_only_once_its_park_is_undone(world):
    world.park("swap")
    world.on_point = lambda name: name == "switch.release" and time.sleep(0.1)
    with world.lifecycle.keep_awake("a backup"):
        assert (world.nic.diverted, world.machine.marked, world.agent.hooks_ran) == (False, False, False)


def test_a_vm_that_is_kept_awake_is_woken_and_not_parked(world):
    world.park("swap")
    with world.lifecycle.keep_awake("a backup"), pytest.raises(Refused, match="kept awake for a backup"):
        world.park("swap")
    world.assert_all_is_undone()


@pytest.mark.parametrize("seed", range(12))
def test_concurrent_parks_wakes_traffic_and_faults_end_with_the_vm_running(world, seed):
    """The seed fixes what each thread does and which passes of each point fail, but not how the threads interleave."""
    passes, errors = Counter(), []

    def on_point(name):
        passes[name] += 1
        time.sleep(0)
        # Never at three passes in a row, as an undo is only tried so often.
        return passes[name] % 3 and random.Random(f"{seed} {name} {passes[name]}").random() < 0.03 * (seed % 3)

    def keep_awake():
        with world.lifecycle.keep_awake("a backup"):
            world.expect(world.machine.now == "running", "a VM that was kept awake did not run")

    parks = [lambda strategy=strategy: world.park(strategy) for strategy in STRATEGIES]
    traffic = [lambda port=port: world.send(port) for port in (22, 22, 6379, 6379, 80)]
    wakes = [lambda: world.lifecycle.wake("a test"), keep_awake, world.copy_needs_the_vm]

    def act(number, actions):
        chance = random.Random(f"{seed} {number}")
        for _ in range(15):
            time.sleep(chance.random() * 0.02)
            try:
                chance.choice(actions)()
            except (Refused, RolledBack):
                pass
            except Exception as error:
                errors.append(error)

    world.on_point = on_point
    roles = enumerate((parks, parks + wakes, traffic, traffic + wakes))
    threads = [threading.Thread(target=act, args=role, daemon=True) for role in roles]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE_SECONDS)
        assert not thread.is_alive()
    world.lifecycle.wake("the end")
    assert errors == []
    world.assert_all_is_undone()


@pytest.mark.parametrize("point", ["park.guard.before", "agent.Confirm", "libvirt.paused"])
@pytest.mark.parametrize("client", [True, False])
def test_a_park_that_the_guest_may_have_given_up_cannot_go_on(world, monkeypatch, point, client):
    clock, fed = SimpleNamespace(**vars(time)), []

    def stall(name):
        if name == point:
            clock.monotonic = lambda: time.monotonic() + guest.ABANDONED_SECONDS
            if client:
                world.send(22)
                fed.extend(world.delivered)

    for module in (agent, cycle_module):
        monkeypatch.setattr(module, "time", clock)
    world.on_point = stall
    with pytest.raises(RolledBack, match="the park stalled for so long"):
        world.park("ram")
    world.assert_all_is_undone()
    assert fed == []


def slow_down(world, monkeypatch, seconds_at):
    """Each of those points takes that long, the first time."""
    clock, lost = SimpleNamespace(**vars(time)), []
    clock.monotonic = lambda: time.monotonic() + sum(lost)
    for module in (agent, cycle_module, copy):
        monkeypatch.setattr(module, "time", clock)
    world.on_point = lambda name: lost.append(seconds_at.pop(name, 0))


def set_watchdogs(monkeypatch, has_watchdog):
    processes = tuple(replace(each, may_have_watchdog=has_watchdog) for each in world_module.INVENTORY.processes)
    monkeypatch.setattr(world_module, "INVENTORY", replace(world_module.INVENTORY, processes=processes))


def test_a_slow_draft_is_no_stall_as_nothing_is_frozen_yet(world, monkeypatch):
    slow_down(world, monkeypatch, delays := {"park.drafted": 2 * guest.ABANDONED_SECONDS})
    world.park("ram")
    assert (delays, world.machine.now) == ({}, "paused")


def test_a_slow_squeeze_in_the_rehearsal_is_no_stall_as_the_guest_is_paused(world, monkeypatch):
    set_watchdogs(monkeypatch, False)
    slow_down(world, monkeypatch, delays := {"cap.squeeze": 2 * guest.ABANDONED_SECONDS})
    delay = world.on_point
    world.on_point = lambda name: world.machine.now == "paused" and delay(name)
    world.park("swap")
    assert (delays, world.machine.now) == ({}, "paused")


def test_the_rehearsals_graft_shows_the_guest_that_the_park_goes_on(world, monkeypatch):
    set_watchdogs(monkeypatch, False)
    slow_down(world, monkeypatch, delays := {"libvirt.running": 30, "agent.Rehearse": 30})
    world.park("swap")
    assert (delays, world.machine.now) == ({}, "paused")


@pytest.mark.parametrize("step", ["rehearse", "trim"])
def test_a_resume_from_outside_turns_round_a_step_that_squeezes_the_paused_vm(world, monkeypatch, step):
    def resume(name):
        if name == "cap.squeeze" and f"park.{step}.before" in world.points:
            world.machine.now = "running"
            monkeypatch.setattr(world.machine, "revision", lambda: 1)

    world.on_point = resume
    with contextlib.suppress(RolledBack):
        world.park("swap")
    world.assert_all_is_undone()
    assert f"park.{step}.after" not in world.points


def test_the_time_before_and_after_a_pause_adds_up_to_a_stall(world, monkeypatch):
    set_watchdogs(monkeypatch, False)
    slow_down(world, monkeypatch, {"libvirt.paused": 30, "libvirt.running": 30})
    with pytest.raises(RolledBack, match="the park stalled for so long"):
        world.park("swap")
    world.assert_all_is_undone()


@pytest.mark.parametrize("has_watchdog", [True, False])
def test_a_slow_park_turns_round_before_a_frozen_gateways_watchdog_fires(world, monkeypatch, has_watchdog):
    set_watchdogs(monkeypatch, has_watchdog)
    slow_down(world, monkeypatch, dict.fromkeys(("park.guard.before", "park.guard.after"), 40))
    with pytest.raises(RolledBack, match="watchdog could fire") if has_watchdog else contextlib.nullcontext():
        world.park("ram")
    assert world.machine.now == ("running" if has_watchdog else "paused")


def test_other_work_gives_way_to_a_caller_who_waits_for_a_turn_to_shake_hands(world, monkeypatch):
    world.park("swap")
    admission, seen = world.lifecycle.cycle.host.admission, []
    monkeypatch.setattr(admission.turns, "take", lambda _: seen.append(admission.is_waking()))
    world.send(80)
    eventually(lambda: seen)
    assert seen[0]
    world.lifecycle.wake("a test")
    world.assert_all_is_undone()
