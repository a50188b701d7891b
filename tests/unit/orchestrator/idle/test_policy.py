"""The idle policy, on a simulated guest and a simulated clock. Frames go through the real parser."""

import random
import socket
import struct
from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from seamless.config.file import Config
from seamless.network.frames import ACK, PSH, RST, SYN, parse
from seamless.network.watch import Capture, Sighting
from seamless.orchestrator.idle.activity import Activity, Sample, observe
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.policy import Agenda, decide
from seamless.orchestrator.idle.traffic import TrafficJudge
from seamless.orchestrator.idle.visits import Visits
from seamless.protocol.api import WakeReport
from seamless.protocol.idle import Due, Schedule, Usage

VM, PEER = "192.0.2.10", "192.0.2.7"
NOON = datetime(2030, 1, 15, 12)
THEN_PARKS = "; it parks after 20s without use"


class Guest:
    """Its background is that of an idle systemd guest under emulation."""

    def __init__(self, **overrides):
        self.settings = Config().for_vm("vm1", {"idle_after": "20s", **overrides})
        self.backoff, self.agenda, self.visits = Backoff(), Agenda(), Visits()
        self.sightings, self.sent = [], {}
        self.usage = lambda at: Usage(0.04 * at, 200_000 * int(at // 30))

    def frame(self, at, to_vm, frame):
        self.sightings.append(Sighting(at, to_vm, parse(frame)))

    def ip(self, at, to_vm, protocol, body, peer=PEER, mac=b"\2" * 6):
        addresses = b"".join(map(socket.inet_aton, (peer, VM) if to_vm else (VM, peer)))
        header = struct.pack("!HBxH4xBB2x", 0x0800, 0x45, 20 + len(body), 64, protocol)
        self.frame(at, to_vm, mac + b"\2" * 6 + header + addresses + body)

    def tcp(self, at, to_vm, size=0, port=22, peer_port=40000, flags=ACK | PSH, stale=0, peer=PEER, text=b""):
        seq, ack = (self.sent.get((port, peer_port, way), 2**32 - 100) for way in (to_vm, not to_vm))
        self.sent[port, peer_port, to_vm] = (seq - stale + size) % 2**32
        ports = (peer_port, port) if to_vm else (port, peer_port)
        header = struct.pack("!HHIIBB6x", *ports, seq - stale, ack, 0x50, flags)
        self.ip(at, to_vm, socket.IPPROTO_TCP, header + text.ljust(size, b"\0"), peer)

    def exchange(self, at, question, answer, to_vm=True, **flow):
        self.tcp(at, to_vm, question, **flow)
        self.tcp(at + 0.01, not to_vm, answer, **flow)

    def connect(self, at, to_vm=True, **flow):
        self.tcp(at, to_vm, flags=SYN, **flow)
        self.tcp(at + 0.001, not to_vm, flags=SYN | ACK, **flow)
        self.tcp(at + 0.002, to_vm, flags=ACK, **flow)

    def udp(self, at, to_vm, port=53, peer_port=40000, payload=bytes(40), **options):
        ports = (peer_port, port) if to_vm else (port, peer_port)
        self.ip(at, to_vm, socket.IPPROTO_UDP, struct.pack("!HHH2x", *ports, 8 + len(payload)) + payload, **options)

    def decisions(self, seconds=300):
        judge, activity = TrafficJudge(self.visits.note), Activity(0, Sample(0, self.usage(0)))
        self.sightings.sort(key=lambda each: each.at)
        for at in range(5, seconds + 1, 5):
            capture = Capture(tuple(each for each in self.sightings if at - 5 < each.at <= at))
            usage = self.usage(at)
            sample = Sample(at, usage, judge.hear(capture, at, self.settings, usage))
            activity = observe(activity, sample, self.settings)
            yield at, decide(activity, self.agenda, self.backoff, self.settings, NOON + timedelta(seconds=at))

    def parks_at(self):
        return next((at for at, decision in self.decisions() if decision.park), None)

    def squeezed_at(self):
        return next((at for at, decision in self.decisions() if decision.squeeze), None)

    def reason_at(self, at):
        return dict(self.decisions(at))[at].reason

    def idle_throughout(self):
        return all(decision.park for at, decision in self.decisions() if at >= 20)


def every(period, start=1.1):
    return [start + period * count for count in range(int((300 - start) / period) + 1)]


def test_a_silent_guest_parks():
    assert Guest().reason_at(10) == "no use seen in 10s of watching" + THEN_PARKS
    assert (Guest().parks_at(), Guest().reason_at(20)) == (20, "idle for 20s")


def test_parking_is_off_until_asked_for():
    guest = Guest(idle_after="off")
    guest.usage = lambda at: Usage(0, 0, park_requested=True)
    assert guest.parks_at() is None
    assert guest.reason_at(300).startswith("automatic parking is off")


def test_steady_light_traffic_on_new_connections_never_parks():
    guest = Guest()
    for number, at in enumerate(every(15)):
        guest.connect(at, port=80, peer_port=40000 + number)
        guest.tcp(at + 0.01, True, 20, port=80, peer_port=40000 + number)
    assert guest.parks_at() is None
    assert guest.reason_at(20) == f"last used 4s ago, by TCP data from {PEER} port 40001 to port 80{THEN_PARKS}"


@pytest.mark.parametrize(
    ("port", "period", "question", "answer"),
    [(6379, 0.2, 14, 7), (6379, 1, 14, 7), (6379, 5, 14, 7), (80, 15, 90, 900), (22, 2, 36, 36), (22, 15, 36, 100)],
)
def test_steady_light_traffic_on_an_old_connection_never_parks(port, period, question, answer):
    guest = Guest()
    for at in every(period):
        guest.exchange(at, question, answer, port=port)
    assert guest.parks_at() is None
    assert f"by TCP data from port {port} to {PEER} port 40000" in guest.reason_at(300)


def test_regular_output_over_ssh_never_parks_even_among_keepalives():
    guest = Guest()
    for at in every(2):
        guest.exchange(at, 52, 28)
        guest.tcp(at + 0.1, False, 44)
    assert guest.parks_at() is None


def test_small_irregular_requests_never_park():
    guest, at = Guest(), 0
    for gap in [11, 17, 13, 19] * 5:
        guest.exchange(at := at + gap, 14, 7, port=6379)
    assert guest.parks_at() is None


@pytest.mark.parametrize(("port", "peer_port"), [(53, 40000), (123, 123)])
def test_steady_udp_that_the_vm_answers_never_parks(port, peer_port):
    guest = Guest()
    for at in every(15):
        guest.udp(at, True, port, peer_port)
        guest.udp(at + 0.01, False, port, peer_port)
    assert guest.parks_at() is None
    assert (
        guest.reason_at(5)
        == f"last used 4s ago, by UDP traffic from {PEER} port {peer_port} to port {port}{THEN_PARKS}"
    )


@pytest.mark.parametrize(
    ("usage", "what"),
    [
        (lambda at: Usage(0.95 * at, 0), "CPU load of 95%"),
        (lambda at: Usage(0.02 * at, at * 2**20), "disk traffic of 1 MiB/s"),
        (lambda at: Usage(0, 0, login_idle_seconds=0.5), "input or output on a terminal"),
    ],
)
def test_a_build_a_backup_or_a_console_never_parks(usage, what):
    guest = Guest()
    guest.usage = usage
    assert guest.parks_at() is None
    assert guest.reason_at(300) == f"last used just now, by {what}{THEN_PARKS}"


def test_idle_time_counts_from_the_end_of_a_build_and_a_blip_is_none():
    guest = Guest()
    guest.usage = lambda at: Usage(min(at, 60), 0)
    assert guest.parks_at() == 80
    guest.usage = lambda at: Usage(0.02 * at + (at >= 10), 0)
    assert guest.parks_at() == 20


def test_a_reboot_is_use():
    guest = Guest()
    guest.usage = lambda at: Usage(100 if at < 10 else 1, 0)
    assert guest.reason_at(15) == f"last used 5s ago, by a restart of the guest or its agent{THEN_PARKS}"


def test_only_ssh_keepalives_pings_and_arp_park():
    guest = Guest()
    for at in every(2):
        guest.exchange(at, 52, 28)
        for to_vm in (True, False):
            guest.ip(at, to_vm, socket.IPPROTO_ICMP, bytes([8 * to_vm]) + bytes(63))
            guest.frame(at, to_vm, b"\2" * 12 + b"\x08\x06" + bytes(28))
    assert guest.idle_throughout()
    assert guest.reason_at(300) == "idle for 5m"


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("ends", ["client", "server", "taking turns", "independent"])
def test_a_login_parks_soon_after_its_last_use(ends, seed):
    guest, chance = Guest(), random.Random(seed)
    guest.connect(1)
    guest.exchange(2, 1400, 900)
    for at in (5.1, 5.3, 5.9, 6.4, 9.5):
        guest.exchange(at, 36, 36)
    events = [
        (at, {"server": False, "taking turns": chance.random() < 0.5}.get(ends, True)) for at in every(2.05, 11.5)
    ]
    events += [(at, False) for at in every(3, 12.5) if ends == "independent"]
    questions = [(at, to_vm, 52 if to_vm else 60) for at, to_vm in events]
    answers = [(at + chance.uniform(0.001, 0.15), not to_vm, 28 if to_vm else 36) for at, to_vm in events]
    for segment in sorted(questions + answers):
        guest.tcp(*segment)
    assert guest.parks_at() == 30


def test_a_keystroke_among_keepalives_is_use():
    guest = Guest()
    for at in every(2):
        guest.exchange(at, 52, 36)
    guest.exchange(16, 36, 36)
    assert guest.parks_at() == 40


def test_the_keepalives_of_a_reverse_tunnel_park():
    guest = Guest()
    for at in every(2):
        guest.exchange(at, 52, 28, to_vm=False, port=40000, peer_port=22)
    assert guest.idle_throughout()


@pytest.mark.parametrize(("overrides", "period"), [({}, 10), ({}, 11.779), ({"keepalive_ports": "1883"}, 1)])
def test_keepalives_on_other_ports(overrides, period):
    guest = Guest(idle_after="1min", **overrides)
    for at in every(period):
        guest.exchange(at, 2, 2, port=1883)
    assert guest.parks_at() == 60


def test_heartbeats_that_the_vm_itself_sends_get_it_squeezed_and_never_paused():
    guest = Guest(idle_after="1min")
    for at in every(15):
        guest.exchange(at, 2, 2, to_vm=False, port=40000, peer_port=1883)
    assert guest.parks_at() is None
    assert (
        guest.reason_at(300)
        == f"idle for 5m, but it must keep running for TCP data from {PEER} port 1883 to port 40000"
    )
    assert guest.squeezed_at() == 60


@pytest.mark.parametrize("size", [0, 1])
def test_tcp_keepalive_probes_park(size):
    guest = Guest()
    guest.tcp(0.5, False, port=5432)
    for at in every(1):
        guest.tcp(at, True, size, port=5432, stale=size)
        guest.tcp(at + 0.01, False, port=5432)
    assert guest.idle_throughout()


def test_an_ignored_monitor_does_not_keep_the_vm_awake_but_others_do():
    guest = Guest(ignore_sources="192.0.2.0/24")  # which holds the VM's own address too
    for at in every(5):
        guest.connect(at, port=9100)
        guest.exchange(at + 0.1, 100, 30000, port=9100)
    assert guest.idle_throughout()
    guest.connect(9, port=80, peer="198.51.100.1")
    guest.tcp(9.1, True, 20, port=80, peer="198.51.100.1")
    assert guest.reason_at(20).startswith("last used 11s ago, by TCP data from 198.51.100.1 port 40000 to")


def test_broadcasts_scans_and_stray_segments_park():
    guest = Guest()
    for port, at in enumerate(every(0.2), 1000):
        guest.udp(at, port % 2 == 0, 5353, mac=b"\xff" * 6)
        guest.tcp(at, True, port=port, flags=SYN)
        guest.tcp(at, True, 500, port=port)
        guest.tcp(at + 0.001, False, port=port, flags=RST | ACK)
        guest.udp(at, True, port)
        guest.ip(at + 0.001, False, socket.IPPROTO_ICMP, b"\3\3" + bytes(34))
    assert guest.idle_throughout()
    assert guest.reason_at(300) == "idle for 5m"


def test_the_guests_own_time_sync_dhcp_and_wireguard_upkeep_park():
    guest = Guest(ignore_ports="67,123,514")
    for at in every(7):
        for port, peer_port in ((123, 123), (68, 67)):
            guest.udp(at, False, port, peer_port)
            guest.udp(at + 0.01, True, port, peer_port)
        guest.connect(at, to_vm=False, port=40000, peer_port=514)
        guest.tcp(at + 0.1, False, 300, port=40000, peer_port=514)
        guest.udp(at, False, 51820, payload=b"\4\0\0\0".ljust(32))
    assert guest.idle_throughout()
    guest.udp(9, False, 51820, payload=b"\4\0\0\0".ljust(96))
    assert guest.parks_at() == 30


def test_an_overflow_means_busy():
    use = TrafficJudge().hear(Capture(overflowed=True), 7, Guest().settings, Usage(0, 0)).use
    assert (use.at, use.what) == (7, "heavy network traffic")


def test_but_not_one_of_stray_resets():
    guest = Guest()
    guest.tcp(1, True, flags=RST)
    assert TrafficJudge().hear(Capture(tuple(guest.sightings), True), 7, guest.settings, Usage(0, 0)).use is None


def test_an_inhibitor_outweighs_a_park_request_and_stays_text():
    guest = Guest()
    guest.usage = lambda at: Usage(0, 0, ("rsync\x1b[2J",) if at < 60 else (), park_requested=True)
    assert guest.reason_at(55) == "the guest inhibits parking: rsync\\x1b[2J"
    assert (guest.parks_at(), guest.reason_at(60)) == (60, "the guest asked to be parked")


def test_a_vm_that_wakes_soon_after_each_park_backs_off():
    guest, waits = Guest(backoff_max="2min"), []
    for _ in range(5):
        guest.backoff = guest.backoff.after_wake(WakeReport("", 0, "traffic"), 3, guest.settings)
        waits.append(guest.parks_at())
    assert waits == [20, 40, 80, 140, 140]
    assert guest.reason_at(30) == (
        "no use seen in 30s of watching; it parks after 2m20s without use instead of 20s, "
        "backing off after 5 short or failed parks"
    )
    guest.backoff = guest.backoff.after_wake(WakeReport("", 0, "traffic"), 600, guest.settings)
    assert guest.parks_at() == 20


@pytest.mark.parametrize("kind", ["request", "timer", "upkeep"])
def test_a_planned_wake_is_no_flap(kind):
    assert Backoff(2).after_wake(WakeReport("", 0, kind), 1, Guest().settings) == Backoff(2)


def test_failed_parks_back_off_even_if_the_guest_asks():
    guest = Guest()
    guest.usage = lambda at: Usage(0, 0, park_requested=True)
    guest.backoff = Backoff().after_failure("no swap", -20).after_failure("no swap", 0)
    assert guest.reason_at(10) == "its last park failed (no swap); the next try is in 30s"
    assert guest.parks_at() == 40


@pytest.mark.parametrize(
    ("due", "reason", "parks_at"),
    [
        (Due("timer", "backup.timer", 30), "the timer backup.timer is due in 10s", 40),
        (Due("timer", "backup.timer", 45), "idle for 20s", 20),
        (Due("cron", "/etc/crontab: report", 90, 65), "the cron job /etc/crontab: report is due in 1m10s", 100),
        (Due("dhcp", "eth0 192.0.2.10", 20), "the renewal of the DHCP lease on eth0 192.0.2.10 is starting", 30),
        (Due("timer", "backup.timer", 3600), "idle for 20s", 20),
        (Due("timer", "apt-daily.timer", 25), "idle for 20s", 20),
    ],
)
def test_the_vm_is_awake_for_due_work(due, reason, parks_at):
    guest = Guest()
    guest.agenda = Agenda().updated(Schedule((due,)), 0)
    assert (guest.reason_at(20), guest.parks_at()) == (reason, parks_at)


def test_work_that_has_just_left_the_schedule_gets_time_to_start():
    guest, due = Guest(), Due("timer", "backup.timer", 19)
    guest.agenda = Agenda().updated(Schedule((due,)), 0).updated(Schedule((replace(due, in_seconds=3600),)), 20)
    assert (guest.reason_at(20), guest.parks_at()) == ("the timer backup.timer is starting", 30)


def test_awake_hours():
    assert Guest(awake_hours="22:00-12:02").reason_at(60) == "it is in its awake hours, 22:00-12:02"
    assert Guest(awake_hours="22:00-12:02").parks_at() == 120
    assert Guest(awake_hours="12:01-17:00").reason_at(50) == "its awake hours, 12:01-17:00, begin in 10s"
    assert Guest(awake_hours="13:00-17:00").parks_at() == 20
