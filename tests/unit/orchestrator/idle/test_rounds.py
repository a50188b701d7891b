"""The short looks after a wake that was for no use."""

import math

import pytest

from seamless.network.frames import RST
from seamless.network.watch import Capture
from seamless.orchestrator.idle.activity import Sample
from seamless.orchestrator.idle.policy import Agenda
from seamless.orchestrator.idle.rounds import Look, Purpose, Rest, Wake, decide_in_round
from seamless.orchestrator.idle.traffic import TrafficJudge
from seamless.protocol.idle import Due, Job, Schedule, Usage
from tests.unit.orchestrator.idle.test_policy import NOON, PEER, Guest

PARKS = "idle for 5m, apart from upkeep"
WAITS, USED = "it woke for upkeep, and parks again after ", "it woke for upkeep, and was then used, by "
QUIET = Usage(0, 0, jobs=())


def look(usage=QUIET, guest=None, at=102, purpose=Purpose.UPKEEP, due=(), short_parks=0):
    """The VM woke at 100, from a park that took 4 s."""
    guest = guest or Guest()
    heard = TrafficJudge().hear(Capture(tuple(guest.sightings)), at, guest.settings, usage, brief=True)
    seen = Look(Sample(at - 1, QUIET), at - 2, load_since=101).then(Sample(at, usage, heard), guest.settings)
    wake, agenda = Wake(100, 300, purpose=purpose), Agenda().updated(Schedule(due), at)
    return decide_in_round(seen, wake, Rest(at - 300, 394 - at, short_parks), agenda, guest.settings, NOON, "vm1")


@pytest.mark.parametrize(
    ("usage", "at", "reason", "goes_on"),
    [
        (Usage(0.05, 0, login_idle_seconds=300), 102, PARKS, True),
        (Usage(0.3, 0), 102, WAITS + "CPU load of 30%", True),
        (Usage(0, 1 << 20), 102, WAITS + "disk traffic of 1 MiB/s", True),
        (Usage(1, 0), 140, USED + "CPU load of 100%", False),
        (Usage(1, 0, jobs=(Job("the job a.service", 39, True),)), 140, WAITS + "the job a.service", True),
        (Usage(0, 0, jobs=(Job("sleep", 1),)), 102, WAITS + "sleep", True),
        (
            Usage(0, 0, jobs=(Job("what began during the park", 5, True),)),
            102,
            WAITS + "what began during the park",
            True,
        ),
        (Usage(0, 0, jobs=(Job("what a command parked over", 50, True),)), 102, PARKS, True),
        (Usage(0, 0, (), False, 1), 102, USED + "input or output on a terminal", False),
        (Usage(0, 0, ("make",)), 102, "the guest inhibits parking: make", True),
    ],
)
def test_work_puts_the_park_off_and_use_ends_the_round(usage, at, reason, goes_on):
    decision = look(usage, at=at)
    assert (decision.reason, decision.wait_seconds < math.inf) == (reason, goes_on)
    assert decision.park == (reason == PARKS)


def test_keepalives_and_the_answers_to_queued_heartbeats_pass_but_no_request():
    guest = Guest(heartbeat_max="256 B")
    guest.exchange(101.2, 52, 1200)
    guest.exchange(101.3, 2, 2, port=1883)
    guest.udp(101.4, False, 51820, payload=b"\2\0\0\0".ljust(92))
    assert look(guest=guest).reason == PARKS
    guest.udp(101.5, False, 514)
    assert look(guest=guest).reason == f"{WAITS}UDP traffic from port 514 to {PEER} port 40000"
    guest.connect(101.6, port=80)
    guest.tcp(101.7, True, 18, port=80)
    assert look(guest=guest).reason == f"{USED}TCP data from {PEER} port 40000 to port 80"


@pytest.mark.parametrize("has_left", [False, True])
def test_a_caller_who_still_waits_for_a_banner_is_waited_for(has_left):
    guest = Guest()
    guest.connect(100, port=25)
    if has_left:
        guest.tcp(101, True, port=25, flags=RST)
    assert look(guest=guest, at=110).park == has_left
    assert look(guest=guest, at=131).park


def test_work_that_has_yet_to_start_is_waited_for():
    assert look(due=(Due("dhcp", "eth0", 0),)).reason == "the renewal of the DHCP lease on eth0 is starting"
    assert look(due=(Due("timer", "a.timer", 30),)).park


def test_an_agent_that_cannot_see_jobs_gets_no_park_after_one():
    decision = look(Usage(0, 0), purpose=Purpose.WORK)
    assert (decision.park, decision.wait_seconds) == (False, math.inf)


def test_a_long_job_gets_the_vm_squeezed_meanwhile():
    job = Usage(0, 0, jobs=(Job("the job a.service", 1, True),))
    assert [look(job, at=at).squeeze for at in (200, 230)] == [False, True]


def test_after_many_short_parks_it_is_squeezed_for_longer_and_longer():
    assert look(short_parks=4).park
    assert [(each.squeeze, each.park) for each in (look(short_parks=5), look(short_parks=5, at=161))] == [
        (True, False),
        (False, True),
    ]
    assert look(short_parks=7, at=161).reason == "its last 7 parks were short, so the next is in 2m59s"
