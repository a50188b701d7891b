"""Timers and leases over several parks, in a guest whose clocks and programs the test stands in for."""

import math
import os
import signal
import socket
import struct
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from seamless.guest_agent import dhcp, schedule, timers
from seamless.guest_agent.real_time import Park, Parks
from seamless.linux.address_lifetimes import Address, ipv4_addresses, parse_address
from tests.unit.fake_systemd import FakeSystemd, FakeTimer


def usec(span: str) -> int:
    return round(timers.span_seconds(span) * 1e6)


class Guest:
    def __init__(self, root: Path, systemd: FakeSystemd) -> None:
        self.root = root
        self.systemd = systemd
        self.monotonic = 1000.0
        self.wall = datetime(2025, 1, 15, 10, tzinfo=UTC).timestamp()
        self.addresses: list[Address] = []
        self.commands: list[str] = []

    @property
    def scheduler(self) -> schedule.Scheduler:
        """A new one each time, as after a restart of the agent."""
        return schedule.Scheduler(self.root)

    def program(self, *words: str, **_options: object) -> str:
        self.commands.append(" ".join(word for word in words if not word.startswith("--")))
        return ""

    def write(self, name: str, text: str = "") -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def timer(self, own: str, *triggers: tuple[str, str, str], last: str = "0") -> None:
        settings = tuple((setting, usec(span), usec(elapse)) for setting, span, elapse in triggers)
        self.systemd.timers = [FakeTimer("job.timer", monotonic=usec(own), last_trigger=usec(last), triggers=settings)]

    def run_for(self, seconds: float) -> None:
        self.monotonic += seconds
        self.wall += seconds

    def park_for(self, seconds: float) -> None:
        self.wall += seconds
        self.scheduler.record_park(seconds)

    def due(self) -> dict[str, float]:
        return {due.name: due.in_seconds for due in self.scheduler.read()[0].due}


@pytest.fixture
def systemd(tmp_path: Path) -> Iterator[FakeSystemd]:
    with FakeSystemd(tmp_path / "run/systemd/private") as manager:
        yield manager


@pytest.fixture
def guest(tmp_path: Path, systemd: FakeSystemd, monkeypatch: pytest.MonkeyPatch) -> Guest:
    guest = Guest(tmp_path, systemd)
    guest.write("proc/1/comm", "systemd\n")
    guest.write("run/systemd/system/x")
    monkeypatch.setattr(schedule, "time", SimpleNamespace(time=lambda: guest.wall, monotonic=lambda: guest.monotonic))
    monkeypatch.setattr(schedule, "ipv4_addresses", lambda: guest.addresses)
    monkeypatch.setattr(timers, "run", guest.program)
    monkeypatch.setattr(dhcp, "run", guest.program)
    return guest


def test_calendar_timers_are_left_to_systemd(guest: Guest) -> None:
    eleven = int(datetime(2025, 1, 15, 11, tzinfo=UTC).timestamp()) * 10**6
    guest.systemd.timers = [FakeTimer("a.timer", calendar=eleven), FakeTimer("b.timer", "dead")]
    assert guest.due() == {"a.timer": 3600}
    guest.park_for(4000)
    assert guest.scheduler.do_chores() == math.inf
    assert (guest.due(), guest.commands) == ({"a.timer": 0}, [])


def test_systemd_s_time_spans(guest: Guest) -> None:
    guest.timer("1y 1month 1w 2d 5h 51min 998.368ms")
    (timer,) = timers.active_timers(guest.root)
    assert timer.monotonic_at == pytest.approx(31557600 + 2629800 + 9 * 86400 + 21060.998368)


def test_a_repeating_timer_counts_parked_time_and_runs_once(guest: Guest) -> None:
    guest.timer("1h 15min", ("OnUnitActiveUSec", "1h", "1h 15min"), ("OnBootUSec", "15min", "15min"), last="15min")
    assert guest.due() == {"job.timer": 3500}
    guest.park_for(1000)
    guest.run_for(100)
    guest.park_for(2390)
    assert guest.due() == {"job.timer": 10}
    assert (guest.scheduler.do_chores(), guest.commands) == (10, [])
    guest.run_for(10)
    guest.scheduler.do_chores()
    guest.scheduler.do_chores()
    assert guest.commands == ["systemctl start job.service"]
    # The unit's condition failed, say, so that systemd did not re-arm the timer.
    guest.run_for(10)
    guest.park_for(3000)
    assert guest.due() == {"job.timer": 590}


def test_a_timer_armed_after_a_park_owes_it_nothing(guest: Guest) -> None:
    guest.park_for(5000)
    guest.run_for(20)
    guest.timer("18min", ("OnActiveUSec", "1min", "18min"))
    assert (guest.due(), guest.scheduler.do_chores(), guest.commands) == ({"job.timer": 60}, math.inf, [])


def test_a_one_off_timer_is_stopped_so_that_it_runs_once(guest: Guest) -> None:
    guest.timer("20min", ("OnActiveUSec", "5min", "20min"))
    guest.park_for(200)
    assert guest.scheduler.do_chores() == math.inf
    assert guest.commands == ["systemctl start job.service", "systemctl stop job.timer"]


def test_a_timer_with_more_to_do_is_not_stopped(guest: Guest) -> None:
    guest.timer("20min", ("OnBootUSec", "20min", "20min"), ("OnUnitActiveUSec", "1d", "0"))
    guest.park_for(200)
    guest.scheduler.do_chores()
    guest.run_for(1)
    guest.park_for(200)
    guest.scheduler.do_chores()
    assert guest.commands == ["systemctl start job.service"]


def test_a_lease_stays_due_until_it_is_renewed(guest: Guest) -> None:
    guest.write("run/systemd/netif/leases/2")
    guest.addresses = [Address(2, "eth0", "127.0.0.5", 900, 4500)]
    assert guest.due() == {"eth0 127.0.0.5": 1700}
    assert guest.scheduler.do_chores() == math.inf
    guest.park_for(1690)
    assert (guest.scheduler.do_chores(), guest.commands) == (10, [])
    guest.run_for(10)
    assert (guest.scheduler.do_chores(), guest.commands) == (450, ["networkctl renew 2"])
    guest.addresses = [Address(2, "eth0", "127.0.0.5", 1010, 4501)]  # rewritten, not renewed
    assert guest.due() == {"eth0 127.0.0.5": 0}
    guest.run_for(20)  # The client goes by a later time, so the VM may park until the next try.
    assert guest.due() == {"eth0 127.0.0.5": 430}
    guest.addresses = [Address(2, "eth0", "127.0.0.5", 1030, 4630)]
    assert (guest.due(), guest.scheduler.do_chores()) == ({"eth0 127.0.0.5": 1800}, math.inf)


@pytest.mark.parametrize("lifetime", ["3600", "1h"])
def test_a_lease_that_networkd_keeps_as_a_permanent_address_is_due_too(guest: Guest, lifetime: str) -> None:
    guest.addresses = [Address(2, "eth0", address, 900, math.inf) for address in ("127.0.0.5", "127.0.0.6")]
    assert guest.due() == {}
    guest.write("run/systemd/netif/leases/2", f"# private\nADDRESS=127.0.0.5\nLIFETIME={lifetime}\n")
    assert guest.due() == {"eth0 127.0.0.5": 1700}


def test_a_unit_that_its_timer_has_just_triggered_is_still_due(guest: Guest) -> None:
    guest.systemd.timers = [FakeTimer("a.timer", "running", last_trigger=usec("16min 39s"))]
    assert guest.due() == {"a.timer": 0}
    guest.run_for(10)
    assert guest.due() == {}


def test_updates_are_started_only_in_a_guest_that_was_parked_within_a_day(guest: Guest) -> None:
    names = ("apt-daily", "apt-daily-upgrade", "backup")
    guest.systemd.timers = [FakeTimer(f"{name}.timer") for name in names]
    guest.scheduler.start_updates()
    guest.park_for(100)
    guest.scheduler.start_updates()
    guest.run_for(86400)
    guest.scheduler.start_updates()
    assert guest.commands == ["systemctl start apt-daily.service apt-daily-upgrade.service"]


def test_each_client_is_asked_in_its_own_way(guest: Guest, monkeypatch: pytest.MonkeyPatch) -> None:
    lease = dhcp.Lease(2, "eth0", "127.0.0.1", 0, 100)
    signals: list[tuple[int, int]] = []
    monkeypatch.setattr(os, "kill", lambda pid, number: signals.append((pid, number)))
    guest.write("run/dhcpcd/eth0-4.pid", "77\n")
    guest.write("proc/77/comm", "another\n")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as dhclient:
        dhclient.bind((lease.address, 0))
        monkeypatch.setattr(dhcp, "CLIENT_PORT", dhclient.getsockname()[1])
        dhcp.ask_to_renew(lease, guest.root)
        assert dhclient.recv(10) == b"\0"
        guest.write("run/NetworkManager/devices/2", "[device]\nmanaged=true\n")
        dhcp.ask_to_renew(lease, guest.root)
        (guest.root / "run/NetworkManager/devices/2").unlink()
        guest.write("proc/77/comm", "dhcpcd\n")
        dhcp.ask_to_renew(lease, guest.root)
    changes = [f"nmcli device modify eth0 {sign}ipv4.dhcp-reject-servers 192.0.2.0" for sign in "+-"]
    assert (guest.commands, signals) == (changes, [(77, signal.SIGUSR1)])


def test_a_client_that_has_given_the_nic_up_does_not_keep_the_others_from_being_asked(guest, monkeypatch):
    def program(*words, **_options):
        guest.commands.append(words[0])
        if words[0] == "nmcli":
            raise OSError("it is not running")

    monkeypatch.setattr(dhcp, "run", program)
    guest.write("run/systemd/netif/leases/2")
    guest.write("run/NetworkManager/devices/2", "[device]\nmanaged=true\n")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as dhclient:
        dhclient.bind(("127.0.0.1", 0))
        dhclient.settimeout(5)
        monkeypatch.setattr(dhcp, "CLIENT_PORT", dhclient.getsockname()[1])
        with pytest.raises(OSError, match="not running"):
            dhcp.ask_to_renew(dhcp.Lease(2, "eth0", "127.0.0.1", 0, 100), guest.root)
        assert (dhclient.recv(10), sorted(guest.commands)) == (b"\0", ["networkctl", "nmcli"])


def test_address_lifetimes() -> None:
    def message(valid: int) -> bytes:
        local = struct.pack("=HH4B", 8, 2, 198, 18, 0, 5)
        return struct.pack("=4BI", 2, 24, 0, 0, 1) + local + struct.pack("=HH4I", 20, 6, valid, valid, 0, 90000)

    assert parse_address(message(3500), 1000) == Address(1, "lo", "198.18.0.5", 900, 4500)
    assert parse_address(message(0xFFFFFFFF), 1000).expires_at == math.inf
    assert {each.address: each.expires_at for each in ipv4_addresses()}["127.0.0.1"] == math.inf


def test_the_record_of_parks_is_bounded_and_keeps_its_total() -> None:
    parks = Parks()
    for number in range(600):
        parks = parks.adding(Park(number + 1, 10))
    assert (len(parks.parks), parks.slept_since(0), parks.slept_since(590)) == (512, 6000, 100)


def test_catch_up_keeps_going_until_no_chore_is_left(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    scheduler, delays, done = schedule.Scheduler(tmp_path), [math.inf, 0.01], threading.Semaphore(0)

    def do_chores() -> float:
        delay = delays.pop()
        done.release()
        return delay

    monkeypatch.setattr(scheduler, "do_chores", do_chores)
    monkeypatch.setattr(schedule, "_SCHEDULER", scheduler)
    monkeypatch.setattr(schedule, "_ALARM", schedule._Alarm(scheduler))
    monkeypatch.setattr(schedule, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(schedule.cron, "tell_the_time", lambda: None)
    schedule.catch_up(30)
    assert done.acquire() and done.acquire()
    assert delays == []
