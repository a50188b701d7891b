"""Rules by process or unit, editors' heartbeats, wakes for upkeep and the update window."""

import random
from datetime import datetime, time, timedelta

import pytest

from seamless.config.file import Config
from seamless.network.watch import Capture
from seamless.orchestrator.idle.activity import Activity, Sample
from seamless.orchestrator.idle.alarms import Alarm, next_wake
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.policy import Agenda, decide
from seamless.orchestrator.idle.process_rules import rule_for
from seamless.orchestrator.idle.traffic import TrafficJudge
from seamless.orchestrator.idle.updates import Refresh, running_update, update_turn
from seamless.protocol.errors import Refused
from seamless.protocol.idle import Schedule, Usage
from seamless.protocol.inventory import Socket
from seamless.protocol.state import Endpoint
from tests.unit.orchestrator.idle.test_policy import NOON, PEER, THEN_PARKS, VM, Guest, every

SHIPPER = Socket(7, "tcp", "established", Endpoint(VM, 40000), Endpoint(PEER, 3100))


def settings(**overrides):
    return Config().for_vm("vm1", {"idle_after": "20s", **overrides})


@pytest.mark.parametrize(
    ("name", "unit", "overrides", "expected"),
    [
        ("chronyd", "", {}, ("ignore", "chronyd")),
        ("containerd-shim", "", {}, ("ignore", "containerd-shim*")),
        ("http", "apt-daily.service", {}, ("ignore", "apt-daily.service")),
        ("dpkg", "apt-daily-upgrade.service", {}, ("", "")),
        ("docker-proxy", "docker.service", {}, ("", "")),
        ("nginx", "docker-0123.scope", {}, ("", "")),
        ("chronyd", "", {"ignore_processes": "none"}, ("", "")),
        ("python3", "poller.service", {"ignore_processes": "poller"}, ("ignore", "poller")),
        ("chronyd", "", {"guard_processes": "chrony*"}, ("guard", "chrony*")),
        ("chronyd", "", {"guard_processes": "*", "copy_processes": "chronyd"}, ("copy", "chronyd")),
    ],
)
def test_copy_beats_guard_beats_ignore(name, unit, overrides, expected):
    assert rule_for(settings(**overrides), name, unit) == expected


def test_the_wrong_shipped_list_is_refused():
    with pytest.raises(Refused, match='"@housekeeping" is not a set of processes; did you mean "@background"'):
        settings(ignore_processes="@housekeeping")


def test_an_ignored_process_talks_freely_and_others_do_not():
    guest, bound = Guest(), Socket(8, "udp", "bound", Endpoint("0.0.0.0", 5000), None)
    guest.usage = lambda at: Usage(0, 0, ignored_sockets=(SHIPPER, bound) if at >= 5 else ())
    guest.connect(0.5, to_vm=False, port=40000, peer_port=3100)
    for at in every(7):
        guest.exchange(at, 900, 200, to_vm=False, port=40000, peer_port=3100)
        guest.udp(at, False, 5000, 514)
    assert guest.reason_at(300) == "idle for 5m"
    guest.udp(9, True, 5000)
    guest.udp(9.01, False, 5000)
    assert guest.reason_at(20) == f"last used 11s ago, by UDP traffic from {PEER} port 40000 to port 5000{THEN_PARKS}"


def test_a_flood_is_use_unless_it_is_an_ignored_process_s():
    guest = Guest()
    guest.tcp(1, False, 1400, port=40000, peer_port=3100)
    capture = Capture(tuple(guest.sightings), overflowed=True)
    assert TrafficJudge().hear(capture, 5, guest.settings, Usage(0, 0, ignored_sockets=(SHIPPER,))).use is None
    assert TrafficJudge().hear(capture, 5, guest.settings, Usage(0, 0)).use.what == "heavy network traffic"


def editor(seed=0, **overrides):
    guest, chance = Guest(**overrides), random.Random(seed)
    segments = []
    for to_vm, start in ((True, 1.1), (False, chance.uniform(0.1, 5))):
        for at in every(5.01, start):
            segments += [(at, to_vm, 148), (at + chance.uniform(0.01, 0.8), not to_vm, chance.randint(36, 256))]
    for at in every(15, 2):
        segments += [(at, True, 52), (at + 0.01, False, 28)]
    for segment in sorted(segments):
        guest.tcp(*segment)
    return guest


@pytest.mark.parametrize("seed", range(10))
def test_an_editors_heartbeats_park_only_under_heartbeat_max(seed):
    assert editor(seed, heartbeat_max="256 B").idle_throughout()
    assert editor(seed).parks_at() is None


def test_a_larger_segment_or_typing_in_the_editor_is_use():
    guest = Guest(heartbeat_max="256 B")
    guest.exchange(9, 257, 40)
    assert guest.reason_at(20) == f"last used 11s ago, by TCP data from {PEER} port 40000 to port 22{THEN_PARKS}"
    guest = Guest(heartbeat_max="256 B")
    for at in every(0.4):
        guest.exchange(at, 200, 150)
    assert guest.parks_at() is None


def test_heartbeat_max_holds_only_on_keepalive_ports():
    assert editor(heartbeat_max="256 B", keepalive_ports="2222").parks_at() is None


def test_turns_are_spread_over_the_window_and_stay_inside_it():
    turns = [update_turn(f"vm{number}", settings(update_window="Sun 23:00-02:00")) for number in range(300)]
    assert {(start.hour, *days) for start, _, days in turns} == {(23, 6), (0, 0), (1, 0)}
    assert all(end.hour == 23 or end <= time(2) for _, end, _ in turns)
    assert len(set(turns)) > 280


def test_a_vm_wakes_for_its_turn_and_stays_awake_through_it():
    narrow, begins = settings(update_window="03:00-03:02"), datetime(2030, 1, 15, 3)
    alarm = next_wake(Schedule(()), narrow, begins - timedelta(hours=1), name="vm1")
    assert alarm == Alarm(3600, "its turn for updates, 03:00-03:02, begins")
    idle = Activity(0, Sample(60, Usage(0, 0)))
    assert [
        decide(idle, Agenda(), Backoff(), narrow, begins + timedelta(0, s), "vm1").reason for s in (-9, 1, 121)
    ] == [
        "its turn for updates, 03:00-03:02, begins in 9s",
        "it is its turn for updates, 03:00-03:02",
        "idle for 1m",
    ]


@pytest.mark.parametrize("overrides", [{"observe_only": "true"}, {"update_window": "off"}])
def test_a_vm_that_is_only_observed_or_has_no_window_has_no_turn(overrides):
    assert next_wake(Schedule(()), settings(**overrides), NOON, name="vm1") is None


def test_a_vm_that_was_parked_by_command_has_its_turn_too():
    assert "turn for updates" in next_wake(Schedule(()), settings(idle_after="off"), NOON, name="vm1").cause


def test_a_running_upgrade_is_left_to_finish():
    guest = Guest()
    guest.usage = lambda at: Usage(0, 0, package_units=("apt-daily-upgrade.service",) if at < 100 else ())
    assert (guest.reason_at(95), guest.parks_at()) == ("a package update is running: apt-daily-upgrade.service", 100)


def test_each_turn_lets_one_refresh_finish_whenever_it_starts():
    refresh, quiet, busy = Refresh(), Usage(0, 0), Usage(0, 0, package_units=("apt-daily.service",))
    kept = []
    for usage, in_turn in [(busy, False), (quiet, False), (quiet, True), (busy, False), (quiet, False), (busy, False)]:
        refresh.follow(usage, in_turn)
        kept.append(running_update(usage, refresh.applied_to(settings())))
    assert kept == [None, None, None, "apt-daily.service", None, None]
