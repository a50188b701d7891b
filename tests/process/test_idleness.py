"""Automatic parking, with real traffic. The rules about CPU, disk and timers are tested on a real VM."""

import re
import socket
import threading
import time
import urllib.request

import pytest

from seamless.client import Refused, SeamlessError
from seamless.lab import layout
from seamless.lab.clients import client_socket
from seamless.linux import libc
from tests.driving import ask, eventually, on_client

OFTEN = ("-oServerAliveInterval=1", "-oServerAliveCountMax=5")


def parks_by_itself(vm, seconds=40):
    eventually(lambda: vm.status().state == "parked", seconds, lambda: vm.api.why(vm.name))
    vm.park()


def never_parks(vm, keep_busy, seconds=7):
    for _ in range(seconds * 2):
        keep_busy()
        time.sleep(0.5)
    assert not vm.events("parked") + vm.events("turned_round")
    return vm.api.why(vm.name).reason


def test_keepalives_pings_and_arp_neither_prevent_a_park_nor_end_it(vm):
    vm.start_sshd()
    login = vm.login(*OFTEN)
    pinger = threading.Thread(target=on_client, args=("ping", "-c40", "-i0.3", vm.name))
    pinger.start()
    vm.opened.callback(pinger.join)
    vm.policy(idle_after="4s")
    for _ in range(2):
        parks_by_itself(vm)
        on_client("ip", "neighbour", "flush", "all")
        vm.stays_parked(2)
        assert login.run("echo used") == "used"
        assert "sshd-session needs the VM for a keystroke" in vm.woke() == vm.api.why(vm.name).last_wake.cause


@pytest.mark.parametrize("kind", ["new TCP", "old TCP", "UDP"])
def test_steady_light_traffic_never_parks(vm, kind):
    vm.start_gateway("store.py", "epoll", "udp")
    old, datagrams = vm.connect(7000), vm.connect(7000, kind=socket.SOCK_DGRAM)
    vm.policy(idle_after="3s")
    use = {
        "new TCP": lambda: ask(vm.connect(7000), "ping"),
        "old TCP": lambda: ask(old, "ping"),
        "UDP": lambda: datagrams.send(b"ping") and datagrams.recv(10),
    }
    reason = never_parks(vm, use[kind])
    assert kind[-3:] in reason
    assert "198.18.0.2" in reason


def test_a_monitor_stays_green_and_neither_keeps_the_vm_awake_nor_wakes_it(host, vm):
    vm.start("nginx", 80)
    vm.start_sshd()
    replies = '[{ port = 22 }, { port = 80, http_status = 200, http_body = "asleep" }]'
    host.configure(rest=f'[[vm]]\nmatch = "vm*"\nignore_sources = ["198.18.0.2"]\nprobe_replies = {replies}')
    host.api.reload()
    vm.opened.callback(host.api.reload)
    vm.opened.callback(host.configure)
    vm.policy(idle_after="3s")
    eventually(lambda: vm.get().startswith("HTTP/1.1 200 OK") and vm.status().state == "parked", 40)
    vm.park()
    for _ in range(3):
        assert on_client("curl", "-sf", vm.name) == "asleep"
        vm.connect(22).close()
    vm.stays_parked(1)
    assert "<html" in on_client("curl", "-sf", f"http://[{vm.station.ipv6}]/")  # Not from the monitor's address.


def test_a_vm_that_flaps_is_backed_off(vm):
    vm.start("nginx", 80)
    vm.policy(idle_after="2s")
    for _ in range(3):
        parks_by_itself(vm)
        vm.get()
        vm.woke()
    eventually(lambda: "back" in vm.api.why(vm.name).reason, 10, lambda: vm.api.why(vm.name))


def test_observe_only_reports_and_does_not_park(vm):
    vm.policy(idle_after="2s", observe_only="true")
    eventually(lambda: vm.events("would_park"))
    assert vm.events("would_park")[0].startswith("would have parked (idle for 2s) and freed about")
    assert not vm.events("parked")


def test_a_park_ends_at_its_longest_time(vm):
    vm.policy(max_park="2s")
    vm.api.park(vm.name)  # A slow park may be over as soon as it is complete.
    assert "max_park" in vm.woke()


def test_the_guest_can_inhibit_parking_and_ask_for_it(vm):
    vm.run(
        "setsid python3 /run/host/agent inhibit --why backup -- "
        "sh -c 'until [ -e /tmp/done ]; do sleep 0.2; done' >/dev/null 2>&1 &"
    )
    vm.policy(idle_after="1h")
    eventually(lambda: "backup" in vm.api.why(vm.name).reason)
    with pytest.raises(Refused, match=r"inhibits parking.*backup"):
        vm.park()
    vm.run("touch /tmp/done; while pgrep -f '[a]gent inhibit'; do sleep 0.1; done; python3 /run/host/agent park")
    parks_by_itself(vm)


def test_hooks_run_before_a_park_and_after_a_wake(vm):
    for folder, script in (
        ("before-park.d", "cat /tmp/objection 2>/dev/null && exit 1; :"),
        ("after-wake.d", "touch /tmp/woke"),
    ):
        hook = vm.root / "etc/seamless-agent" / folder / "hook"
        hook.parent.mkdir(parents=True)
        hook.write_text(f"#!/bin/sh\n{script}\n")
        hook.chmod(0o755)
    vm.park()
    assert not (vm.root / "tmp/woke").exists()
    vm.wake()
    eventually((vm.root / "tmp/woke").exists)
    vm.run("echo jobs are queued > /tmp/objection")
    with pytest.raises(SeamlessError, match="jobs are queued"):
        vm.park()


def test_keep_awake_wakes_and_holds(vm):
    vm.park()
    with vm.api.keep_awake(vm.name, "a backup"):
        assert not vm.is_paused()
        with pytest.raises(Refused, match="kept awake for a backup"):
            vm.park()


def test_room_is_made_before_a_wake_on_a_full_host(host, make_vm):
    wanted, idle = make_vm(), make_vm()
    wanted.start("nginx", 80)
    wanted.park(strategy="swap")
    idle.policy(idle_after="1h", strategy="swap")
    eventually(
        lambda: re.search(r"no use seen in \d\ds", idle.api.why(idle.name).reason), 30, lambda: idle.api.why(idle.name)
    )
    host.configure(daemon='memory_reserve = "1000 GiB"')
    host.api.reload()
    try:
        time.sleep(3)
        assert wanted.get().startswith("HTTP/1.1 200 OK")
    finally:
        host.configure()
        host.api.reload()
    order = [(each.vm, each.kind) for each in host.api.events() if each.vm in (wanted.name, idle.name)]
    assert order[-2:] == [(idle.name, "parked"), (wanted.name, "woke")]


def test_a_log_shippers_connection_neither_prevents_a_park_nor_ends_it(vm):
    with client_socket(layout.CLIENT.ipv4) as collector:
        collector.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        collector.bind(("", 7000))
        collector.listen()
        vm.run("cp /usr/bin/python3 /usr/local/bin/fluent-bit")
        vm.start("/usr/local/bin/fluent-bit /gateways/store.py epoll dial", 7000)
        link = vm.opened.enter_context(collector.accept()[0])
    vm.policy(idle_after="3s")
    eventually(
        lambda: (link.send(b"clock\n") and time.sleep(0.2)) or vm.status().state == "parked",
        40,
        lambda: vm.api.why(vm.name),
    )
    vm.park()
    assert "ignore_processes" in vm.gateway("fluent-bit").reason
    link.send(b"clock\n")
    vm.stays_parked(1)


def test_metrics_count_parks_and_wakes(vm):
    vm.park()
    with libc.in_network(layout.netns_path(layout.HOST_NETNS)):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open("http://127.0.0.1:9478/metrics").read().decode()
    assert f'seamless_vm_parked{{vm="{vm.name}"}} 1.0' in text
    assert 'phase="pause"' in text


def test_a_bad_reload_keeps_the_old_settings(host, vm):
    host.configure(rest='idle_aftr = "20s"')
    vm.opened.callback(host.configure)
    with pytest.raises(Refused, match=r"line \d+.*idle_after"):
        host.api.reload()
    assert vm.park().strategy == "ram"
