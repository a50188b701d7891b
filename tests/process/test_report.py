import re
import shlex
import time

import pytest

from seamless.linux import cgroups
from tests.driving import ask, eventually

MIB = 1 << 20
BALLAST = "import socket, time; a = b'x' * (200 << 20); s = socket.create_server(('', 9)); time.sleep(999)"


def charged_bytes(vm):
    return cgroups.own_bytes(cgroups.memory_cgroup(vm.pid))


def test_the_report_agrees_with_the_cgroups_and_the_events(host, make_vm):
    parked, observed, busy = vms = [make_vm() for _ in range(3)]
    for vm in vms:
        vm.start_gateway("store.py", "epoll")
    parked.start(f"python3 -c {shlex.quote(BALLAST)}", 9)
    parked.policy(copies="off")
    observed.policy(observe_only="true", idle_after="1s", strategy="swap", resident_target="1 MiB")
    busy.policy(idle_after="1h")
    link, awake_bytes = busy.connect(7000), charged_bytes(parked)
    eventually(lambda: observed.events("would_park"), 60, lambda: host.api.why(observed.name))
    eventually(lambda: ask(link, "ping " + "x" * 500) and "port 7000" in host.api.why(busy.name).reason)
    status, _ = parked.park(strategy="swap"), host.api.report()
    fell_bytes = awake_bytes - cgroups.charged_bytes(cgroups.memory_cgroup(parked.pid))
    time.sleep(4)
    assert ask(parked.connect(7000), "ping") == "pong"
    eventually(lambda: parked.events("woke"))

    report = {each.name: each for each in host.api.report().vms}
    at = {each.kind: each.at for each in host.api.events(parked.name)}
    first, second, third = (report[vm.name] for vm in vms)
    assert first.parked_seconds == pytest.approx(at["woke"] - at["parked"], abs=1)
    told_bytes = int(re.search(r"freed (\d+) MiB", parked.events("parked")[0])[1]) * MIB
    figures = (first.saved_byte_seconds / first.parked_seconds, status.freed_bytes, told_bytes)
    assert fell_bytes > 100 * MIB
    assert figures == pytest.approx((fell_bytes,) * 3, rel=0.15)
    assert [(each.what, each.amount) for each in first.woken_by] == [("TCP connection from 198.18.0.2 to port 7000", 1)]
    assert first.median_wake_seconds == pytest.approx(parked.status().last_wake.seconds, rel=0.1, abs=0.001)
    assert (second.parked_seconds, second.would_park_seconds >= 4, "--no-observe-only" in second.advice) == (
        0,
        True,
        True,
    )
    assert second.would_save_byte_seconds / second.would_park_seconds == pytest.approx(charged_bytes(observed), rel=0.4)
    assert {each.what for each in third.kept_awake_by} & {
        "TCP data from 198.18.0.2 to port 7000",
        "TCP data from port 7000 to 198.18.0.2",
    }
