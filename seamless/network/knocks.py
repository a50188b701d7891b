"""New TCP connections to a VM, each followed until it shows whether anybody is using the VM."""

import re
from dataclasses import dataclass

from seamless.network.frames import ACK, FIN, RST, Flow, Packet

_COURTESY_BYTES = 64  # enough to greet a server and leave, as with SMTP's QUIT
_MOST_KNOCKS = 256
HTTP_REQUEST = re.compile(rb"[A-Z]{3,12} [/*h]")


@dataclass
class Knock:
    flow: Flow
    at: float  # on the monotonic clock
    peer_bytes: int = 0
    vm_spoke_first: bool = False
    is_ssh: bool = False
    is_closed: bool = False
    peer_has_left: bool = False
    _vm_end: int | None = None  # the number that acknowledges the VM's FIN
    _vm_has_left: bool = False

    @property
    def is_silent(self) -> bool:
        return not (self.peer_bytes or self.vm_spoke_first)

    @property
    def has_asked(self) -> bool:
        """For more than a banner. With SSH, only a login makes that use."""
        return self.peer_bytes > (_COURTESY_BYTES if self.vm_spoke_first or self.is_ssh else 0)

    def describe(self) -> str:
        return f"TCP connection from {self.flow.peer} port {self.flow.peer_port} to port {self.flow.port}"

    def follow(self, packet: Packet, to_vm: bool) -> None:
        if packet.length and self.is_silent:
            self.vm_spoke_first, self.is_ssh = not to_vm, packet.payload.startswith(b"SSH-")
        if to_vm:
            self.peer_bytes += packet.length
            self.peer_has_left |= bool(packet.flags & (FIN | RST))
            self._vm_has_left |= bool(packet.flags & ACK) and packet.ack == self._vm_end
        elif packet.flags & FIN:
            self._vm_end = (packet.seq + packet.length + 1) % 2**32
        self.is_closed |= bool(packet.flags & RST) or (self.peer_has_left and self._vm_has_left)


class Knocks:
    """Those of one park."""

    def __init__(self) -> None:
        self.by_flow: dict[Flow, Knock] = {}

    def add(self, flow: Flow, at: float) -> bool:
        """False if too many are open."""
        if len(self.by_flow) >= _MOST_KNOCKS:
            self.by_flow = {each.flow: each for each in self.unsettled()}
        if has_room := len(self.by_flow) < _MOST_KNOCKS:
            self.by_flow.setdefault(flow, Knock(flow, at))
        return has_room

    def follow(self, flow: Flow, packet: Packet, to_vm: bool) -> None:
        if knock := self.by_flow.get(flow):
            if knock.is_closed and packet.opens:
                del self.by_flow[flow]
            else:
                knock.follow(packet, to_vm)

    def unsettled(self) -> list[Knock]:
        """The oldest first."""
        return [knock for knock in self.by_flow.values() if not (knock.is_closed and knock.is_silent)]
