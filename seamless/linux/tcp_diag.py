"""Who last spoke on each TCP connection of this thread's network namespace, from sock_diag(7)."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from seamless.linux import netlink
from seamless.linux.sockets import TCP_ESTABLISHED, TCP_LISTEN
from seamless.protocol.state import Endpoint

_TCP_FIN_WAIT2, _TCP_CLOSE_WAIT = 5, 8  # An end may close its half, and then wait for the answer.
_STATES = sum(1 << state for state in (TCP_ESTABLISHED, _TCP_FIN_WAIT2, _TCP_CLOSE_WAIT, TCP_LISTEN))
_INET_DIAG_INFO = 2
_REQUEST = struct.Struct("BBBxI48x")
_ENDS = struct.Struct("!xBxxHH16s16s")  # the state, the ports and the addresses
_INODE = struct.Struct("68xI")
_DATA = struct.Struct("44xI4xI96xII")  # of tcp_info: last_data_sent, last_data_recv, data_segs_in and data_segs_out


@dataclass(frozen=True)
class Speech:
    segments: int  # with data
    seconds_ago: float


@dataclass(frozen=True)
class Connection:
    inode: int  # 0 if no process holds it
    local: Endpoint
    peer: Endpoint  # Its port is 0 for a listener.
    sent: Speech
    received: Speech


def connections() -> Iterator[Connection]:
    for family in (socket.AF_INET, socket.AF_INET6):
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _STATES)
        for body in netlink.socket_messages(request):
            _, port, peer_port, address, peer = _ENDS.unpack_from(body)
            info = netlink.attributes(body[_INODE.size :]).get(_INET_DIAG_INFO, bytes(_DATA.size))
            sent_ms, received_ms, segments_in, segments_out = _DATA.unpack_from(info)
            yield Connection(
                _INODE.unpack_from(body)[0],
                Endpoint(_text(family, address), port),
                Endpoint(_text(family, peer), peer_port),
                Speech(segments_out, sent_ms / 1000),
                Speech(segments_in, received_ms / 1000),
            )


def _text(family: int, address: bytes) -> str:
    return socket.inet_ntop(family, address[:4] if family == socket.AF_INET else address).removeprefix("::ffff:")
