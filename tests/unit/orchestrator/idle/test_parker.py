"""The automatic parker's threads, against a host that only records."""

import queue
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest

from seamless.config.settings import MIB, VmSettings
from seamless.orchestrator.idle import rounds, sampler
from seamless.orchestrator.idle.parker import AutoParker
from seamless.orchestrator.idle.rounds import Purpose, Wake
from seamless.protocol.api import WakeReport
from seamless.protocol.errors import Refused, RolledBack, SeamlessError
from seamless.protocol.idle import Due, Identity, Job, Schedule, Usage
from seamless.service.workers import Workers

QUICK = VmSettings(idle_after_seconds=0.05)
PATIENCE_SECONDS = 30


class Host:
    def __init__(self):
        self.vms, self.usages, self.due, self.interfaces, self.faults = {}, {}, (), (), {}
        self.parked, self.samples = set(), Counter()
        self.squeezed, self.strategies, self.asked_at, self.rounds_ended = {}, [], 0, 0
        self.parks, self.events, self.release = queue.Queue(), queue.Queue(), threading.Event()

    def running(self):
        return [name for name in list(self.vms) if name not in self.parked]

    def settings(self, name):
        return replace(self.vms[name], update_window=None)  # or the result would depend on the time of day

    def taps(self, name):
        return self.interfaces

    def usage(self, name, ignore):
        self.ignored = ignore
        self.samples[name] += 1
        self._misbehave("usage", name)
        return self.usages.get(name, Usage(0, 0))

    def overhear(self, name, sightings):
        pass

    def schedule(self, name):
        return Schedule(self.due)

    refused = ""

    def refusal(self, name, strategy):
        return self.refused

    def freeable_bytes(self, name):
        return 428 * MIB

    def park(self, name, reason, strategy, missed_use=None):
        self._misbehave("park", name)
        self.strategies.append(strategy)
        if strategy == "squeeze":
            self.squeezed[name] = time.monotonic()
        else:
            self.squeezed.pop(name, None)
            self.parked.add(name)
        self.parks.put((name, reason))

    def squeezed_seconds(self, name):
        return time.monotonic() - self.squeezed[name] if name in self.squeezed else None

    def end_squeeze(self, name, kind, cause):
        del self.squeezed[name]
        self.events.put((name, kind, cause))

    def is_tidying(self, name):
        return name in self.parked

    def wanted_at(self, name):
        return self.asked_at

    def end_round(self, name):
        self.rounds_ended += 1

    def identify(self, name, request):
        return Identity("vim\n", "ann", request.terminal)

    def event(self, name, kind, message):
        self.events.put((name, kind, message))

    def _misbehave(self, call, name):
        fault = self.faults.get((call, name))
        if fault == "hang":
            self.release.wait()
        elif isinstance(fault, list):
            if fault:
                raise fault.pop()
        elif fault:
            raise fault

    def sampled(self, name, times=5):
        target = self.samples[name] + times
        eventually(lambda: self.samples[name] >= target)


def wake(parker, kind, parked_seconds, purpose=Purpose.USE, strategy="swap"):
    parker.note_wake("vm1", WakeReport("", 0, kind), Wake(time.monotonic(), parked_seconds, strategy, purpose))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


@pytest.fixture
def host():
    return Host()


@pytest.fixture
def parker(host, monkeypatch):
    for module in (rounds, sampler):
        monkeypatch.setattr(module, "LOOK_SECONDS", 0.01)
    parker = AutoParker(host, lambda: 0.01, Workers())
    parker.start()
    yield parker
    host.release.set()
    parker.close()


def test_an_idle_vm_parks_again_after_a_wake_and_one_without_policy_is_left_alone(host, parker):
    host.vms = {"plain": VmSettings(), "vm1": QUICK}
    for _ in range(2):
        name, reason = host.parks.get(timeout=PATIENCE_SECONDS)
        assert (name, reason[:9]) == ("vm1", "idle for ")
        wake(parker, "traffic", 1)
        host.parked.clear()
    assert host.samples["plain"] == 0
    assert parker.reason("plain").startswith("automatic parking is off")


def test_a_hung_agent_or_a_long_park_holds_up_no_other_vm(host, parker):
    host.faults = {("usage", "hung"): "hang", ("park", "slow"): "hang"}
    host.vms = {"hung": QUICK, "slow": QUICK}
    eventually(lambda: parker.reason("slow").startswith("it is being parked: idle for"))
    host.vms["vm1"] = QUICK
    assert host.parks.get(timeout=PATIENCE_SECONDS)[0] == "vm1"
    assert (host.samples["hung"], parker.idlest()) == (1, [])


@pytest.mark.parametrize("fault", [SeamlessError("the agent is silent"), KeyError("the agent is silent")])
def test_a_vm_that_cannot_be_sampled_parks_only_once_it_can(host, parker, fault):
    host.faults, host.vms = {("usage", "vm1"): fault}, {"vm1": QUICK}
    host.sampled("vm1", 10)
    assert parker.reason("vm1") == f"cannot tell whether it is idle: {fault}"
    assert host.parks.empty()
    host.faults = {}
    assert host.parks.get(timeout=PATIENCE_SECONDS)[0] == "vm1"


def test_a_missing_tap_is_named(host, parker):
    host.interfaces, host.vms = ("no-such-tap",), {"vm1": QUICK}
    host.sampled("vm1", 10)
    assert parker.reason("vm1").startswith("cannot tell whether it is idle: its interface no-such-tap ")
    assert host.parks.empty()


def test_a_failed_park_is_explained_and_a_new_policy_forgets_it(host, parker):
    host.usages, host.faults = {"vm1": Usage(0, 0, park_requested=True)}, {("park", "vm1"): Refused("no swap")}
    host.vms = {"vm1": VmSettings(idle_after_seconds=3600)}
    eventually(lambda: parker.reason("vm1").startswith("its last park failed (no swap); the next try is in "))
    host.faults = {}
    host.vms["vm1"] = VmSettings(idle_after_seconds=7200)
    assert host.parks.get(timeout=PATIENCE_SECONDS) == ("vm1", "the guest asked to be parked")


def test_flaps_are_remembered_across_parks(host, parker):
    host.vms = {"vm1": VmSettings(idle_after_seconds=600)}
    for _ in range(3):
        wake(parker, "traffic", 1)
    host.sampled("vm1")
    assert parker.reason("vm1").endswith("40m without use instead of 10m, backing off after 3 short or failed parks")


def test_the_schedule_is_read_before_a_park(host, parker):
    host.due, host.vms = (Due("timer", "backup.timer", 10),), {"vm1": QUICK}
    eventually(lambda: parker.reason("vm1").startswith("the timer backup.timer is due in "))
    assert host.parks.empty()


def test_observe_only_reports_each_idle_spell_once(host, parker):
    host.vms = {"vm1": VmSettings(idle_after_seconds=0.05, observe_only=True)}
    for _ in range(2):
        name, kind, message = host.events.get(timeout=PATIENCE_SECONDS)
        assert (name, kind) == ("vm1", "would_park")
        assert message.endswith("and freed about 428 MiB")
        host.sampled("vm1")
        assert parker.reason("vm1").endswith("but observe_only is set")
        assert parker.outlook("vm1")[1] == host.freeable_bytes("vm1")
        assert (host.events.qsize(), host.parks.qsize(), parker.idlest()) == (0, 0, [])
        host.usages = {"vm1": Usage(0, 0, ("make",))}
        host.sampled("vm1")
        host.usages = {}


def test_observe_only_promises_nothing_of_a_vm_that_could_not_be_parked(host, parker):
    host.refused = "cannot park vm1: its memory is locked"
    host.vms = {"vm1": VmSettings(idle_after_seconds=0.05, observe_only=True)}
    eventually(lambda: parker.outlook("vm1") == (host.refused, None))
    assert host.events.empty()


def test_room_is_made_from_the_longest_idle_and_never_from_the_busy(host, parker):
    host.usages = {"busy": Usage(0, 0, login_idle_seconds=0), "inhibited": Usage(0, 0, ("make",))}
    for name in ("older", "newer", "busy", "inhibited"):
        host.vms[name] = VmSettings(idle_after_seconds=3600)
        host.sampled(name)
    eventually(lambda: "newer" in parker.idlest())
    assert parker.idlest() == ["older", "newer"]


def wake_for_upkeep(host, parker, settings):
    host.parked, host.vms = {"vm1"}, {"vm1": settings}
    wake(parker, "upkeep", 7200, Purpose.UPKEEP)
    host.parked = set()


def test_the_agent_is_told_what_to_ignore(host, parker):
    host.vms = {"vm1": VmSettings(idle_after_seconds=600, ignore_processes=("telegraf",))}
    host.sampled("vm1")
    assert host.ignored.patterns == ("telegraf",)


@pytest.mark.parametrize("idle_after_seconds", [86400, None])
def test_after_upkeep_a_vm_parks_again_and_keeps_its_idle_time(host, parker, idle_after_seconds):
    wake_for_upkeep(host, parker, VmSettings(idle_after_seconds=idle_after_seconds))
    for _ in range(3):
        reason = host.parks.get(timeout=PATIENCE_SECONDS)[1]
        assert reason.startswith("idle for 2h") and reason.endswith(", apart from upkeep")
        wake(parker, "upkeep", 1, Purpose.UPKEEP)
        host.parked.clear()


def test_after_upkeep_the_parker_does_not_wait_for_its_interval(host):
    parker = AutoParker(host, lambda: 86400, Workers())
    parker.start()
    host.parked, host.vms = {"vm1"}, {"vm1": VmSettings(idle_after_seconds=86400)}
    wake(parker, "upkeep", 120, Purpose.UPKEEP)
    host.parked.clear()
    assert host.parks.get(timeout=PATIENCE_SECONDS)[1].endswith(", apart from upkeep")
    parker.close()


def test_use_after_upkeep_brings_back_the_usual_wait(host, parker):
    host.usages = {"vm1": Usage(0, 0, login_idle_seconds=0)}
    wake_for_upkeep(host, parker, VmSettings(idle_after_seconds=600))
    host.sampled("vm1")
    assert (
        parker.reason("vm1") == "last used just now, by input or output on a terminal; it parks after 10m without use"
    )


def test_a_park_after_upkeep_that_is_turned_round_is_tried_again(host, parker):
    host.faults = {("park", "vm1"): [RolledBack("turned round")] * 3}
    wake_for_upkeep(host, parker, VmSettings(idle_after_seconds=86400))
    assert host.parks.get(timeout=PATIENCE_SECONDS)[1].endswith(", apart from upkeep")


def test_but_not_for_ever(host, parker):
    host.faults = {("park", "vm1"): [RolledBack("turned round")] * 4}
    wake_for_upkeep(host, parker, VmSettings(idle_after_seconds=86400))
    eventually(lambda: parker.reason("vm1").startswith("its last park failed (turned round); the next try is in "))
    assert host.parks.empty()


def test_a_vm_that_was_parked_by_command_parks_again_the_same_way_after_its_job(host, parker):
    host.vms, host.usages = {"vm1": VmSettings()}, {"vm1": Usage(0, 0, jobs=(Job("the job a.service", 0, True),))}
    wake(parker, "timer", 600, Purpose.WORK, "disk")
    host.sampled("vm1")
    assert parker.reason("vm1") == "it woke for work of its own, and parks again after the job a.service"
    host.usages = {"vm1": Usage(0, 0, jobs=())}
    assert host.parks.get(timeout=PATIENCE_SECONDS)[1].endswith(", apart from work of its own")
    assert (host.strategies, host.rounds_ended) == (["disk"], 0)


def test_a_request_to_wake_ends_the_round(host, parker):
    host.vms, host.usages = {"vm1": VmSettings()}, {"vm1": Usage(0, 0, ("make",))}
    wake(parker, "upkeep", 600, Purpose.UPKEEP)
    host.sampled("vm1")
    host.asked_at, host.usages = time.monotonic(), {}
    eventually(lambda: host.rounds_ended)
    assert parker.reason("vm1").startswith("automatic parking is off")
    assert host.parks.empty()


def test_a_squeezed_vm_is_paused_once_it_may_be_and_let_go_when_it_is_used(host, parker):
    waiting = Usage(0, 0, jobs=(Job("sleep", 0),))
    host.vms, host.usages = {"vm1": QUICK}, {"vm1": waiting}
    assert host.parks.get(timeout=PATIENCE_SECONDS)[1].endswith("but it must keep running for sleep")
    host.usages = {"vm1": replace(waiting, login_idle_seconds=0)}
    assert host.events.get(timeout=PATIENCE_SECONDS) == ("vm1", "traffic", "input or output on a terminal")
    host.usages = {"vm1": waiting}
    eventually(lambda: host.squeezed)
    host.usages = {}
    eventually(lambda: host.parked)
    assert host.strategies == ["squeeze", "squeeze", "swap"]


def test_a_squeeze_that_is_refused_is_not_tried_at_every_sample(host, parker):
    host.faults, host.usages = (
        {("park", "vm1"): [Refused("no swap")] * 2},
        {"vm1": Usage(0, 0, jobs=(Job("sleep", 0),))},
    )
    host.vms = {"vm1": QUICK}
    host.sampled("vm1", 30)
    assert len(host.faults["park", "vm1"]) == 1


def test_why_names_the_process_the_user_and_the_terminal(host, parker):
    host.vms, host.usages = {"vm1": QUICK}, {"vm1": Usage(0, 0, login_idle_seconds=0, terminal="pts/3")}
    host.sampled("vm1")
    assert "on a terminal (vim\\n, run by ann on pts/3); it parks" in parker.reason("vm1")


def test_a_round_outlasts_a_passing_error(host, parker):
    host.faults = {("usage", "vm1"): [SeamlessError("the agent is slow")] * 3}
    wake_for_upkeep(host, parker, VmSettings())
    assert host.parks.get(timeout=PATIENCE_SECONDS)[1].endswith(", apart from upkeep")


def test_after_a_job_that_an_old_agent_cannot_see_idle_time_starts_anew(host, parker):
    host.vms = {"vm1": VmSettings(idle_after_seconds=600)}
    wake(parker, "timer", 7200, Purpose.WORK)
    eventually(lambda: parker.reason("vm1").startswith("no use seen in"))
    assert host.parks.empty()
