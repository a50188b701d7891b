"""What the daemon asks of the tracer, and what the tracer reports. A request without a named answer gets `Done`."""

from __future__ import annotations

from dataclasses import dataclass

from seamless.protocol.state import Delta, Descriptor, Identity, ProcessUpdate, Rseq, Span

TRACER_PROTOCOL = 1


@dataclass(frozen=True)
class Restored:
    """A copy that CRIU left stopped."""

    pid: int  # on the host
    name: str
    tids: tuple[int, ...]  # the original's, in the order in which the copy's are numbered
    identity: Identity
    descriptors: tuple[Descriptor, ...]
    shared: tuple[Span, ...]
    brk: int
    vdso: Span  # the guest kernel's, which CRIU patched to jump into the host's
    rseqs: tuple[Rseq, ...] = ()


@dataclass(frozen=True)
class Lent:
    """A copied socket, and where the tracer can take it from."""

    inode: int  # the original's
    pid: int
    descriptor: int


@dataclass(frozen=True)
class Adopt:
    """Put copies in the sandbox. They stay stopped."""

    token: str
    copies: tuple[Restored, ...]
    sockets: tuple[Lent, ...]
    inward_networks: tuple[str, ...]  # addresses that the guest reaches without its NICs, and the sink cannot
    probed_ports: tuple[int, ...] = (22,)  # on which TCP's keep-alive probes can stand in for heartbeats
    updates: tuple[ProcessUpdate, ...] = ()  # one for each copy, if they were restored from a draft
    monotonic_ns: int = 0  # The guest's clocks at the freeze. The first release sends none.
    boottime_ns: int = 0


@dataclass(frozen=True)
class Start:
    token: str


@dataclass(frozen=True)
class Export:
    """Stop the copies for good. Answered by `Exported`, as often as it is asked."""

    token: str


@dataclass(frozen=True)
class Datagram:
    port: int
    payload: bytes


@dataclass(frozen=True)
class Exported:
    delta: Delta
    unread: tuple[Datagram, ...]


@dataclass(frozen=True)
class Discard:
    token: str


@dataclass(frozen=True)
class Subscribe:
    """Turns the connection into a stream of `Notice`s, beginning with one for each group of copies."""


@dataclass(frozen=True)
class Notice:
    token: str
    state: str  # "running"; "guard" once only a timer stopped it; "wake" once it needs the VM
    reason: str = ""
    needs_time: bool = False  # No park of this VM can last while the gateway has this connection.


@dataclass(frozen=True)
class About:
    """The answer to `Subscribe`."""

    protocol: int
    pid: int
    notices: tuple[Notice, ...]
    release: str = ""  # its version, and where that is installed
    stops_clocks: bool = False
