"""The state that moves between an original and its copy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    scope: int = 0  # the interface of a link-local IPv6 address


@dataclass(frozen=True)
class Span:
    """Of an address space."""

    start: int
    end: int


@dataclass(frozen=True)
class TcpState:
    send_seq: int  # of the first byte of `unacknowledged`
    receive_seq: int  # of the first byte of `unread`
    unacknowledged: bytes
    unsent: bytes
    unread: bytes
    mss: int
    window_scale: Optional[int]  # the peer's, and ours in the upper 16 bits
    sack: bool
    timestamp: Optional[int]
    window: bytes  # struct tcp_repair_window


@dataclass(frozen=True)
class SocketState:
    inode: int
    ipv6: bool
    local: Endpoint
    peer: Optional[Endpoint]
    blocking: bool
    options: dict[str, bytes]
    tcp: Optional[TcpState]  # None for UDP


@dataclass(frozen=True)
class BlankSocket:
    """One whose state is yet to come."""

    inode: int
    ipv6: bool
    stream: bool


@dataclass(frozen=True)
class Watch:
    """One registration with an epoll instance."""

    descriptor: int
    events: int
    data: int


@dataclass(frozen=True)
class Descriptor:
    number: int
    socket: int = 0  # the inode, if this is a copied socket
    watches: Optional[tuple[Watch, ...]] = None  # if this is an epoll instance
    stalled: bool = False  # its dummy is not writable, so the copy keeps its output for it until the wake


@dataclass(frozen=True)
class MappedFile:
    key: str  # changes whenever the contents may have
    size_bytes: int
    source: str  # what to `Read`
    starts: tuple[int, ...]


@dataclass(frozen=True)
class Identity:
    """What a process is told when it asks who it is. Its copy has other numbers, and is told these."""

    tids: tuple[int, ...]  # in its own PID namespace, the leader first
    parent: int
    uid: int
    euid: int
    gid: int
    egid: int


@dataclass(frozen=True)
class ProcessImage:
    name: str
    tids: tuple[int, ...]  # as the agent sees them, in the order of `identity.tids`
    identity: Identity
    descriptors: tuple[Descriptor, ...]
    files: tuple[MappedFile, ...]
    shared: tuple[Span, ...]  # mappings that the images leave out
    cores: tuple[bytes, ...]  # CRIU's images: one core for each thread, then mm and pagemap
    mm: bytes
    pagemap: bytes
    pages: str  # what to `Read` for CRIU's pages image
    pages_bytes: int
    cpus: tuple[int, ...] = (0,)  # the numbers of those that it may run on


@dataclass(frozen=True)
class Snapshot:
    processes: tuple[ProcessImage, ...]
    sockets: tuple[SocketState, ...]
    monotonic_ns: int
    boottime_ns: int
    blanks: tuple[BlankSocket, ...] = ()  # A draft has these and no `sockets`. Its copies need an `Update` to run.


@dataclass(frozen=True)
class ReplayedCall:
    """A system call to make in the original. Making it twice does no harm."""

    number: int
    arguments: tuple[int, ...]
    buffer: bytes = b""
    buffer_argument: int = 0  # which argument is to point at `buffer`


@dataclass(frozen=True)
class ThreadState:
    tid: int
    registers: bytes
    fpu: bytes
    signal_mask: int


@dataclass(frozen=True)
class Rseq:
    """Where a thread keeps its restartable sequences. The address is 0 if it has none."""

    address: int = 0
    size_bytes: int = 0
    signature: int = 0


@dataclass(frozen=True)
class Vitals:
    """What only a stopped process shows."""

    threads: tuple[ThreadState, ...]  # the leader first
    rseqs: tuple[Rseq, ...]
    actions: bytes  # the kernel's struct sigaction for each signal from 1 to 64
    alarm: bytes  # a struct itimerval
    brk: int


@dataclass(frozen=True)
class ProcessUpdate:
    vitals: Vitals
    descriptors: tuple[Descriptor, ...]  # Only their watches may differ from the draft's.
    page_addresses: tuple[int, ...]
    pages: bytes


@dataclass(frozen=True)
class Update:
    """What brings the copies of a draft up to the moment at which their originals were frozen."""

    processes: tuple[ProcessUpdate, ...]
    sockets: tuple[SocketState, ...]
    monotonic_ns: int
    boottime_ns: int


@dataclass(frozen=True)
class ProcessDelta:
    threads: tuple[ThreadState, ...]  # the leader first
    calls: tuple[ReplayedCall, ...]
    page_addresses: tuple[int, ...]
    pages: bytes


@dataclass(frozen=True)
class SocketDelta:
    """With neither `tcp` nor `timestamp`, the connection is to be aborted."""

    inode: int
    tcp: Optional[TcpState] = None
    timestamp: Optional[int] = None  # when nothing else moved


@dataclass(frozen=True)
class Delta:
    """What the copies changed. The empty delta leaves the originals as they were frozen."""

    processes: tuple[ProcessDelta, ...] = ()
    sockets: tuple[SocketDelta, ...] = ()
    monotonic_ns: Optional[int] = None  # the latest that a copy has read
