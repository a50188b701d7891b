"""Callers that ask for nothing, and work that shows no load."""

import socket
import time

import pytest

from seamless.lab import layout
from seamless.lab.clients import client_socket
from tests.driving import ask, eventually, read_until, says


def parks_again(vm):
    eventually(lambda: len(vm.events("parked")) == 2, 40, lambda: vm.api.why(vm.name))
    assert "apart from a connection that asked for nothing" in vm.events("parked")[1]


@pytest.mark.network
def test_health_checks_leave_it_parked_with_its_copies_and_do_not_keep_it_awake(vm):
    vm.start("nginx", 80)
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    vm.policy(idle_after="2s", keepalive_ports="7000")
    eventually(lambda: vm.connect(80).close() or time.sleep(0.3) or vm.status().state == "parked", 40)
    vm.park()
    for address in (vm.station.ipv4, vm.station.ipv6) * 3:
        vm.connect(80, address).close()
        assert ask(link, "ping") == "pong"
    vm.stays_parked(1.5)
    assert vm.get().startswith("HTTP/1.1 200 OK")
    assert vm.woke().endswith("to port 80")


@pytest.mark.parametrize("server", ["ssh", "smtp"])
def test_a_caller_gets_its_banner_and_the_vm_parks_again_in_the_same_sink(vm, server):
    vm.start_sshd()
    vm.start_gateway("waits.py", "banner")
    login = vm.login()
    vm.park()
    vm.stays_parked(2)  # A terminal's stamp is too coarse to tell what came just before the wake from what followed.
    with vm.connect({"ssh": 22, "smtp": 7000}[server]) as caller:
        assert read_until(caller).startswith((b"SSH-2.0", b"220 "))
    parks_again(vm)
    assert vm.gateway("sshd-session").mode == "copy", vm.status().gateways
    vm.park()
    assert vm.login().run("echo new") == "new"
    time.sleep(3)
    assert (vm.status().state, login.run("echo old")) == ("running", "old")


def test_only_the_wake_sources_wake_it(vm):
    vm.start("nginx", 80)
    vm.policy(wake_sources=layout.CLIENT.ipv6)
    vm.park()
    with pytest.raises(TimeoutError):
        vm.connect(80, prepare=lambda link: link.settimeout(1))
    vm.stays_parked()
    assert ask(vm.connect(80, vm.station.ipv6), "GET / HTTP/1.0\r\n\r") == "HTTP/1.1 200 OK"


def test_a_request_is_waited_for_even_if_it_came_before_the_watch(vm):
    vm.start_gateway("waits.py")
    (link := vm.connect(7000)).sendall(b"work\n")
    vm.policy(idle_after="1s")
    says(vm, "to port 7000 that waits for its answer")
    time.sleep(2)
    assert not vm.events("parked")
    vm.run("touch /tmp/go")
    assert read_until(link) == b"done\n"
    eventually(lambda: vm.events("parked"))


def test_so_is_a_long_poll_and_a_command_says_what_it_pauses(vm):
    with client_socket(layout.CLIENT.ipv4) as queue:
        queue.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        queue.bind(("", 7001))
        queue.listen()
        vm.start_gateway("waits.py", "poll")
        worker = vm.opened.enter_context(queue.accept()[0])
    assert read_until(worker) == b"next\n"
    vm.park()
    assert "a request of its own to 198.18.0.2 port 7001" in vm.events("work_paused")[0]
    vm.wake()
    worker.sendall(b"job\n")
    vm.policy(idle_after="1s")
    eventually(lambda: len(vm.events("parked")) == 2)


def test_in_tmux_a_sleeping_job_counts_and_the_status_bar_and_a_pager_do_not(vm):
    vm.start_sshd()
    login = vm.login()
    login.type(
        "TERM=xterm tmux new 'sleep 600; more /etc/services' \\; set status-interval 1 \\; set status-right %T\n"
    )
    login.expect(rb"\d\d:\d\d:\d\d")
    vm.policy(idle_after="9s")  # A terminal's stamp moves every 8 s.
    says(vm, "must keep running for sleep, run by root on pts/")
    vm.policy(idle_after="2s")
    vm.run("pkill -x sleep")
    eventually(lambda: vm.events("parked"), 60, lambda: vm.api.why(vm.name))


def test_why_names_who_uses_the_vm_and_the_line_for_a_monitor(vm):
    vm.start_sshd()
    vm.start("nginx", 80)
    vm.policy(idle_after="1h")
    login = vm.login()
    login.type("cat\n")
    eventually(lambda: login.type("x") or "(cat, run by root on pts/0)" in vm.api.why(vm.name).reason)

    def visit():
        time.sleep(3 - time.monotonic() % 3)
        vm.get()
        return [each for each in vm.api.why(vm.name).advice if "port 80" in each]

    (advice,) = eventually(visit, 90)
    says(vm, "(nginx, run by www-data)")
    assert advice.endswith('ignore_sources = ["198.18.0.2"] and probe_replies = [{ port = 80, http_status = 200 }]')
