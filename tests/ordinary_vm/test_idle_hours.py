"""Stock Debian guests on an ordinary network: leases of an hour, node-exporter's timers, a cron job and a login."""

import contextlib
import re
import time
from itertools import pairwise

import pytest

from seamless.lab import layout, network
from tests.driving import eventually
from tests.vm.real_vm import RealVm, checked, lab

PACKAGES = ("prometheus-node-exporter", "prometheus-node-exporter-collectors")
SECONDS = 7200
RUNS = "journalctl -u prometheus-node-exporter-apt -o short-unix -g Finished | cut -d. -f1"

pytestmark = [pytest.mark.long, pytest.mark.timeout(SECONDS + 1800)]


def lease_ends(vm):
    """dnsmasq rewrites the file in place, and drops a lease that has run out."""
    found = eventually(
        lambda: re.search(rf"(\d+) {vm.station.mac}", network.LEASES.read_text()), 5, lambda: "it ran out"
    )
    return int(found[1])


def shares_parked(vms):
    """Neither lease may run out meanwhile."""
    started, parked_seconds = time.monotonic(), dict.fromkeys(vms, 0)
    while (sampled := time.monotonic()) < started + SECONDS:
        time.sleep(0.5)
        statuses = {vm: vm.status() for vm in vms}
        for vm, status in statuses.items():
            parked_seconds[vm] += (status.state == "parked" and status.strategy == "swap") * (
                time.monotonic() - sampled
            )
            assert lease_ends(vm) > time.time()
    return [seconds / SECONDS for seconds in parked_seconds.values()]


def assert_ran_every(period, times, began, late_seconds):
    moments = [began, *(each for each in map(int, times.split()) if each > began), began + SECONDS]
    assert max(after - before for before, after in pairwise(moments)) <= period + late_seconds, moments


def test_it_is_parked_for_95_percent_of_two_idle_hours_by_command_and_by_policy(bridge_kind):
    with lab(bridge_kind, vms=2, packages=PACKAGES, lease_seconds=3600), contextlib.ExitStack() as opened:
        vms = by_command, by_policy = [
            opened.enter_context(checked(RealVm(each), bridge_kind)) for each in layout.VMS[:2]
        ]
        logins = [vm.login("-oServerAliveInterval=15") for vm in vms]
        for login, minutes in zip(logins, ("*/5", "2-59/5"), strict=True):  # Neither waits for the other's park.
            login.run(rf"echo '{minutes} * * * * root date +\%s >> /run/ran' > /etc/cron.d/job")
        began = int(time.time())
        by_policy.policy(idle_after="1min")
        by_command.park()
        shares = shares_parked(vms)
        for vm, how, share in zip(vms, ("command", "policy"), shares, strict=True):
            print(f"by {how}: parked for {share:.1%}, with {len(vm.events('woke'))} wakes")
        for vm, login in zip(vms, logins, strict=True):
            vm.api.policy(vm.name, {"idle_after": None})
            assert f"{vm.station.ipv4}/24" in login.run("ip -color=never -4 address show dynamic")
            assert_ran_every(300, login.run("cat /run/ran"), began, 10)
            assert_ran_every(900, login.run(RUNS), began, 60)
            vm.wake()
        assert min(shares) >= 0.95
