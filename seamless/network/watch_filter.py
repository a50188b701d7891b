"""The classic BPF program by which the kernel keeps noise out of a traffic watch's buffer."""

import socket
import struct
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

from seamless.network.dhcp6 import CLIENT_PORT, SERVER_PORT
from seamless.network.frames import ACK, RST, SYN

INSTRUCTION = struct.Struct("HBBI")  # struct sock_filter
_SNAP_BYTES = 160  # the longest headers, and the first bytes of a payload
DHCP_BYTES = 1514
_MAX_NETWORKS = 64  # the kernel bounds a program's size; the reader of the watch ignores any further ones

_LOAD_WORD, _LOAD_HALF, _LOAD_BYTE, _LOAD_WORD_AT_X, _LOAD_BYTE_AT_X = 0x20, 0x28, 0x30, 0x40, 0x50
_SET_X, _SET_X_TO_IPV4_HEADER_LENGTH, _AND, _RETURN = 0x01, 0xB1, 0x54, 0x06
_JUMP, _IF_EQUAL, _IF_ANY_BIT = 0x05, 0x15, 0x45
_PACKET_TYPE = 0xFFFFF004  # SKF_AD_OFF + SKF_AD_PKTTYPE
_IP = 14  # the length of the Ethernet header


class _Op(NamedTuple):
    code: int
    constant: int
    skip_if_true: int = 0
    skip_if_false: int = 0


_DROP, _KEEP = _Op(_RETURN, 0), _Op(_RETURN, _SNAP_BYTES)


def noise_filter(ignored: Sequence[IPv4Network | IPv6Network]) -> bytes:
    """Drops what can never be use: multicast, all but IP, ICMP, ignored peers, and a scan's SYNs and refusals.

    DHCP's requests and DHCPv6's replies are kept whole, as they tell how a lease can be renewed.
    """
    ignored = ignored[:_MAX_NETWORKS]
    ipv4 = [
        *_drop_peers([each for each in ignored if each.version == 4], source_at=_IP + 12, destination_at=_IP + 16),
        _Op(_SET_X_TO_IPV4_HEADER_LENGTH, _IP),
        *_judge_transport(protocol_at=_IP + 9, icmp=socket.IPPROTO_ICMP),
    ]
    ipv6 = [
        *_drop_peers([each for each in ignored if each.version == 6], source_at=_IP + 8, destination_at=_IP + 24),
        _Op(_SET_X, 40),
        *_judge_transport(protocol_at=_IP + 6, icmp=socket.IPPROTO_ICMPV6),
    ]
    whole = _Op(_RETURN, DHCP_BYTES)
    dhcp = (_Op(_LOAD_WORD, _IP + 20), *_when(_IF_EQUAL, 68 << 16 | 67, whole))
    # Other machines' requests are flooded to the VM too, and some clients send from another port.
    request6 = _if_to_port6(SERVER_PORT, whole)
    dhcp6 = (
        _Op(_LOAD_WORD, _PACKET_TYPE),
        _Op(_IF_EQUAL, socket.PACKET_OUTGOING, skip_if_true=len(request6)),
        *request6,
        _Op(_LOAD_BYTE, 0),
        *_when(_IF_ANY_BIT, 1, _DROP),
        *_if_to_port6(CLIENT_PORT, whole),
    )
    program = [
        _Op(_LOAD_HALF, 12),
        *_when(_IF_EQUAL, 0x0800, _Op(_LOAD_BYTE, _IP + 9), *_when(_IF_EQUAL, socket.IPPROTO_UDP, *dhcp)),
        _Op(_LOAD_HALF, 12),
        *_when(_IF_EQUAL, 0x86DD, _Op(_LOAD_BYTE, _IP + 6), *_when(_IF_EQUAL, socket.IPPROTO_UDP, *dhcp6)),
        _Op(_LOAD_BYTE, 0),
        *_when(_IF_ANY_BIT, 1, _DROP),
        _Op(_LOAD_HALF, 12),
        *_when(_IF_EQUAL, 0x0800, *ipv4),
        *_when(_IF_EQUAL, 0x86DD, *ipv6),
        *_when(_IF_EQUAL, 0x8100, _KEEP),  # a VLAN tag that the kernel left in the frame
        *_when(_IF_EQUAL, 0x88A8, _KEEP),
        _DROP,
    ]
    return b"".join(INSTRUCTION.pack(op.code, op.skip_if_true, op.skip_if_false, op.constant) for op in program)


def _when(test: int, constant: int, *body: _Op) -> list[_Op]:
    # A conditional jump spans at most 255 instructions, and a plain one any number.
    return [_Op(test, constant, skip_if_true=1), _Op(_JUMP, len(body)), *body]


def _if_to_port6(port: int, *body: _Op) -> list[_Op]:
    return [_Op(_LOAD_HALF, _IP + 42), *_when(_IF_EQUAL, port, *body)]


def _drop_peers(networks: Sequence[IPv4Network | IPv6Network], source_at: int, destination_at: int) -> list[_Op]:
    """Only the peer's address counts: an ignored network may hold the VM's own."""
    program = [
        _Op(_SET_X, destination_at),
        _Op(_LOAD_WORD, _PACKET_TYPE),
        *_when(_IF_EQUAL, socket.PACKET_OUTGOING, _Op(_SET_X, source_at)),
    ]
    for network in networks:
        check = [_DROP]
        for at in range(0, network.prefixlen, 32):
            mask, word = (part.packed[at // 8 :][:4] for part in (network.netmask, network.network_address))
            load = [_Op(_LOAD_WORD_AT_X, at // 8), _Op(_AND, int.from_bytes(mask))]
            check = [*load, _Op(_IF_EQUAL, int.from_bytes(word), skip_if_false=len(check)), *check]
        program += check
    return program


def _judge_transport(protocol_at: int, icmp: int) -> list[_Op]:
    """X holds the length of the IP header."""
    tcp = [
        _Op(_LOAD_BYTE_AT_X, _IP + 13),
        # A peer's reset is kept, as health checks end that way.
        *_when(
            _IF_ANY_BIT, RST, _Op(_LOAD_WORD, _PACKET_TYPE), *_when(_IF_EQUAL, socket.PACKET_OUTGOING, _KEEP), _DROP
        ),
        _Op(_AND, SYN | ACK),
        *_when(_IF_EQUAL, SYN, _DROP),
    ]
    return [
        _Op(_LOAD_BYTE, protocol_at),
        *_when(_IF_EQUAL, icmp, _DROP),
        *_when(_IF_EQUAL, socket.IPPROTO_TCP, *tcp),
        _KEEP,
    ]
