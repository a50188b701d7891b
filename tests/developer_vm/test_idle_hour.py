"""A Debian 12 guest as developers have it: chrony, stock timers, WireGuard, a container, a login and an editor."""

import contextlib
import subprocess
import threading
import time

import pytest

from seamless.lab import layout, network
from seamless.linux.programs import run
from tests.driving import ask, eventually, on_client, read_until
from tests.vm.real_vm import PATIENT, RealVm, checked, lab

PACKAGES = ("chrony", "wireguard-tools", "docker.io", "iptables", "busybox-static")
DEVICE = f"wg-{layout.SUFFIX}"
TUNNEL = ("198.19.5.1", "198.19.5.2")
HEALTH = "docker inspect -f '{{.State.Health.Status}}' box"
GUEST_SETUP = """
echo 'server 198.18.0.2 iburst' > /etc/chrony/sources.d/lab.sources; chronyc reload sources
ip link add wg0 up type wireguard; ip addr add {tunnel[1]}/24 dev wg0; echo {key} > /run/wg.key
wg set wg0 listen-port 51820 private-key /run/wg.key peer {peer} allowed-ips {tunnel[0]} persistent-keepalive 25
mkdir -p /tmp/box/bin; cp /bin/busybox /tmp/box/bin; ln -s busybox /tmp/box/bin/sh; echo boxed > /tmp/box/index.html
tar -C /tmp/box -c . | docker import - box
docker run -d --name box -p 8080:80 --security-opt apparmor=unconfined \
    --health-cmd 'busybox wget -qO- 127.0.0.1' box busybox httpd -f
"""


def _key_pair():
    private = run("wg", "genkey").strip()
    return private, run("wg", "pubkey", stdin=private.encode()).strip()


@contextlib.contextmanager
def _on_client(*command):
    with subprocess.Popen([*network.on_client(), *command], stdin=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def developer_lab(bridge_kind, tmp_path_factory):
    (own_key, own_public), (guest_key, guest_public) = _key_pair(), _key_pair()
    key_file = tmp_path_factory.mktemp("wireguard") / "key"
    key_file.write_text(own_key)
    with lab(bridge_kind, packages=PACKAGES, suite="bookworm"), _on_client("wireguard-go", "-f", DEVICE):
        vm = RealVm(layout.VMS[0])
        vm.run(GUEST_SETUP.format(tunnel=TUNNEL, key=guest_key, peer=own_public), timeout=300)
        peer = ("peer", guest_public, "endpoint", f"{vm.station.ipv4}:51820", "allowed-ips", TUNNEL[1])
        on_client("wg", "set", DEVICE, "private-key", key_file, *peer, "persistent-keepalive", "25")
        on_client("sh", "-ec", f"ip address add {TUNNEL[0]}/24 dev {DEVICE}; ip link set {DEVICE} up")
        yield


@pytest.fixture
def vm(developer_lab, bridge_kind):
    with checked(RealVm(layout.VMS[0]), bridge_kind) as vm:
        yield vm


def test_a_debian_12_guest_keeps_a_login_alive_from_the_sink(vm):
    login = vm.login(*PATIENT)
    shell = login.run(". /etc/os-release; echo $VERSION_ID $$")
    assert shell.startswith("12 ")
    vm.park()
    assert vm.gateway("sshd").mode == "copy", vm.status().gateways
    vm.stays_parked(5)
    assert login.run("echo $VERSION_ID $$") == shell


def _open_editor(vm):
    """A heartbeat every 5 s through `ssh -L`, to a server on the guest's loopback that echoes it."""
    vm.start_unit("editor", "epoll", port=7000)
    vm.opened.enter_context(_on_client("ssh", "-N", *PATIENT, f"-L{layout.CLIENT.ipv4}:7100:127.0.0.1:7000", vm.name))
    eventually(lambda: on_client("ss", "-Hltn", "sport = :7100"), 90)
    link, closing, beats = vm.connect(7100, layout.CLIENT.ipv4), threading.Event(), []
    assert ask(link, "ping") == "pong"

    def beat():
        while not closing.wait(5):
            link.sendall(b"n %d\n" % len(beats))
            beats.append(len(beats))

    (beater := threading.Thread(target=beat)).start()
    vm.opened.callback(closing.set)

    def edit():
        closing.set()
        beater.join()
        link.sendall(b"set file " + b"x" * 2000 + b"\n")
        assert read_until(link, b"stored\n").split() == [*(b"%d" % number for number in beats), b"stored"]

    return edit


@contextlib.contextmanager
def _left_alone(vm, editor):
    """With automatic parking on. Afterwards each of its services must answer."""
    login = vm.login(*PATIENT)
    eventually(lambda: login.run(f"sleep 1; {HEALTH}") == "healthy", 120)  # The first check waits for 30 s of running.
    edit = _open_editor(vm) if editor else lambda: None
    vm.policy(idle_after="20s", **({"heartbeat_max": "256 B"} if editor else {}))
    yield
    vm.await_state("parked")
    edit()
    vm.await_state("parked")
    assert on_client("curl", "-sI", TUNNEL[1]).startswith("HTTP/1.1 200")
    assert on_client("curl", "-s", f"{vm.name}:8080") == "boxed\n"
    assert "198.18.0.2" in login.run("chronyc -n sources")
    assert login.run(HEALTH) == "healthy"


def test_it_stays_parked_through_heartbeats_and_a_wireguard_handshake(vm):
    with _left_alone(vm, editor=True):
        vm.await_state("parked", 180)
        vm.park()
        handshakes = on_client("wg", "show", DEVICE, "latest-handshakes")
        eventually(lambda: time.sleep(2) or on_client("wg", "show", DEVICE, "latest-handshakes") != handshakes, 200)
        vm.stays_parked(5)


@pytest.mark.long
@pytest.mark.timeout(4500)
@pytest.mark.parametrize("editor", [False, True], ids=["login", "editor"])
def test_it_is_parked_for_nine_tenths_of_an_idle_hour(vm, editor):
    with _left_alone(vm, editor):
        started, parked_seconds = time.monotonic(), 0
        while (sampled := time.monotonic()) < started + 3600:
            time.sleep(0.5)
            parked_seconds += (vm.status().state == "parked") * (time.monotonic() - sampled)
        print(f"parked for {parked_seconds / 3600:.1%} of the hour, with {len(vm.events('woke'))} wakes")
    assert parked_seconds / 3600 >= 0.9
