"""The addresses of a parked guest with no agent, at a real dnsmasq on the client host."""

import contextlib
import socket
import struct
import subprocess
import time

import pytest

from seamless.lab import layout, network
from seamless.lab.clients import client_socket
from seamless.linux import libc
from seamless.linux.programs import run
from seamless.network import dhcp, dhcp6
from seamless.network.frames import packed_mac
from tests.driving import eventually
from tests.nftables import dropping
from tests.unit.network.dhcp_samples import DUID, RAPID_COMMIT, REQUEST, SOLICIT, message6, option, options_of

CLIENT = network.inside(layout.CLIENT_NETNS)
LEASED, SPARE, LEASED6 = "198.18.0.230", "198.18.0.231", "2001:2::d6"
RANGE6 = f"--dhcp-range={LEASED6},{LEASED6},64,2m"


class Dnsmasq:
    def __init__(self, folder):
        self._leases, self._log, self._process = folder / "leases", folder / "log", None

    def start(self, *options, leases=""):
        self._leases.write_text(leases)
        own = ("--conf-file=/dev/null", "--port=0", "--user=root", "--pid-file=", "--interface=eth0", "-k")
        files = (f"--dhcp-leasefile={self._leases}", f"--log-facility={self._log}")
        self._process = subprocess.Popen([*CLIENT, "dnsmasq", *own, *files, *options])
        eventually(lambda: "IP range" in self.log())

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def lease(self, address):
        """Its end, MAC address or IAID, address, name and identifier. The file is rewritten in place."""
        lines = eventually(lambda: [each for each in self._leases.read_text().splitlines() if address in each])
        return lines[0].split()

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait(10)
        print(self.log())


@pytest.fixture
def bare(vm):
    vm.lose_channel()
    return vm


@pytest.fixture
def dnsmasq(bare, tmp_path):
    with contextlib.ExitStack() as stack:
        stack.callback((server := Dnsmasq(tmp_path)).stop)
        yield server


@pytest.fixture
def other(make_vm):
    """Another machine on the bridge."""
    return make_vm()


def watched(vm):
    vm.policy(idle_after="1h")
    eventually(lambda: "watching" in vm.api.why(vm.name).reason, 30, lambda: vm.api.why(vm.name))


def lease_ipv6(vm, is_rapid):
    """As a client does."""
    eventually(
        lambda: not vm.run("ip -6 address show tentative") and not run(*CLIENT, "ip", "-6", "a", "s", "tentative")
    )
    with libc.in_network(layout.netns_path(vm.namespace)):
        servers = ("ff02::1:2", 547, 0, socket.if_nametoindex("eth0"))
    with client_socket("::", socket.SOCK_DGRAM, vm.namespace) as link:
        link.bind(("::", 546))
        # The name comes first, and is so long that the rest lies beyond what the watch keeps of other frames.
        name, wish = (
            option(39, b"\1\4web1\x3f" + b"x" * 63 + b"\x3f" + b"y" * 63 + b"\0"),
            option(3, b"\0\0\0\7" + bytes(8)),
        )
        link.sendto(message6(SOLICIT, 1, name, wish, RAPID_COMMIT * is_rapid), servers)
        offer = options_of(link.recv(1500))
        if not is_rapid:
            link.sendto(message6(REQUEST, 2, name, option(2, offer[2]), option(3, offer[3])), servers)
            link.recv(1500)
    vm.run(f"ip address add {LEASED6}/128 dev eth0 nodad")


def offered_to(vm):
    """What the server offers a new client that would like the guest's address."""
    mac = bytes.fromhex(vm.station.mac.replace(":", ""))
    header = struct.pack("!BBBxI2xH16x6s202x4s", 1, 1, 6, 77, 0x8000, mac, bytes.fromhex("63825363"))
    with client_socket("0.0.0.0", socket.SOCK_DGRAM, vm.namespace) as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        link.bind(("", 68))
        options = b"\x35\1\1\x3d\4\0new\x32\4" + socket.inet_aton(LEASED) + b"\xff"
        link.sendto((header + options).ljust(300, b"\0"), ("255.255.255.255", 67))
        return socket.inet_ntoa(link.recv(1500)[16:20])


@pytest.mark.network
@pytest.mark.parametrize("is_rapid", [False, True])
def test_a_dhcpv6_address_is_rebound_even_after_a_restart_of_the_daemon(bare, dnsmasq, host, is_rapid):
    dnsmasq.start(RANGE6)
    watched(bare)
    lease_ipv6(bare, is_rapid)
    end, *granted = dnsmasq.lease(LEASED6)
    assert granted == ["7", LEASED6, "web1", DUID.hex(":")]
    time.sleep(3)
    bare.park()
    eventually(lambda: dnsmasq.lease(LEASED6)[0] > end, 30, dnsmasq.log)
    time.sleep(6)  # An answer that the gate had missed would have it try again.
    end = dnsmasq.lease(LEASED6)[0]
    assert dnsmasq.log().count("DHCPREBIND") == 1
    bare.stays_parked()
    host.stop()
    host.start()
    eventually(lambda: dnsmasq.lease(LEASED6)[0] > end, 30, dnsmasq.log)
    assert dnsmasq.lease(LEASED6)[1:] == granted
    eventually(bare.is_paused)
    assert not bare.events("woke")


def test_dnsmasq_takes_a_rebind_that_is_made_from_its_own_records(bare, dnsmasq):
    dnsmasq.start(RANGE6)
    lease_ipv6(bare, is_rapid=True)
    end, *granted = dnsmasq.lease(LEASED6)
    lease = dhcp.Lease(bare.station.mac, LEASED6, dhcp6.identity(DUID, 7, LEASED6))
    time.sleep(2)
    with libc.in_network(layout.netns_path(bare.namespace)), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
        wire.sendto(dhcp6.renewal(packed_mac(lease.mac), lease, 1), ("eth0", 0))
    eventually(lambda: dnsmasq.lease(LEASED6)[0] > end, 30, dnsmasq.log)
    assert dnsmasq.lease(LEASED6)[1:] == granted


@pytest.mark.network
def test_another_machine_finds_that_its_ipv6_address_is_taken(bare, other):
    bare.run(f"ip address add {LEASED6}/128 dev eth0 nodad")
    bare.park()
    for _ in ("the guest is asked", "the gate knows"):
        other.run(f"ip address add {LEASED6}/128 dev eth0")
        eventually(lambda: LEASED6 in other.run("ip -6 address show dadfailed"), 10)
        other.run(f"ip address delete {LEASED6}/128 dev eth0")
        eventually(bare.is_paused)
    other.run("ip address add 2001:2::d7/128 dev eth0")
    eventually(lambda: "2001:2::d7" in other.run("ip -6 address show -tentative"), 10)
    assert not bare.events("woke")


def test_an_ipv4_lease_that_was_never_seen_is_renewed_once_its_address_is_asked_for(bare, dnsmasq):
    bare.run(f"ip -4 address flush dev eth0; ip address add {LEASED}/24 dev eth0")
    end = str(int(time.time()) + 100)
    dnsmasq.start(f"--dhcp-range={LEASED},{SPARE},1h", leases=f"{end} {bare.station.mac} {LEASED} web1 ff:01:02\n")
    bare.park()
    run(*CLIENT, "ping", "-c1", "-W5", LEASED)
    eventually(lambda: dnsmasq.lease(LEASED)[0] > end, 30, dnsmasq.log)
    assert dnsmasq.lease(LEASED)[1:] == [bare.station.mac, LEASED, "web1", "ff:01:02"]
    assert not bare.events("woke")


@pytest.mark.network
@pytest.mark.parametrize("drops_pings", [False, True])
@pytest.mark.parametrize("is_known", [False, True])
def test_an_address_whose_lease_has_run_out_is_not_offered_to_another(bare, other, dnsmasq, is_known, drops_pings):
    bare.run(f"ip -4 address flush dev eth0; ip address add {LEASED}/24 dev eth0")
    insists = ("--dhcp-host=id:ff:01:02,set:named", "--dhcp-host=id:00:6e:65:77,set:named", "--dhcp-ignore=tag:!named")
    run_out = f"{int(time.time()) - 1} {bare.station.mac} {LEASED} web1 ff:01:02\n"
    dnsmasq.start(f"--dhcp-range={LEASED},{SPARE},1h", *insists, leases=run_out)
    with dropping(bare.namespace, "icmp type echo-request" if drops_pings else "tcp dport 1"):
        bare.park()
        if is_known:
            subprocess.run([*CLIENT, "ping", "-c1", "-W2", LEASED], check=False)
        run(*CLIENT, "ip", "neighbour", "flush", "all")
        assert offered_to(other) == SPARE
    assert "DHCPACK" not in dnsmasq.log()
    assert not bare.events("woke")
