"""Work that shows no load, traffic that is no use, and when the policy squeezes instead of pausing."""

import pytest

from seamless.network.frames import ACK, FIN
from seamless.orchestrator.idle.backoff import Backoff
from seamless.protocol.idle import Job, Request, Usage
from seamless.protocol.state import Endpoint
from tests.unit.orchestrator.idle.test_policy import PEER, Guest, every

BACKUP = Job("the job backup.service", 1, scheduled=True)


def test_a_scheduled_job_keeps_the_vm_running_while_it_sleeps_and_no_longer():
    guest = Guest()
    guest.usage = lambda at: Usage(0, 0, jobs=(BACKUP,) if at < 60 else ())
    assert (guest.reason_at(55), guest.parks_at()) == ("the job backup.service is running", 60)
    assert guest.squeezed_at() is None


def test_one_that_goes_on_sleeping_gets_the_vm_squeezed():
    guest = Guest()
    guest.usage = lambda at: Usage(0, 0, jobs=(BACKUP,))
    assert (guest.parks_at(), guest.squeezed_at()) == (None, 140)


def test_the_load_and_traffic_of_frequent_jobs_do_not_start_idle_time_anew():
    guest = Guest(idle_after="4min")
    guest.usage = lambda at: Usage(4 * ((at + 55) // 60), 0, jobs=(), jobs_ended=(at + 55) // 60)
    for number, at in enumerate(every(60)):
        guest.connect(at, to_vm=False, port=40000 + number, peer_port=443)
        guest.exchange(at + 0.1, 500, 900, to_vm=False, port=40000 + number, peer_port=443)
    assert guest.parks_at() == 250  # The job that starts at 4 minutes comes first.
    assert guest.reason_at(245) == "it is busy with CPU load of 80%"


def test_a_job_hides_no_heartbeat():
    guest = Guest(idle_after="2min")
    guest.usage = lambda at: Usage(0, 0, jobs=(), jobs_ended=at // 5)
    for at in every(60):
        guest.exchange(at, 2, 2, to_vm=False, port=40000, peer_port=1883)
    assert (guest.parks_at(), guest.squeezed_at()) == (None, 120)


@pytest.mark.parametrize(
    ("work", "what"),
    [
        ({"jobs": (Job("sleep, run by ann\x1b on pts/1", 1),)}, "sleep, run by ann\\x1b on pts/1"),
        ({"requests": (Request(80, Endpoint(PEER, 40000), True, 1),)}, f"a request from {PEER} port 40000 to port 80"),
        ({"requests": (Request(40000, Endpoint(PEER, 6379), False, 1),)}, f"a request of its own to {PEER} port 6379"),
    ],
)
def test_what_waits_gets_the_vm_squeezed_and_it_is_paused_afterwards(work, what):
    guest = Guest()
    guest.usage = lambda at: Usage(0, 0, **work if at <= 100 else {})
    assert (guest.squeezed_at(), guest.parks_at()) == (20, 120)
    assert guest.reason_at(60).startswith(f"idle for 1m, but it must keep running for {what}")
    assert not any(decision.quiet for at, decision in guest.decisions(100))  # It is not parked to make room either.


@pytest.mark.parametrize(
    ("request_", "overrides"),
    [
        (Request(22, Endpoint(PEER, 40000), True, 1), {}),
        (Request(40000, Endpoint(PEER, 53), False, 1), {}),
        (Request(80, Endpoint(PEER, 40000), True, 1), {"ignore_sources": PEER}),
    ],
)
def test_logins_and_what_is_ignored_have_no_requests(request_, overrides):
    guest = Guest(**overrides)
    guest.usage = lambda at: Usage(0, 0, requests=(request_,))
    assert guest.parks_at() == 20


def test_a_poller_with_a_new_connection_each_time_is_squeezed():
    guest = Guest()
    for number, at in enumerate(every(10)):
        guest.connect(at, to_vm=False, port=40000 + number, peer_port=8080)
        guest.tcp(at + 0.1, False, 300, port=40000 + number, peer_port=8080)
        guest.tcp(at + 9, True, 100, port=40000 + number, peer_port=8080)
    assert (guest.parks_at(), guest.squeezed_at()) == (None, 20)


def test_a_server_that_pings_its_clients_is_squeezed():
    guest = Guest()
    for at in every(1):
        guest.exchange(at, 2, 6, to_vm=False, port=8080)
    assert (guest.parks_at(), guest.squeezed_at()) == (None, 20)


def test_a_vm_whose_parks_do_not_last_is_squeezed_while_it_backs_off():
    guest = Guest()
    guest.backoff = Backoff(3)
    assert (guest.squeezed_at(), guest.parks_at()) == (20, 80)


def test_an_inhibitor_forbids_a_squeeze_too():
    guest = Guest()
    guest.usage = lambda at: Usage(0, 0, ("make",), jobs=(BACKUP,))
    assert all(decision.hands_off and not decision.squeeze for _, decision in guest.decisions())


@pytest.mark.parametrize(("banner", "courtesy"), [(0, 0), (40, 0), (40, 6)])
def test_health_checks_that_ask_for_nothing_are_no_use(banner, courtesy):
    guest = Guest()
    for number, at in enumerate(every(2)):
        ends = {"port": 25, "peer_port": 40000 + number}
        guest.connect(at, **ends)
        guest.exchange(at + 0.1, banner, courtesy, to_vm=False, **ends)
        guest.tcp(at + 0.2, True, flags=FIN | ACK, **ends)
    assert guest.idle_throughout()


@pytest.mark.parametrize(
    ("session_seconds", "parks_at"), [(lambda at: 9999, 20), (lambda at: at % 10, None), (lambda at: None, None)]
)
def test_ssh_is_use_only_with_a_login_where_the_guest_can_tell(session_seconds, parks_at):
    guest = Guest()
    guest.usage = lambda at: Usage(0, 0, session_seconds=session_seconds(at))
    for number, at in enumerate(every(10, 0.5)):
        guest.connect(at, peer_port=40000 + number)
        guest.tcp(at + 0.1, True, 30, peer_port=40000 + number, text=b"SSH-2.0-")
        guest.exchange(at + 0.2, 1400 + number, 900, peer_port=40000 + number)
        guest.tcp(at + 1, True, flags=FIN | ACK, peer_port=40000 + number)
    assert guest.parks_at() == parks_at


@pytest.mark.parametrize(
    ("has_status_bar", "size", "parks"), [(True, 400, True), (True, 3000, False), (False, 400, False)]
)
def test_a_status_bar_is_no_use_but_output_is(has_status_bar, size, parks):
    guest = Guest()
    guest.usage = lambda at: Usage(0, 0, has_status_bar=has_status_bar)
    for at in every(15):
        guest.tcp(at, False, size)
    assert (guest.parks_at() is not None) == parks


def advice(guest):
    guest.parks_at()
    return guest.visits.advice(guest.settings, 300)


def test_a_monitor_is_known_by_its_period():
    guest = Guest(ignore_sources="198.51.100.0/24")
    for number, at in enumerate(every(15)):
        guest.connect(at, port=80, peer_port=40000 + number)
        guest.tcp(at + 0.01, True, 90, port=80, peer_port=40000 + number, text=b"GET /health")
    (line,) = advice(guest)
    assert line.startswith(f"{PEER} comes to port 80 every 15s, as a monitor does")
    assert line.endswith(
        f'ignore_sources = ["198.51.100.0/24", "{PEER}"] and probe_replies = [{{ port = 80, http_status = 200 }}]'
    )


def test_people_and_keepalives_are_not():
    guest, at = Guest(), 0
    for gap in [11, 17, 13, 19] * 5:
        guest.exchange(at := at + gap, 400, 700, port=80)
    for at in every(15):
        guest.exchange(at, 52, 28)
    assert advice(guest) == ()
