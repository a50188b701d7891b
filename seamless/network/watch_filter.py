"""The classic BPF program by which the kernel keeps noise out of a traffic watch's buffer."""

import socket
from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network

from seamless.network import bpf
from seamless.network.bpf import DROP, IF_ANY_BIT, IF_EQUAL, Op, when
from seamless.network.dhcp6 import CLIENT_PORT, SERVER_PORT
from seamless.network.frames import ACK, RST, SYN

_SNAP_BYTES = 160  # the longest headers, and the first bytes of a payload
DHCP_BYTES = 1514
_MAX_NETWORKS = 64  # the kernel bounds a program's size; the reader of the watch ignores any further ones

_PACKET_TYPE = 0xFFFFF004  # SKF_AD_OFF + SKF_AD_PKTTYPE
_IP = 14  # the length of the Ethernet header
_KEEP = Op(bpf.RETURN, _SNAP_BYTES)


def noise_filter(ignored: Sequence[IPv4Network | IPv6Network]) -> bytes:
    """Drops what can never be use: multicast, all but IP, ICMP, ignored peers, and a scan's SYNs and refusals.

    DHCP's requests and DHCPv6's replies are kept whole, as they tell how a lease can be renewed.
    """
    ignored = ignored[:_MAX_NETWORKS]
    ipv4 = [
        *_drop_peers([each for each in ignored if each.version == 4], source_at=_IP + 12, destination_at=_IP + 16),
        Op(bpf.SET_X_TO_IPV4_HEADER_LENGTH, _IP),
        *_judge_transport(protocol_at=_IP + 9, icmp=socket.IPPROTO_ICMP),
    ]
    ipv6 = [
        *_drop_peers([each for each in ignored if each.version == 6], source_at=_IP + 8, destination_at=_IP + 24),
        Op(bpf.SET_X, 40),
        *_judge_transport(protocol_at=_IP + 6, icmp=socket.IPPROTO_ICMPV6),
    ]
    whole = Op(bpf.RETURN, DHCP_BYTES)
    dhcp = (Op(bpf.LOAD_WORD, _IP + 20), *when(IF_EQUAL, 68 << 16 | 67, whole))
    # Other machines' requests are flooded to the VM too, and some clients send from another port.
    request6 = _if_to_port6(SERVER_PORT, whole)
    dhcp6 = (
        Op(bpf.LOAD_WORD, _PACKET_TYPE),
        Op(IF_EQUAL, socket.PACKET_OUTGOING, skip_if_true=len(request6)),
        *request6,
        Op(bpf.LOAD_BYTE, 0),
        *when(IF_ANY_BIT, 1, DROP),
        *_if_to_port6(CLIENT_PORT, whole),
    )
    program = [
        Op(bpf.LOAD_HALF, 12),
        *when(IF_EQUAL, 0x0800, Op(bpf.LOAD_BYTE, _IP + 9), *when(IF_EQUAL, socket.IPPROTO_UDP, *dhcp)),
        Op(bpf.LOAD_HALF, 12),
        *when(IF_EQUAL, 0x86DD, Op(bpf.LOAD_BYTE, _IP + 6), *when(IF_EQUAL, socket.IPPROTO_UDP, *dhcp6)),
        Op(bpf.LOAD_BYTE, 0),
        *when(IF_ANY_BIT, 1, DROP),
        Op(bpf.LOAD_HALF, 12),
        *when(IF_EQUAL, 0x0800, *ipv4),
        *when(IF_EQUAL, 0x86DD, *ipv6),
        *when(IF_EQUAL, 0x8100, _KEEP),  # a VLAN tag that the kernel left in the frame
        *when(IF_EQUAL, 0x88A8, _KEEP),
        DROP,
    ]
    return bpf.assemble(program)


def _if_to_port6(port: int, *body: Op) -> list[Op]:
    return [Op(bpf.LOAD_HALF, _IP + 42), *when(IF_EQUAL, port, *body)]


def _drop_peers(networks: Sequence[IPv4Network | IPv6Network], source_at: int, destination_at: int) -> list[Op]:
    """Only the peer's address counts: an ignored network may hold the VM's own."""
    program = [
        Op(bpf.SET_X, destination_at),
        Op(bpf.LOAD_WORD, _PACKET_TYPE),
        *when(IF_EQUAL, socket.PACKET_OUTGOING, Op(bpf.SET_X, source_at)),
    ]
    for network in networks:
        check = [DROP]
        for at in range(0, network.prefixlen, 32):
            mask, word = (part.packed[at // 8 :][:4] for part in (network.netmask, network.network_address))
            load = [Op(bpf.LOAD_WORD_AT_X, at // 8), Op(bpf.AND, int.from_bytes(mask))]
            check = [*load, Op(IF_EQUAL, int.from_bytes(word), skip_if_false=len(check)), *check]
        program += check
    return program


def _judge_transport(protocol_at: int, icmp: int) -> list[Op]:
    """X holds the length of the IP header."""
    tcp = [
        Op(bpf.LOAD_BYTE_AT_X, _IP + 13),
        # A peer's reset is kept, as health checks end that way.
        *when(IF_ANY_BIT, RST, Op(bpf.LOAD_WORD, _PACKET_TYPE), *when(IF_EQUAL, socket.PACKET_OUTGOING, _KEEP), DROP),
        Op(bpf.AND, SYN | ACK),
        *when(IF_EQUAL, SYN, DROP),
    ]
    return [
        Op(bpf.LOAD_BYTE, protocol_at),
        *when(IF_EQUAL, icmp, DROP),
        *when(IF_EQUAL, socket.IPPROTO_TCP, *tcp),
        _KEEP,
    ]
