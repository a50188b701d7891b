"""TCP keep-alive probes on connections that have no copy, in both directions."""

import contextlib
import resource
import socket
import threading
import time

import pytest

from seamless.lab import layout, network
from seamless.lab.clients import client_socket
from seamless.linux.programs import run
from seamless.linux.sockets import segment_counts
from tests.driving import ask, probe_often


@pytest.fixture
def guarded(vm):
    vm.policy(copies="off")
    return vm


def restart(host):
    host.kill()
    host.start()


@pytest.mark.network
@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_the_vms_own_probes_go_on_as_each_socket_would_send_them(host, guarded, family):
    def segments_in(seconds):
        before = [segment_counts(link)[1] for link in links]
        guarded.stays_parked(seconds)
        return [segment_counts(link)[1] - count for link, count in zip(links, before, strict=True)]

    guarded.start_gateway("store.py", "epoll")
    links = [guarded.connect(7000, getattr(guarded.station, family)) for _ in range(3)]
    assert [ask(link, f"probe {seconds}") for link, seconds in zip(links, (1, 600), strict=False)] == ["on", "on"]
    guarded.park()
    for _before_and_after_a_restart in range(2):
        often, seldom, never = segments_in(3.5)
        assert (often >= 2, seldom, never) == (True, 0, 0)
        restart(host)
    assert [ask(link, "ping") for link in links] == ["pong"] * 3


@contextlib.contextmanager
def distant_client():
    """Its frames queue behind about 0.4 s of filler. Not every kernel has netem."""
    client, nobody, done = network.inside(layout.CLIENT_NETNS), "198.18.0.240", threading.Event()

    def fill():
        with client_socket(nobody, socket.SOCK_DGRAM) as link:
            began = time.monotonic() - 0.55
            for tenths in range(600):
                if done.wait(max(0, began + tenths / 10 - time.monotonic())):
                    return
                link.sendto(bytes(958), (nobody, 9))

    run(*client, "ip", "neighbour", "replace", nobody, "lladdr", "02:00:00:00:00:01", "dev", "eth0")
    run(*client, "tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "80kbit", "burst", "1600", "limit", "1m")
    (filler := threading.Thread(target=fill)).start()
    try:
        yield
    finally:
        done.set()
        filler.join()
        run(*client, "tc", "qdisc", "delete", "dev", "eth0", "root")
        run(*client, "ip", "neighbour", "delete", nobody, "dev", "eth0")


@pytest.mark.long  # A busy machine could lengthen the queue beyond what the pause waits for.
def test_a_distant_peers_answer_to_the_parks_probe_is_no_cause_to_wake(guarded):
    guarded.start_gateway("store.py", "epoll")
    link = guarded.connect(7000)
    assert ask(link, "ping") == "pong"
    with distant_client():
        time.sleep(2)
        guarded.park()
        guarded.stays_parked(2)
    assert ask(link, "ping") == "pong"


def test_a_peer_that_has_lost_the_connection_wakes_the_vm(guarded):
    guarded.start_gateway("store.py", "epoll")
    link = guarded.connect(7000)
    assert ask(link, "probe 1") == "on"
    guarded.park()
    link.setsockopt(socket.IPPROTO_TCP, 19, 1)  # In repair mode it closes without a word.
    link.close()
    assert guarded.woke().startswith("TCP close from")


def test_the_probes_of_2500_peers_are_answered_also_after_a_restart(host, guarded):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    guarded.start("prlimit --nofile=4096 python3 /gateways/store.py epoll", 7000)
    links = []
    for _ in range(2500):
        links.append(guarded.connect(7000))
        assert ask(links[-1], "ping") == "pong"
    time.sleep(1)
    guarded.park()
    restart(host)
    for link in links[::25]:
        probe_often(link)
    guarded.stays_parked(4)
    assert {ask(link, "ping") for link in links[::25]} == {"pong"}
