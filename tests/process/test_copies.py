"""What a copy does in the sink, and what it carries home."""

import os
import socket
import time
from pathlib import Path

import pytest

from seamless.lab import layout
from seamless.lab.clients import client_socket
from seamless.linux import cgroups, procfs
from tests.driving import ask, eventually, probe_often, read_until
from tests.victims import sink_pid


def parked_with_copy(vm, *arguments, address=None):
    vm.start_gateway("store.py", *arguments)
    link = vm.connect(7000, address)
    assert ask(link, "ping") == "pong"
    vm.park()
    assert vm.gateway("python3").mode == "copy", vm.status().gateways
    return link


@pytest.mark.parametrize("loop", ["select", "poll", "epoll", "threads", "fork"])
def test_a_write_acknowledged_while_parked_is_there_after_the_wake(vm, loop):
    link = parked_with_copy(vm, loop)
    assert ask(link, "set colour green") == "stored"
    identity = ask(link, "pid")
    vm.stays_parked()
    assert ask(link, "open") == "True"
    assert "(its copy called " in vm.woke()
    assert (ask(link, "get colour"), ask(link, "pid")) == ("green", identity)


@pytest.mark.parametrize("loop", ["epoll", "threads"])
def test_memory_that_came_and_went_is_replayed_past_the_originals_seccomp_filter(vm, loop):
    link = parked_with_copy(vm, loop, "seccomp")
    for megabytes in (8, 2, 5):
        digest = ask(link, f"grow {megabytes}")
        vm.stays_parked()
        vm.wake()
        assert ask(link, "digest") == digest
        vm.park()


def test_socket_options_epoll_registrations_and_alarms_are_replayed(vm):
    vm.start_gateway("store.py", "epoll")
    link, other = vm.connect(7000), vm.connect(7000)
    assert ask(other, "ping") == "pong"
    vm.park()
    assert [ask(link, line) for line in ("no-delay 1", "mute", "alarm 3")] == ["1", "done", "set"]
    vm.stays_parked()
    vm.wake()
    other.sendall(b"ping\n")
    assert read_until(link) == b"alarm\n"
    other.setblocking(False)
    with pytest.raises(BlockingIOError):
        other.recv(1)
    other.settimeout(30)
    assert (ask(link, "no-delay"), ask(link, "mute"), read_until(other)) == ("1", "done", b"pong\n")


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_tcp_and_udp_are_answered_over_both_families(vm, family):
    address = getattr(vm.station, family)
    link = parked_with_copy(vm, "epoll", "udp", address=address)
    datagrams = vm.connect(7000, address, socket.SOCK_DGRAM)
    datagrams.send(b"set by udp")
    assert (datagrams.recv(100), ask(link, "get by")) == (b"stored", "udp")
    vm.stays_parked()
    datagrams.send(b"open")
    assert datagrams.recv(100) == b"True"
    assert "on UDP port 7000" in vm.woke()
    assert ask(link, "get by") == "udp"


@pytest.mark.parametrize("kind", ["posix", "sysv"])
def test_touching_shared_memory_stops_the_copy(vm, kind):
    link = parked_with_copy(vm, "epoll", "shared")
    assert ask(link, "ping") == "pong"
    vm.stays_parked()
    assert ask(link, f"bump {kind}") == "1"
    assert "touched shared memory" in vm.woke()
    assert ask(link, f"bump {kind}") == "2"
    assert vm.run("od -An -N1 -tu1 /dev/shm/counter") == ("2" if kind == "posix" else "0")
    assert "POSIX" in vm.run("cat /proc/locks")


def test_sending_from_shared_memory_stops_the_copy(vm):
    link = parked_with_copy(vm, "epoll", "shared")
    assert ask(link, "send-shared") == "\x001"
    assert "called sendto" in vm.woke()


def test_a_gateway_with_awkward_descriptors_is_copied_and_its_log_stays_whole(vm):
    link = parked_with_copy(vm, "epoll", "descriptors")
    assert ask(link, "ping") == "pong"
    vm.stays_parked()
    with (vm.root / "tmp/log").open("a") as log:
        log.write("from another writer\n")
    assert ask(link, "log from the gateway") == "17"
    assert "called write" in vm.woke()
    assert vm.run("cat /tmp/log") == "from another writer\nfrom the gateway"
    assert ask(link, "netlink") == "True"


def test_a_gateway_with_a_replaced_library_is_copied(vm):
    vm.run("cp /usr/lib/x86_64-linux-gnu/libz.so.1 /tmp/libold.so")
    vm.start_gateway("store.py", "epoll", "library")
    vm.run("echo upgraded > /tmp/new && mv /tmp/new /tmp/libold.so")
    link = vm.connect(7000)
    vm.park()
    assert ask(link, "ping") == "pong"
    vm.stays_parked()


@pytest.mark.parametrize("seconds", [0.8, 5])
def test_input_waits_for_a_copy_that_is_at_work_but_not_for_long(vm, seconds):
    vm.start_gateway("store.py", "epoll")
    busy, waiting = vm.connect(7000), vm.connect(7000)
    assert ask(waiting, "ping") == "pong"
    vm.park()
    busy.sendall(f"work {seconds}\n".encode())
    time.sleep(0.2)
    assert (ask(waiting, "ping"), read_until(busy)) == ("pong", b"done\n")
    if seconds < 1:
        vm.stays_parked()
    else:
        assert "its copy did not read it" in vm.woke()


def test_threads_in_timed_futex_waits_spin_neither_in_the_sink_nor_at_home(vm):
    link = parked_with_copy(vm, "epoll", "futexes")
    assert ask(link, "set moved yes") == "stored"
    sink_ticks = _sink_cpu_ticks()
    vm.stays_parked(4)
    assert vm.gateway("python3").mode == "copy"
    assert _sink_cpu_ticks() - sink_ticks < 100  # A spinning thread would have had 400.
    before = float(ask(link, "cpu"))
    time.sleep(4)
    assert float(ask(link, "cpu")) - before < 1


def _sink_cpu_ticks():
    return sum(sum(map(int, procfs.text(f"/proc/{pid}/stat").rpartition(")")[2].split()[11:13])) for pid in _copies())


def _copies():
    return set(cgroups.members(cgroups.memory_cgroup(sink := sink_pid()))) - {sink}


def test_a_copy_sees_only_cpu_numbers_that_its_original_could(vm):
    link = parked_with_copy(vm, "epoll", "pinned")
    (copy,) = _copies()
    own = max(os.sched_getaffinity(0))
    assert (os.sched_getaffinity(copy), {ask(link, "core") for _ in range(50)}) == ({own}, {str(own)})
    vm.stays_parked()


def test_a_copy_does_not_share_the_daemons_standing_with_the_oom_killer(host, vm):
    score = Path(f"/proc/{host.process.pid}/oom_score_adj")
    vm.opened.callback(score.write_text, score.read_text())
    score.write_text("300")  # A lower one takes a capability that CI may lack.
    parked_with_copy(vm, "epoll")
    assert [procfs.text(f"/proc/{pid}/oom_score_adj") for pid in _copies()] == ["0\n"]


def test_a_periodic_task_waits_for_the_wake(vm):
    vm.start_gateway("store.py", "epoll", "chore")
    link = vm.connect(7000, prepare=probe_often)
    assert ask(link, "set colour blue") == "stored"
    vm.park()
    assert ask(link, "chores") == "begun"  # Not earlier: one that fell due during the checkpoint would run at once.
    vm.stays_parked(4)
    assert (ask(link, "get colour"), vm.gateway("python3").mode) == ("blue", "copy")


def test_a_signal_with_no_input_makes_a_guard_and_the_next_request_wakes(vm):
    link = parked_with_copy(vm, "epoll")
    assert ask(link, "alarm 1") == "set"
    eventually(lambda: vm.gateway("python3").mode == "guard")
    assert "with no input to cause it" in vm.gateway("python3").reason
    vm.stays_parked(1)
    link.sendall(b"ping\n")
    assert {read_until(link), read_until(link)} == {b"alarm\n", b"pong\n"}
    assert vm.woke().startswith("input from 198.18.0.2")


def test_a_call_through_the_32_bit_entry_stops_the_copy(vm):
    link = parked_with_copy(vm, "threads", "code")
    assert ask(link, "int80") == ask(link, "pid").split()[0]
    assert "32-bit" in vm.woke()


def test_a_connection_that_the_vm_opened_is_kept_alive(vm):
    with client_socket(layout.CLIENT.ipv4) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", 7000))
        listener.listen()
        vm.start_gateway("store.py", "epoll", "dial")
        tunnel = vm.opened.enter_context(listener.accept()[0])
    tunnel.settimeout(30)
    for _ in range(2):
        vm.park()
        assert ask(tunnel, "ping") == "pong"
        vm.stays_parked()
        assert ask(tunnel, "open") == "True"


def test_a_client_that_closes_wakes_the_vm_and_is_closed_in_turn(vm):
    link = parked_with_copy(vm, "epoll")
    link.sendall(b"ping\n")
    link.shutdown(socket.SHUT_WR)
    assert b"".join(iter(lambda: link.recv(100), b"")) == b"pong\n"
    assert vm.woke().startswith("TCP close")
