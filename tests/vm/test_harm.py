"""What a park must never do to a real guest."""

import contextlib
import socket

import pytest

from seamless.client import RolledBack
from seamless.lab import guests, layout
from seamless.lab.clients import KEEPALIVES
from tests.driving import ask, many_logins_stay_parked, read_until
from tests.vm.real_vm import PATIENT


def test_a_units_allow_list_holds_while_it_is_parked(vm):
    rules = ("IPAddressDeny=any", f"IPAddressAllow={layout.CLIENT.ipv4}")
    vm.start_unit("store", "epoll", "udp", port=7000, properties=rules)
    link = vm.connect(7000)
    vm.park(strategy="ram")
    assert "has an address filter" in vm.gateway("python3").reason
    stranger = vm.connect(7000, vm.station.ipv6, socket.SOCK_DGRAM, prepare=lambda link: link.settimeout(2))
    stranger.send(b"ping")
    with pytest.raises(TimeoutError):
        stranger.recv(100)
    assert ask(link, "ping") == "pong"


# It takes its memory at the moment when a balloon has taken a good part of what was free.
PATIENT_WORKER = """
import time
def free_mib():
    return next(int(line.split()[1]) >> 10 for line in open("/proc/meminfo") if line.startswith("MemFree"))
bytes(bytearray(b"x") * (300 << 20))
start = free_mib()
print("wait" + "ing", flush=True)
while free_mib() > start - 350:
    time.sleep(0.01)
print("got", len(b"x" * (550 << 20)) >> 20)
"""
KILLS = "grep oom_kill /proc/vmstat"


@pytest.mark.long
def test_a_balloon_gives_way_to_a_process_that_needs_its_pages(vm):
    login, kills = vm.login(*PATIENT), vm.run(f"cat > /tmp/worker.py; {KILLS}", PATIENT_WORKER.encode())
    login.type("python3 /tmp/worker.py\n")
    login.expect(b"waiting")
    with contextlib.suppress(RolledBack):
        vm.api.park(vm.name)
    vm.wake()
    login.expect(b"got 550")
    assert login.run(KILLS) == kills


@pytest.mark.long
def test_a_guest_that_is_short_of_memory_is_not_checkpointed(vm):
    vm.start_unit("store", "epoll", port=7000)
    link, kills = vm.connect(7000), vm.run(KILLS)
    digest = ask(link, "grow 30")
    available = "$(awk '/MemAvailable/ {print $2 - 45000}' /proc/meminfo)K"
    vm.run(f"mount --mkdir -t tmpfs -o size=1G tmpfs /run/hog; head -c {available} /dev/zero > /run/hog/file")
    vm.opened.callback(vm.run, "umount /run/hog")
    vm.park(strategy="ram")
    assert "too little memory available" in vm.gateway("python3").reason
    assert (ask(link, "digest"), vm.run(KILLS)) == (digest, kills)


def test_no_clock_goes_back_and_no_timer_comes_late_after_a_graft(vm):
    vm.start_unit("store", "epoll", port=7000)
    link = vm.connect(7000)
    vm.park()
    readings = [float(ask(link, "clock"))]
    vm.stays_parked(5)
    assert ask(link, "later 1") == "set"
    readings.append(float(ask(link, "clock")))
    vm.wake()
    assert read_until(link) == b"timer\n"
    readings.append(float(ask(link, "clock")))
    assert readings == sorted(readings)
    assert (readings[1] - readings[0] < 0.2, readings[2] - readings[1] >= 1) == (True, True)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_hundred_logins_park_and_stay_parked(vm):
    many_logins_stay_parked(vm)


@pytest.mark.long
def test_a_vm_with_a_fifth_of_a_core_parks_with_its_impatient_login(vm):
    login = vm.login(*KEEPALIVES)
    vm.policy(hold_deadline=None)
    with guests.throttled(vm.name, 0.2):
        vm.park()
        vm.stays_parked(7)
        assert (vm.gateway("sshd").mode, login.run("echo still here")) == ("copy", "still here")
