"""Read a socket's whole state, and write it into another, with TCP repair."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import struct
import termios
from collections.abc import Iterator
from socket import IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, MSG_DONTWAIT, SOL_SOCKET
from typing import Any

from seamless.linux import libc
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import BlankSocket, Endpoint, SocketState, TcpState

TCP_ESTABLISHED = 1
TCP_LISTEN = 10
_TCP_REPAIR, _TCP_REPAIR_QUEUE, _TCP_QUEUE_SEQ, _TCP_REPAIR_OPTIONS = 19, 20, 21, 22
_TCP_TIMESTAMP, _TCP_REPAIR_WINDOW, _TCP_ULP = 24, 29, 31
_REPAIR_OFF_WITHOUT_PROBE = -1
_RECEIVE_QUEUE, _SEND_QUEUE = 1, 2
_OPTION_MSS, _OPTION_WINDOW_SCALE, _OPTION_SACK, _OPTION_TIMESTAMP = 2, 3, 4, 8
_HAS_TIMESTAMPS, _HAS_SACK, _HAS_WINDOW_SCALE, _HAS_MICROSECOND_TIMESTAMPS = 1, 2, 4, 64
_SEGMENT_COUNTS = struct.Struct("136xII")  # tcpi_segs_out and tcpi_segs_in
_LAST_RECEIVED = struct.Struct("52xII")  # tcpi_last_data_recv and tcpi_last_ack_recv
_SO_SNDBUFFORCE, _SO_RCVBUFFORCE, _SO_BUF_LOCK = 32, 33, 72
_SIOCOUTQNSD, _SIOCSIFFLAGS, _IFF_UP = 0x894B, 0x8914, 1

# The options that change what a process or its peer sees.
OPTIONS = {
    "keepalive": (SOL_SOCKET, socket.SO_KEEPALIVE),
    "broadcast": (SOL_SOCKET, socket.SO_BROADCAST),
    "receive_timeout": (SOL_SOCKET, socket.SO_RCVTIMEO),
    "send_timeout": (SOL_SOCKET, socket.SO_SNDTIMEO),
    "receive_low_water": (SOL_SOCKET, socket.SO_RCVLOWAT),
    "timestamp": (SOL_SOCKET, 29),
    "timestamp_ns": (SOL_SOCKET, 35),
    "tos": (IPPROTO_IP, socket.IP_TOS),
    "ttl": (IPPROTO_IP, socket.IP_TTL),
    "packet_info": (IPPROTO_IP, 8),
    "receive_tos": (IPPROTO_IP, 13),
    "receive_ttl": (IPPROTO_IP, 12),
    "v6_only": (IPPROTO_IPV6, socket.IPV6_V6ONLY),
    "v6_packet_info": (IPPROTO_IPV6, socket.IPV6_RECVPKTINFO),
    "v6_class": (IPPROTO_IPV6, socket.IPV6_TCLASS),
    "no_delay": (IPPROTO_TCP, socket.TCP_NODELAY),
    "cork": (IPPROTO_TCP, socket.TCP_CORK),
    "keep_idle": (IPPROTO_TCP, socket.TCP_KEEPIDLE),
    "keep_interval": (IPPROTO_TCP, socket.TCP_KEEPINTVL),
    "keep_count": (IPPROTO_TCP, socket.TCP_KEEPCNT),
}


def borrow(pid: int, descriptor: int) -> socket.socket:
    return socket.socket(fileno=libc.borrow_descriptor(pid, descriptor))


def raise_loopback() -> None:
    """In this thread's network namespace."""
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def queued_bytes(descriptor: int, request: int = termios.FIONREAD) -> int:
    return int(struct.unpack("i", fcntl.ioctl(descriptor, request, bytes(4)))[0])


def segment_counts(link: socket.socket) -> tuple[int, ...]:
    return _SEGMENT_COUNTS.unpack(link.getsockopt(IPPROTO_TCP, socket.TCP_INFO, _SEGMENT_COUNTS.size))


def quiet_seconds(link: socket.socket) -> float:
    """Since the peer last sent data or acknowledged any, which is what the keep-alive timer counts from."""
    return int(min(_LAST_RECEIVED.unpack(link.getsockopt(IPPROTO_TCP, socket.TCP_INFO, _LAST_RECEIVED.size)))) / 1000


def obstacle(link: socket.socket) -> str:
    """Why this socket's state cannot be moved, or nothing."""
    if link.proto not in (IPPROTO_TCP, socket.IPPROTO_UDP):
        return "it uses MPTCP, whose state cannot be moved"
    if link.proto == IPPROTO_TCP:
        if link.getsockopt(IPPROTO_TCP, _TCP_ULP, 16).strip(b"\0"):
            return "its connection uses kernel TLS or MPTCP, whose state cannot be moved"
        if link.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 8)[5] & _HAS_MICROSECOND_TIMESTAMPS:
            return "its connection has microsecond TCP timestamps"
    return ""


def endpoint(address: Any) -> Endpoint:
    return Endpoint(address[0].partition("%")[0], address[1], address[3] if len(address) > 2 else 0)


def _address(end: Endpoint) -> tuple[object, ...]:
    return (end.address, end.port, 0, end.scope) if ":" in end.address else (end.address, end.port)


@contextlib.contextmanager
def _repairing(link: socket.socket) -> Iterator[None]:
    """No process may use the socket meanwhile."""
    reuse = link.getsockopt(SOL_SOCKET, socket.SO_REUSEADDR)
    link.setsockopt(IPPROTO_TCP, _TCP_REPAIR, 1)
    try:
        yield
    finally:
        link.setsockopt(IPPROTO_TCP, _TCP_REPAIR, _REPAIR_OFF_WITHOUT_PROBE)
        # Leaving repair mode clears this, and the server could then not bind its port after a restart.
        link.setsockopt(SOL_SOCKET, socket.SO_REUSEADDR, bool(reuse))


def close_silently(link: socket.socket) -> None:
    """With its last descriptor, a TCP connection vanishes: it sends no FIN, and waits for none."""
    with link, contextlib.suppress(OSError):  # It is no TCP socket.
        link.setsockopt(IPPROTO_TCP, _TCP_REPAIR, 1)


def is_in_repair(link: socket.socket) -> bool:
    return link.type == socket.SOCK_STREAM and bool(link.getsockopt(IPPROTO_TCP, _TCP_REPAIR))


def read_socket(link: socket.socket) -> SocketState:
    options = {}
    for name, (level, option) in OPTIONS.items():
        with contextlib.suppress(OSError):  # Not of this family or protocol.
            options[name] = link.getsockopt(level, option, 16)
    try:
        peer: Endpoint | None = endpoint(link.getpeername())
    except OSError:
        peer = None
    return SocketState(
        inode=os.fstat(link.fileno()).st_ino,
        ipv6=link.family == socket.AF_INET6,
        local=endpoint(link.getsockname()),
        peer=peer,
        blocking=os.get_blocking(link.fileno()),
        options=options,
        tcp=read_tcp(link) if link.type == socket.SOCK_STREAM else None,
    )


def _read_queue(link: socket.socket, queue: int, size_request: int) -> tuple[int, bytes]:
    """The sequence number of the queue's first byte, and its bytes."""
    link.setsockopt(IPPROTO_TCP, _TCP_REPAIR_QUEUE, queue)
    end = link.getsockopt(IPPROTO_TCP, _TCP_QUEUE_SEQ)
    size = queued_bytes(link.fileno(), size_request)
    # The send queue's first segment may be acknowledged in part, and is then read whole.
    data = link.recv(size + (1 << 20), socket.MSG_PEEK | MSG_DONTWAIT) if size else b""
    if len(data) < size or end != link.getsockopt(IPPROTO_TCP, _TCP_QUEUE_SEQ):
        raise SeamlessError("its connection was still receiving")
    return (end - size) % 2**32, data[len(data) - size :]


def read_tcp(link: socket.socket) -> TcpState:
    with _repairing(link):
        info = link.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 8)
        if info[0] != TCP_ESTABLISHED:
            raise SeamlessError("its connection is closing")
        window = link.getsockopt(IPPROTO_TCP, _TCP_REPAIR_WINDOW, 20)
        # Counted first: while the send queue is selected, the kernel marks segments as sent without sending them.
        unsent_bytes = queued_bytes(link.fileno(), _SIOCOUTQNSD)
        receive_seq, unread = _read_queue(link, _RECEIVE_QUEUE, termios.FIONREAD)
        send_seq, outgoing = _read_queue(link, _SEND_QUEUE, termios.TIOCOUTQ)
        sent_bytes = max(0, len(outgoing) - unsent_bytes)
        return TcpState(
            send_seq=send_seq,
            receive_seq=receive_seq,
            unacknowledged=outgoing[:sent_bytes],
            unsent=outgoing[sent_bytes:],
            unread=unread,
            mss=link.getsockopt(IPPROTO_TCP, socket.TCP_MAXSEG),
            window_scale=(info[6] & 15) | (info[6] >> 4) << 16 if info[5] & _HAS_WINDOW_SCALE else None,
            sack=bool(info[5] & _HAS_SACK),
            timestamp=link.getsockopt(IPPROTO_TCP, _TCP_TIMESTAMP) % 2**32 if info[5] & _HAS_TIMESTAMPS else None,
            window=window,
        )


def blank(kind: BlankSocket) -> socket.socket:
    """In this thread's network namespace."""
    family = socket.AF_INET6 if kind.ipv6 else socket.AF_INET
    return socket.socket(family, socket.SOCK_STREAM if kind.stream else socket.SOCK_DGRAM)


def fill(link: socket.socket, state: SocketState) -> None:
    """Give a blank socket its state, which may be a guest's. No name is looked up, and no connection opened."""
    if bool(state.tcp and state.peer) != (link.type == socket.SOCK_STREAM):
        raise SeamlessError("a socket's state is of another kind than the socket")
    for end in filter(None, (state.local, state.peer)):
        socket.inet_pton(link.family, end.address)
    for name, value in state.options.items():
        if name in OPTIONS and any(value):
            link.setsockopt(*OPTIONS[name], value)
    if state.tcp and state.peer:
        write_tcp(link, state.local, state.peer, state.tcp)
    else:
        link.setsockopt(SOL_SOCKET, socket.SO_REUSEADDR, 1)
        link.bind(_address(state.local))
        if state.peer:
            link.connect(_address(state.peer))
    os.set_blocking(link.fileno(), state.blocking)


def disconnect(link: socket.socket) -> None:
    """Drop a TCP connection and keep the socket. Its process reads an error."""
    libc.syscall(libc.Call.CONNECT, link.fileno(), ctypes.create_string_buffer(16), 16)  # to AF_UNSPEC


def _set_timestamp(link: socket.socket, timestamp: int) -> None:
    # Rounded up to an even number: since Linux 6.7 the lowest bit asks for microseconds.
    link.setsockopt(IPPROTO_TCP, _TCP_TIMESTAMP, struct.pack("I", (timestamp + 2) % 2**32 & ~1))


def advance_timestamp(link: socket.socket, timestamp: int) -> None:
    with _repairing(link):
        _set_timestamp(link, timestamp)


def write_tcp(link: socket.socket, local: Endpoint, peer: Endpoint, state: TcpState) -> None:
    """Replace whatever connection the socket has, without a segment to the peer."""
    with _repairing(link):
        disconnect(link)
        for queue, seq in ((_RECEIVE_QUEUE, state.receive_seq), (_SEND_QUEUE, state.send_seq)):
            link.setsockopt(IPPROTO_TCP, _TCP_REPAIR_QUEUE, queue)
            link.setsockopt(IPPROTO_TCP, _TCP_QUEUE_SEQ, struct.pack("I", seq))
        try:
            link.bind(_address(local))
        except OSError as error:
            if error.errno != errno.EINVAL:  # A socket that was once bound by name keeps its port.
                raise
        # `connect` works out the segment size, before the options can be set; it would come out as 524.
        link.setsockopt(IPPROTO_TCP, socket.TCP_MAXSEG, max(88, min(state.mss, 32767)))
        link.connect(_address(peer))
        link.setsockopt(IPPROTO_TCP, socket.TCP_MAXSEG, 0)

        options = [_OPTION_MSS, state.mss]
        options += [_OPTION_WINDOW_SCALE, state.window_scale] if state.window_scale is not None else []
        options += [_OPTION_SACK, 0] if state.sack else []
        options += [_OPTION_TIMESTAMP, 0] if state.timestamp is not None else []
        link.setsockopt(IPPROTO_TCP, _TCP_REPAIR_OPTIONS, struct.pack(f"{len(options)}I", *options))
        if state.timestamp is not None:
            _set_timestamp(link, state.timestamp)

        _make_room(link, socket.SO_RCVBUF, _SO_RCVBUFFORCE, len(state.unread))
        _make_room(link, socket.SO_SNDBUF, _SO_SNDBUFFORCE, len(state.unacknowledged) + len(state.unsent))
        for queue, data in ((_RECEIVE_QUEUE, state.unread), (_SEND_QUEUE, state.unacknowledged)):
            link.setsockopt(IPPROTO_TCP, _TCP_REPAIR_QUEUE, queue)
            _enqueue(link, data)
        link.setsockopt(IPPROTO_TCP, _TCP_REPAIR_WINDOW, state.window)
    _enqueue(link, state.unsent)


def _make_room(link: socket.socket, option: int, force: int, size: int) -> None:
    if 2 * size <= link.getsockopt(SOL_SOCKET, option):
        return
    try:
        locks: int | None = link.getsockopt(SOL_SOCKET, _SO_BUF_LOCK)
    except OSError:  # Before Linux 5.14.
        locks = None
    link.setsockopt(SOL_SOCKET, force, size + (1 << 16))  # The kernel doubles this, and turns autotuning off.
    if locks is not None:
        link.setsockopt(SOL_SOCKET, _SO_BUF_LOCK, locks)


def _enqueue(link: socket.socket, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[link.send(rest[: 1 << 16], MSG_DONTWAIT) :]
