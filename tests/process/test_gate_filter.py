"""The filter of a sleeping VM's gate on a real tap, in a network namespace that ends with the test. Needs root."""

import os
import select
import socket
import struct

import pytest

from seamless.linux.libc import CLONE_NEWNET, Call, in_network, syscall
from seamless.linux.programs import run
from seamless.network import replies, taps
from seamless.network.frames import SYN
from seamless.network.gate import Gate
from seamless.network.linux_bridge import BridgeDiversion
from seamless.network.plan import Plan, Rules
from seamless.protocol.inventory import Firewall
from seamless.protocol.nic import Nic
from tests.unit.samples import BROADCAST, PEER, PEER6, PEER_MAC, VM, VM6, VM_MAC, arp, ip, ping, tagged, tcp, udp

OTHER, OTHER6, ON_VLAN = "192.0.2.11", "2001:db8::11", "198.51.100.10"
OTHER_MAC, GROUP = bytes.fromhex("525400000002"), bytes.fromhex("333300000001")
MAGIC = BROADCAST + VM_MAC * 16
NIC = Nic(VM_MAC.hex(":"), "vnet0", "br0", False)
PLAN = Plan((VM, VM6), (VM, VM6, ON_VLAN), (), Firewall())


def to(mac, frame):
    return mac + frame[6:]


def solicitation(address, kind=135):
    message = struct.pack("!B7x", kind) + socket.inet_pton(socket.AF_INET6, address)
    return to(GROUP, ip(58, message, PEER6, "ff02::1"))


def about_groups(kind):
    return to(GROUP, ip(0, bytes([58, 0, 5, 2, 0, 0, 1, 0, kind]) + bytes(27), PEER6, "ff02::1"))


OTHERS_REQUESTS = [arp(OTHER), solicitation(OTHER6)]
NOISE = [
    *OTHERS_REQUESTS,
    *(about_groups(143), about_groups(131), solicitation(PEER6, kind=133)),
    to(BROADCAST, udp(137, bytes(1400), vm="192.0.2.255")),
    to(GROUP, udp(5353, vm="ff02::fb", peer=PEER6)),
    to(GROUP, udp(547, vm="ff02::1:2", peer=PEER6)),
    to(GROUP, ip(112, bytes(20), vm="224.0.0.18")),
    to(BROADCAST, udp(9, BROADCAST + bytes.fromhex("0a0b0c0d0e0f") * 16)),
    to(OTHER_MAC, tcp(80, bytes(500), vm=OTHER)),
    to(OTHER_MAC, ping(vm=OTHER)),
    GROUP + PEER_MAC + b"\x88\xb5" + bytes(50),
]
NEEDED = [
    *(tcp(80, flags=SYN), udp(5353, vm=OTHER), to(VM_MAC, arp(OTHER)), VM_MAC + PEER_MAC + b"\x88\xb5" + bytes(50)),
    *(arp(VM), arp(ON_VLAN), solicitation(VM6)),
    *(arp(PEER), arp(OTHER).replace(b"\6\4\0\1", b"\6\4\0\2"), solicitation(PEER6, kind=136)),  # Neighbours move.
    *(about_groups(130), solicitation(PEER6, kind=134)),
    *(to(mac, udp(port, vm="255.255.255.255")) for mac in (BROADCAST, OTHER_MAC) for port in (67, 68)),
    to(GROUP, udp(546, vm="ff02::1", peer=PEER6)),
    to(GROUP, tcp(80)),
    BROADCAST + PEER_MAC + b"\x08\x42" + MAGIC,
    to(OTHER_MAC, udp(9, MAGIC, vm=OTHER)),
    to(GROUP, udp(9, MAGIC, vm="ff02::1", peer=PEER6)),
]
LAST = VM_MAC + PEER_MAC + b"\x88\xb6" + bytes(50)


class Link:
    """A VM's tap on a bridge, diverted to a gate. The test reads in the place of the gate's pump."""

    def __init__(self):
        commands = [
            *("link add br0 type bridge mcast_snooping 0", "tuntap add vnet0 mode tap"),
            *(f"link set {each} addrgenmode none mtu 9000" for each in ("br0", "vnet0")),
            *("link set vnet0 master br0", "link set br0 up", "link set vnet0 up"),
        ]
        run("ip", "-batch", "-", stdin="\n".join(commands).encode())
        self.vm, self.neighbour = (taps.open_gate_tap(each, "vnet0") for each in ("vnet0", "vnet1"))
        taps.set_master("vnet1", "br0")
        self.host = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        self.nic = BridgeDiversion(NIC, "uuid")
        self.nic.open()
        self.nic.divert()

    def sleep(self, plan=PLAN, said=()):
        self.gate = Gate(Rules(plan, ()), lambda _: None, lambda _: None)
        for frame in said:
            self.gate.from_vm(self.nic, frame)
        assert self.gate.sleep()
        self.gate.filter_noise([self.nic])

    def passed(self, frames, bridged=False):
        """The kernel takes the outer VLAN tag out of a frame that is `bridged`, and leaves it in any other."""
        found = []
        for frame in (*frames, tagged(LAST) if bridged else LAST):
            os.write(self.neighbour, frame) if bridged else self.host.sendto(frame, ("vnet0", 0))
        while not (found and found[-1].endswith(LAST[12:])):
            assert select.select([self.nic.outer], [], [], 60)[0]
            found.append(os.read(self.nic.outer, 1 << 16))
        return found[:-1]

    def close(self):
        self.nic.close()
        self.host.close()
        os.close(self.vm), os.close(self.neighbour)


@pytest.fixture
def link():
    with in_network(f"/proc/{os.getpid()}/ns/net"):  # for the way back
        syscall(Call.UNSHARE, CLONE_NEWNET)
        link = Link()
        yield link
        link.close()


@pytest.mark.parametrize(("tags", "bridged"), [(0, False), (1, False), (2, False), (1, True), (2, True)])
def test_a_sleeping_gate_gets_what_it_could_act_on_and_no_noise(link, tags, bridged):
    noise, needed = NOISE, NEEDED
    for _ in range(tags):
        noise, needed = list(map(tagged, noise)), list(map(tagged, needed))
    link.sleep()
    assert link.passed([*noise, *needed], bridged) == needed


@pytest.mark.parametrize("let_run", [Gate.open, Gate.run_briefly])
def test_a_vm_that_runs_gets_everything(link, let_run):
    link.sleep()
    let_run(link.gate)
    assert link.passed(NOISE) == NOISE
    link.gate.filter_noise([link.nic])
    assert link.passed(NOISE) == NOISE


def test_the_noise_is_filtered_again_after_a_brief_run(link):
    link.sleep()
    link.gate.run_briefly()
    assert link.gate.sleep()
    link.gate.filter_noise([link.nic])
    assert link.passed(NOISE) == []


@pytest.mark.parametrize("count", [None, 2000])
def test_a_guest_with_unknown_or_very_many_addresses_gets_every_request(link, count):
    addresses = tuple(f"10.0.{number >> 8}.{number & 255}" for number in range(count or 0))
    link.sleep(Plan((), addresses, (), Firewall(), is_blind=not count))
    assert link.passed([*NOISE, *NEEDED]) == [*OTHERS_REQUESTS, *NEEDED]


def test_the_most_addresses_fit_in_a_filter(link):
    link.sleep(Plan((), tuple(f"10.0.0.{number}" for number in range(256)), (), Firewall()))
    assert link.passed([arp("10.0.0.0"), arp(OTHER), arp("10.0.0.255")]) == [arp("10.0.0.0"), arp("10.0.0.255")]


def test_any_sign_of_a_neighbour_that_the_guest_waits_for_passes(link):
    link.sleep(said=[replies.neighbour_request(BROADCAST, VM_MAC, PEER, VM)])
    assert link.passed(NOISE) == [arp(OTHER)]


def test_wake_on_lan_passes_wherever_it_is_in_a_frame(link):
    link.sleep()
    for before in (*range(1600), 8000):
        frame = BROADCAST + PEER_MAC + b"\x08\x42" + bytes(before) + MAGIC
        assert link.passed([frame]) == [frame]


def test_the_next_daemon_finds_no_filter(link):
    link.sleep()
    os.close(link.nic.outer)
    link.nic.outer = taps.open_gate_tap(link.nic.outer_name, "vnet0")
    assert link.passed(NOISE) == NOISE


def test_a_sender_is_not_told_of_a_drop(link):
    """Open vSwitch in user space would give up the rest of its batch."""
    link.sleep()
    assert link.host.sendto(NOISE[0], (link.nic.outer_name, 0)) == len(NOISE[0])
    assert link.passed([]) == []
