"""What the agent discovers in its guest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from seamless.protocol.state import Endpoint, MappedFile


@dataclass(frozen=True)
class Route:
    destination: str  # with its prefix length
    gateway: Optional[str]
    metric: int


@dataclass(frozen=True)
class Interface:
    name: str
    index: int
    mac: str
    mtu: int
    addresses: tuple[str, ...]  # with their prefix lengths
    routes: tuple[Route, ...]  # of every table
    plain: bool  # not a VLAN or tunnel on top of another interface


@dataclass(frozen=True)
class Socket:
    inode: int  # 0 if only the kernel holds it
    protocol: str  # "tcp" or "udp"
    state: str  # "listening", "established" or "transient" for TCP; "bound" for UDP
    local: Endpoint
    peer: Optional[Endpoint]
    pids: tuple[int, ...] = ()
    obstacle: str = ""  # why it cannot be copied
    device: str = ""  # the only interface that it receives on


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    unit: str
    private_bytes: int
    files: tuple[MappedFile, ...]
    obstacle: str = ""  # why it cannot be copied
    may_have_watchdog: bool = True


@dataclass(frozen=True)
class Firewall:
    filters: bool = False
    forwards: bool = False  # packets may be for a container or another machine
    published: tuple[str, ...] = ()  # ports that NAT rules lead elsewhere, such as "tcp/80-90"


@dataclass(frozen=True)
class Inventory:
    interfaces: tuple[Interface, ...]
    sockets: tuple[Socket, ...]
    processes: tuple[Process, ...]
    firewall: Firewall
    cpu_flags: tuple[str, ...]
    copy_obstacle: str  # why this guest can have no copies at all
    inhibitors: tuple[str, ...]
    makes_drafts: bool = False
