"""Frames, sockets and CRIU images for the tests, made without the code that reads them."""

import ipaddress
import struct

from seamless.network.frames import ACK
from seamless.protocol.inventory import Firewall, Interface, Inventory, Process, Route, Socket
from seamless.protocol.state import Endpoint, Identity, MappedFile, ProcessImage, Span

VM_MAC, PEER_MAC, BROADCAST = bytes.fromhex("525400000001"), bytes.fromhex("525400000099"), b"\xff" * 6
VM, VM6, PEER, PEER6, MONITOR = "192.0.2.10", "2001:db8::10", "192.0.2.99", "2001:db8::99", "198.51.100.7"
PEER_PORT, PAGE = 40000, 4096


def packed(address):
    return ipaddress.ip_address(address).packed


def ip(protocol, body, peer=PEER, vm=VM, out=False, fragment=0):
    """Towards the VM, or `out` of it."""
    macs, ends = (PEER_MAC + VM_MAC, (vm, peer)) if out else (VM_MAC + PEER_MAC, (peer, vm))
    if ":" in vm:
        head = struct.pack("!HIHBB", 0x86DD, 6 << 28, len(body), protocol, 64)
    else:
        head = struct.pack("!HBBHHHBBH", 0x0800, 0x45, 0, 20 + len(body), 0, fragment, 64, protocol, 0)
    return macs + head + b"".join(map(packed, ends)) + body


def tcp(port, payload=b"", flags=ACK, seq=1000, ack=5000, stamp=None, peer_port=PEER_PORT, out=False, **ends):
    options = b"" if stamp is None else struct.pack("!BBBBII", 1, 1, 8, 10, stamp, 0)
    ports = (port, peer_port) if out else (peer_port, port)
    head = struct.pack("!HHIIBBHHH", *ports, seq, ack, (5 + len(options) // 4) << 4, flags, 501, 0, 0)
    return ip(6, head + options + payload, out=out, **ends)


def udp(port, payload=b"query", out=False, **ends):
    ports = (port, PEER_PORT) if out else (PEER_PORT, port)
    return ip(17, struct.pack("!HHHH", *ports, 8 + len(payload), 0) + payload, out=out, **ends)


def ping(**ends):
    return ip(1, b"\x08" + bytes(7), **ends)


def arp(address):
    head = struct.pack("!HHHBBH", 0x0806, 1, 0x0800, 6, 4, 1)
    return BROADCAST + PEER_MAC + head + PEER_MAC + packed(PEER) + bytes(6) + packed(address)


def tagged(frame):
    return frame[:12] + b"\x81\x00\x00\x07" + frame[12:]


def listener(port, pids=(10,), address="0.0.0.0"):
    return Socket(port, "tcp", "listening", Endpoint(address, port), None, pids)


def connection(port, pids=(10,), peer=PEER, peer_port=PEER_PORT, vm=VM, obstacle=""):
    return Socket(port + peer_port, "tcp", "established", Endpoint(vm, port), Endpoint(peer, peer_port), pids, obstacle)


def bound(port, pids=(10,)):
    return Socket(port + pids[0], "udp", "bound", Endpoint("0.0.0.0", port), None, pids)


def varint(value):
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def numbers(*values):
    return b"".join(field(number, value) for number, value in enumerate(values, 1))


def image(magic, *entries):
    return struct.pack("II", 0x54564319, magic) + b"".join(struct.pack("I", len(each)) + each for each in entries)


def core(leader=True, cs=0x33, ax=0, orig_ax=2**64 - 1, extra=b"", rseq=None):
    """`extra` is appended to every message that holds others."""
    registers = [0] * 27
    registers[10], registers[15], registers[16], registers[17] = ax, orig_ax, 0x400102, cs
    fpu = numbers(*[0] * 8) + field(9, 0) * 32 + field(10, 0) * 64 + extra
    info = numbers(0, numbers(*registers), fpu) + field(4, numbers(*[1] * 10)) * 3 + extra
    task = field(5, 0) + field(7, numbers(*[numbers(0, 0, 0, 0)] * 3)) + field(15, numbers(0, 0, 0, 0)) * 62 + extra
    root = numbers(*[0] * 8) + b"".join(field(number, 2**32 - 1) for number in (9, 10, 11, 12))
    thread = numbers(0, 0) + field(10, root) + (field(15, numbers(*rseq)) if rseq else b"") + extra
    return image(0x55053847, field(2, info) + (field(3, task) if leader else b"") + field(5, thread) + extra)


PROGRAM, HEAP, SHARED = 0x400000, 0x600000, Span(0x800000, 0x801000)
FILE_STATUS, ANONYMOUS_STATUS = 1 | 64, 1 | 512


def vma(start, end, status=ANONYMOUS_STATUS, flags=2, extra=b""):
    return field(14, numbers(start, end, 0, 77, 3, flags, status, 9) + extra)


def mm(*more, extra=b""):
    areas = vma(PROGRAM, PROGRAM + PAGE, FILE_STATUS, extra=extra) + vma(HEAP, HEAP + 4 * PAGE, extra=extra)
    return image(0x57492820, numbers(*[HEAP] * 11) + areas + b"".join(more) + extra)


def pagemap(*runs, extra=b""):
    return image(0x56084025, numbers(1), *(numbers(*run) + extra for run in runs))


def process_image(**changes):
    fields = {
        "name": "sshd",
        "tids": (10,),
        "identity": Identity((10,), 1, 0, 0, 0, 0),
        "descriptors": (),
        "files": (),
        "shared": (SHARED,),
        "cores": (core(),),
        "mm": mm(),
        "pagemap": pagemap((HEAP, 2)),
        "pages": "pages",
        "pages_bytes": 2 * PAGE,
    }
    return ProcessImage(**fields | changes)


INVENTORY = Inventory(
    (Interface("eth0", 2, "52:54:00:00:00:01", 1500, (f"{VM}/24",), (Route("::/0", PEER6, 1),), True),),
    (listener(22), connection(22), bound(53)),
    (Process(10, "sshd", "ssh.service", 1 << 20, (MappedFile("key", 9, "source", (PROGRAM,)),)),),
    Firewall(True, True, ("tcp/80-90",)),
    ("sse2",),
    "",
    ("backup (pid 7)",),
)
