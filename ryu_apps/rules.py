"""What diverting one VM port does to a switch, as plain data.

No rule forwards a frame towards the VM or the network: the switch's own NORMAL action does, after the operator's
flows. That is what keeps their filters, VLANs and port isolation in effect.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Union

COOKIE = 0x5EA3_1E55_0000_0000
COOKIE_MASK = 0xFFFF_FFFF_0000_0000
TOP_PRIORITY = 0xFFFF


@dataclass(frozen=True)
class Diversion:
    """OpenFlow port numbers."""

    vm_port: int
    outer_port: int  # where the network reaches the gate
    inner_port: int  # where the VM reaches the gate
    announcement: bytes  # a frame from the VM's address


@dataclass(frozen=True)
class Capture:
    """A flow that sends all that comes from one port to another."""

    in_port: int
    out_port: int
    present: bool


@dataclass(frozen=True)
class Teach:
    """A packet-out from which the switch learns the port that the VM's address is on."""

    port: int
    frame: bytes


@dataclass(frozen=True)
class Mute:
    """A port-mod that stops all output, so that broadcasts cannot fill a paused VM's queue."""

    port: int
    muted: bool


@dataclass(frozen=True)
class Hush:
    """A port-mod that stops packet-ins from a port."""

    port: int
    hushed: bool


Change = Union[Capture, Teach, Mute, Hush]


def steer(ports: Diversion) -> list[Change]:
    """A frame that still goes the old way reaches the VM."""
    return [Capture(ports.vm_port, ports.inner_port, present=True), Teach(ports.outer_port, ports.announcement)]


def divert(ports: Diversion) -> list[Change]:
    return [*steer(ports), Mute(ports.vm_port, muted=True)]


def release(ports: Diversion) -> list[Change]:
    return [
        Mute(ports.vm_port, muted=False),
        Capture(ports.vm_port, ports.inner_port, present=False),
        Teach(ports.vm_port, ports.announcement),
    ]


def forget(ports: Diversion) -> list[Change]:
    """For a VM's port that is about to go. The VM's address stays on the outer port."""
    return [Capture(ports.vm_port, ports.inner_port, present=False)]


def stir(ports: Diversion) -> list[Change]:
    """Changes nothing, and has the switch check its cached flows. Nothing is ever sent into the inner port."""
    return [Hush(ports.inner_port, hushed=True), Hush(ports.inner_port, hushed=False)]


CHANGES = {"steer": steer, "divert": divert, "release": release, "forget": forget, "stir": stir}
