"""The traffic watch on a real tap, in a network namespace that ends with the test. Needs root."""

import fcntl
import os
import socket
import struct
import time
from ipaddress import ip_network

import pytest

from seamless.linux.libc import CLONE_NEWNET, Call, in_network, syscall
from seamless.linux.programs import run
from seamless.network.frames import ACK, RST, SYN, Kind, Packet, tcp_reply
from seamless.network.watch import Capture, TrafficWatch

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x2, 0x1000
IPV4, IPV6 = ("192.0.2.10", "192.0.2.7"), ("2001:db8::10", "2001:db8::7")


class Tap:
    """The test plays both ends: the VM through the descriptor, and the host through a packet socket."""

    def __init__(self):
        self.descriptor = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(self.descriptor, TUNSETIFF, struct.pack("16sH22x", b"tap0", IFF_TAP | IFF_NO_PI))
        run("ip", "link", "set", "tap0", "up")
        self.host = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        self.host.bind(("tap0", 0))
        self.watches = []

    def watch(self, *ignored):
        self.watches.append(TrafficWatch("tap0", [ip_network(each) for each in ignored]))
        return self.watches[-1]

    def send(self, to_vm, frame):
        os.write(self.host.fileno() if to_vm else self.descriptor, frame)

    def close(self):
        for each in (*self.watches, self.host):
            each.close()
        os.close(self.descriptor)


@pytest.fixture
def tap():
    with in_network(f"/proc/{os.getpid()}/ns/net"):  # for the way back
        syscall(Call.UNSHARE, CLONE_NEWNET)
        tap = Tap()
        yield tap
        tap.close()


def segment(to_vm, addresses=IPV4, flags=ACK, size=0):
    destination, source = addresses if to_vm else reversed(addresses)
    opposite = Packet(b"\2" * 12, Kind.TCP, False, destination, source, 22, 40000)
    return tcp_reply(opposite, flags, 1, 1, 1000, payload=bytes(size))


def with_protocol(frame, at, protocol):
    return frame[:at] + bytes([protocol]) + frame[at + 1 :]


@pytest.mark.parametrize("addresses", [IPV4, IPV6])
def test_frames_have_their_direction_true_length_and_time_of_passing(tap, addresses):
    watch, before = tap.watch(), time.monotonic()
    tap.send(True, segment(True, addresses, size=1000))
    tap.send(False, segment(False, addresses, SYN | ACK))
    time.sleep(0.2)
    between = time.monotonic()
    first, second = watch.drain().sightings
    assert (first.to_vm, first.packet.destination, first.packet.length) == (True, addresses[0], 1000)
    assert (second.to_vm, second.packet.source, second.packet.flags) == (False, addresses[0], SYN | ACK)
    assert len(first.packet.frame) < 200
    assert before - 1 < first.at < between + 1
    assert watch.drain() == Capture()


def test_udp_and_tagged_frames_pass(tap):
    watch, frame = tap.watch(), segment(True)
    tap.send(True, with_protocol(frame, 23, socket.IPPROTO_UDP))
    tap.send(True, frame[:12] + b"\x81\0\0\7" + frame[12:])
    assert [each.packet.kind for each in watch.drain().sightings] == [Kind.UDP, Kind.TCP]


def test_a_flood_of_noise_neither_shows_nor_overflows(tap):
    watch = tap.watch()
    noise = [
        b"\xff" * 6 + segment(True)[6:],
        b"\x33\x33" + segment(True, IPV6)[2:],
        b"\2" * 12 + b"\x08\x06" + bytes(28),
        with_protocol(segment(True), 23, socket.IPPROTO_ICMP),
        with_protocol(segment(True, IPV6), 20, socket.IPPROTO_ICMPV6),
        *(segment(True, addresses, SYN) for addresses in (IPV4, IPV6)),
    ]
    for frame in noise * 600:
        tap.send(True, frame)
        tap.send(False, frame)
    for addresses in (IPV4, IPV6) * 600:
        tap.send(False, segment(False, addresses, RST | ACK))
    assert watch.drain() == Capture()
    tap.send(True, segment(True, IPV4, RST))  # That is how a health check leaves.
    assert len(watch.drain().sightings) == 1


@pytest.mark.parametrize("to_vm", [True, False])
def test_ignored_peers_are_dropped_even_from_the_vms_own_network(tap, to_vm):
    watch = tap.watch("192.0.2.0/24", "2001:db8::/100", *(f"2001:db8:1::{number}" for number in range(1, 100)))
    others = [(IPV4[0], "198.51.100.1"), (IPV6[0], "2001:db8::1:0:7")]
    for addresses in (IPV4, IPV6, *others):
        tap.send(to_vm, segment(to_vm, addresses))
    packets = [each.packet for each in watch.drain().sightings]
    assert [packet.source if to_vm else packet.destination for packet in packets] == [peer for _, peer in others]


def test_heavy_traffic_overflows_once(tap):
    watch, frame = tap.watch(), segment(False, size=1400)
    for _ in range(2000):
        tap.send(False, frame)
    assert watch.drain().overflowed
    assert watch.drain() == Capture()


def test_a_vanished_or_missing_interface_is_reported(tap):
    watch = tap.watch()
    run("ip", "link", "delete", "tap0")
    assert watch.drain() == watch.drain() == tap.watch().drain() == Capture(problem="tap0 is down or gone")
