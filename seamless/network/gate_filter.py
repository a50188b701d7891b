"""The classic BPF program by which the kernel keeps other machines' broadcasts and floods from a sleeping VM's gate.

It keeps whatever `Gate.from_network` could act on, and in doubt it keeps the frame. A VLAN makes no difference to it.
"""

import socket
from collections.abc import Collection, Iterable, Sequence

from seamless.network import bpf, dhcp6
from seamless.network.bpf import DROP, IF_ANY_BIT, IF_EQUAL, LOAD_BYTE_AT_X, LOAD_HALF_AT_X, LOAD_WORD_AT_X, Op, when
from seamless.network.frames import packed

_KEEP = Op(bpf.RETURN, 2**32 - 1)
_ETHERTYPE, _IP = 12, 14  # X holds the length of the VLAN tags, which the kernel may also have taken out of the frame.
_DHCP_PORTS = (67, 68)
_ARP_REQUEST, _SOLICITATION = 1, 135
_FOR_ROUTERS = (131, 132, 133, 143)  # the reports of groups, and the search for a router
_MOST_ADDRESSES = 256  # The kernel bounds a program's size.
# Wake-on-LAN repeats the MAC address over 96 bytes, anywhere in the frame. One of the words this far apart is in them.
_MAGIC_STEP, _MOST_SEARCHED_BYTES = 92, 1522


def sleep_filter(mac: bytes, addresses: Collection[str] | None, sought: Collection[str]) -> bytes:
    """`addresses` are the guest's, or None if it may have any. `sought` are the neighbours that it is waiting for."""
    if addresses is not None and len(addresses) + len(sought) > _MOST_ADDRESSES:
        addresses = None
    own_mac = [Op(bpf.LOAD_HALF, 4), *_keep_if([int.from_bytes(mac[4:])])]
    program = [
        Op(bpf.LOAD_WORD, 0),
        *when(IF_EQUAL, int.from_bytes(mac[:4]), *own_mac),
        *_skip_tags(),
        *_for_ethertype(0x0806, *([_KEEP] if addresses is None else _arp(addresses, sought))),
        *_for_ethertype(0x0800, *_ipv4()),
        *_for_ethertype(0x86DD, *_ipv6(addresses)),
        *_wake_on_lan(mac),
        DROP,
    ]
    return bpf.assemble(program)


def _keep_if(values: Iterable[int]) -> list[Op]:
    return [op for value in values for op in (Op(IF_EQUAL, value, skip_if_false=1), _KEEP)]


def _keep_unless(values: Sequence[int]) -> list[Op]:
    return [*(Op(IF_EQUAL, value, skip_if_true=len(values) - at) for at, value in enumerate(values)), _KEEP]


def _last_words(addresses: Iterable[str], is_ipv6: bool) -> list[int]:
    of_family = (each.partition("%")[0] for each in addresses if (":" in each) == is_ipv6)
    return sorted({int.from_bytes(packed(each)[-4:]) for each in of_family})


def _for_ethertype(ethertype: int, *body: Op) -> list[Op]:
    return [Op(LOAD_HALF_AT_X, _ETHERTYPE), *when(IF_EQUAL, ethertype, *body)]


def _skip_tags() -> list[Op]:
    program = [Op(bpf.SET_X, 0)]
    for length in (4, 8):
        program += [Op(LOAD_HALF_AT_X, _ETHERTYPE), Op(IF_EQUAL, 0x8100, skip_if_true=1)]
        program += [Op(IF_EQUAL, 0x88A8, skip_if_false=1), Op(bpf.SET_X, length)]
    return program


def _arp(addresses: Collection[str], sought: Collection[str]) -> list[Op]:
    """All but a request for another machine. Answers and announcements tell the sink that a neighbour has moved."""
    return [
        *(Op(LOAD_HALF_AT_X, _IP + 6), *_keep_unless([_ARP_REQUEST])),
        *(Op(LOAD_WORD_AT_X, _IP + 14), *_keep_if(_last_words(sought, is_ipv6=False)), Op(bpf.STORE)),
        *(Op(LOAD_WORD_AT_X, _IP + 24), *_keep_if(_last_words(addresses, is_ipv6=False))),
        *(Op(bpf.SET_X_TO_STORED), Op(bpf.XOR_X), *_keep_if([0])),  # The sender asks for its own address.
        *_skip_tags(),
    ]


def _if_multicast(*body: Op) -> list[Op]:
    return [Op(bpf.LOAD_BYTE, 0), *when(IF_ANY_BIT, 1, *body)]


def _ipv4() -> list[Op]:
    """A server may broadcast its answer to a renewal, and another client's search comes before a server's ping."""
    has_options = (Op(LOAD_BYTE_AT_X, _IP), *_keep_unless([0x45]))
    return [
        Op(LOAD_BYTE_AT_X, _IP + 9),
        *when(IF_EQUAL, socket.IPPROTO_UDP, *has_options, Op(LOAD_HALF_AT_X, _IP + 22), *_keep_if(_DHCP_PORTS)),
        *_if_multicast(Op(LOAD_BYTE_AT_X, _IP + 9), *_keep_if((socket.IPPROTO_ICMP, socket.IPPROTO_TCP))),
    ]


def _ipv6(addresses: Collection[str] | None) -> list[Op]:
    """Of ICMP, all but a request for another machine and what only routers act on."""
    protocol, body = Op(LOAD_BYTE_AT_X, _IP + 6), _IP + 40
    own = [_KEEP] if addresses is None else _keep_if(_last_words(addresses, is_ipv6=True))
    icmp = [
        *(Op(LOAD_BYTE_AT_X, body), *_keep_unless((_SOLICITATION, *_FOR_ROUTERS))),
        *when(IF_EQUAL, _SOLICITATION, Op(LOAD_WORD_AT_X, body + 20), *own),
    ]
    options = [  # MLD has eight bytes of them before it.
        *(Op(LOAD_HALF_AT_X, body), *_keep_unless([socket.IPPROTO_ICMPV6 << 8])),
        *(Op(LOAD_BYTE_AT_X, body + 8), *_keep_unless(_FOR_ROUTERS)),
    ]
    return [
        *(protocol, *when(IF_EQUAL, socket.IPPROTO_UDP, Op(LOAD_HALF_AT_X, body + 2), *_keep_if([dhcp6.CLIENT_PORT]))),
        *(protocol, *when(IF_EQUAL, socket.IPPROTO_ICMPV6, *icmp)),
        *(protocol, *when(IF_EQUAL, socket.IPPROTO_HOPOPTS, *options)),
        *(protocol, *_keep_if((socket.IPPROTO_ROUTING, socket.IPPROTO_DSTOPTS))),
        *_if_multicast(protocol, *_keep_if((socket.IPPROTO_ICMP, socket.IPPROTO_TCP))),
    ]


def _wake_on_lan(mac: bytes) -> list[Op]:
    """It comes last, as a load from beyond the frame's end drops the frame."""
    words = _keep_if(int.from_bytes((mac * 2)[at : at + 4]) for at in range(len(mac)))
    program = [Op(bpf.LOAD_LENGTH), *when(bpf.IF_GREATER, _MOST_SEARCHED_BYTES, _KEEP)]
    for at in range(_MAGIC_STEP, _MOST_SEARCHED_BYTES, _MAGIC_STEP):
        program += [Op(bpf.LOAD_WORD, at), *words]
    return program
