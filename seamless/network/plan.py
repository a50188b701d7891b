"""What a parked VM's packets are for, and so where each one goes."""

import contextlib
import enum
import ipaddress
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from seamless.network.frames import ACK, RST, Flow, Kind, Packet, is_wireguard_handshake, is_wireguard_keepalive
from seamless.protocol.inventory import Firewall, Socket

_WILDCARDS = ("0.0.0.0", "::")
Networks = Sequence[ipaddress.IPv4Network | ipaddress.IPv6Network]


@dataclass(frozen=True)
class Plan:
    sink_addresses: tuple[str, ...]
    guest_addresses: tuple[str, ...]  # those, and the ones on VLANs, tunnels and inner bridges
    sockets: tuple[Socket, ...]
    firewall: Firewall
    background: tuple[Socket, ...] = ()  # connections that ignored processes opened
    is_blind: bool = False  # Nothing inside the guest has told us any of this.


NO_PLAN = Plan((), (), (), Firewall())


class Verdict(enum.Enum):
    SINK = "the sink's kernel answers, or without a sink the gate"
    ASK = "only the VM's kernel knows whether it answers"
    WAKE = "only the VM can answer"
    UPKEEP = "only the VM can answer, but nobody is using it"
    DROP = "nobody would answer"


def flow_of(socket: Socket) -> Flow:
    """A socket without a peer stands for every flow to its port."""
    peer = (socket.peer.address, socket.peer.port) if socket.peer else ("", 0)
    return Flow(socket.protocol, socket.local.address, socket.local.port, *peer)


def lookups(flow: Flow) -> tuple[Flow, ...]:
    """The sockets that could take a flow, in the kernel's order."""
    addresses = (flow.address, *_WILDCARDS[":" in flow.address :])
    return (flow, *(Flow(flow.protocol, address, flow.port, "", 0) for address in addresses))


def _is_in(address: str, networks: Networks) -> bool:
    return bool(networks and address) and any(ipaddress.ip_address(address) in each for each in networks)


class Rules:
    def __init__(self, plan: Plan, ignored: Networks, only: Networks = ()) -> None:
        """If there are `only` networks, no other may wake the VM with something new."""
        self._only, self.is_blind = only, plan.is_blind
        self._sink_addresses = frozenset(plan.sink_addresses)
        self._guest_addresses = frozenset(plan.guest_addresses)
        self._sockets: dict[Flow, set[int]] = {}  # with the processes that hold them
        for socket in plan.sockets:
            self._sockets.setdefault(flow_of(socket), set()).update(socket.pids)
        self._background = frozenset(map(flow_of, plan.background))
        self._firewall = plan.firewall
        self._ignored = ignored
        self._published: list[tuple[str, range]] = []
        for entry in plan.firewall.published:
            protocol, _, ports = entry.partition("/")
            with contextlib.suppress(ValueError):
                self._published.append((protocol, range(int(ports.split("-")[0]), int(ports.split("-")[-1]) + 1)))

    def addresses(self) -> frozenset[str] | None:
        """The guest's. None if it may have any."""
        return None if self.is_blind else self._guest_addresses | self._sink_addresses

    def ignores(self, address: str) -> bool:
        return _is_in(address, self._ignored)

    def excludes(self, address: str) -> bool:
        return bool(self._only and address) and not _is_in(address, self._only)

    def shuts_out(self, packet: Packet, answered: Collection[Flow]) -> bool:
        """A conversation that the VM is in may always go on."""
        if not self._only or packet.kind is Kind.NEIGHBOUR or _is_in(packet.source, self._only):
            return False
        if packet.kind is Kind.TCP and (packet.opens or self._firewall.forwards):  # NAT hides a container's sockets.
            return packet.opens
        return packet.inbound_flow() not in self._sockets and packet.inbound_flow() not in answered

    def shares_a_process(self, flow: Flow, sockets: Iterable[Flow]) -> bool:
        """Whether the socket that would take this flow belongs to a process that has one of those."""
        pids = self._sockets.get(self.socket_for(flow) or flow, set())
        return any(not pids.isdisjoint(self._sockets.get(each, ())) for each in sockets)

    def is_background(self, flow: Flow) -> bool:
        return flow in self._background or self.ignores(flow.peer)

    def socket_for(self, flow: Flow) -> Flow | None:
        return next((key for key in lookups(flow) if key in self._sockets), None)

    def judge(self, packet: Packet, answered: Collection[Flow]) -> Verdict:
        """For a packet that no copy takes. `answered` has the flows that the VM has sent on."""
        if packet.kind is Kind.NEIGHBOUR:
            if self.is_blind:
                return Verdict.SINK
            if packet.destination in self._guest_addresses and packet.destination not in self._sink_addresses:
                return Verdict.WAKE
            return Verdict.DROP if packet.tagged else Verdict.SINK
        if packet.multicast or packet.kind is Kind.OTHER:
            # Switches that snoop ask who listens to which group, and NDP depends on the answer.
            return Verdict.SINK if packet.kind is Kind.ICMP and not packet.tagged else Verdict.DROP
        verdict = _judge_blindly(packet, answered) if self.is_blind else self._judge_unicast(packet, answered)
        if verdict not in (Verdict.WAKE, Verdict.ASK) or (verdict is Verdict.ASK and packet.kind is Kind.PING):
            return verdict
        if self.is_background(packet.inbound_flow()) or is_wireguard_keepalive(packet):
            return Verdict.DROP
        return Verdict.UPKEEP if is_wireguard_handshake(packet) else verdict

    def _judge_unicast(self, packet: Packet, answered: Collection[Flow]) -> Verdict:
        firewall = self._firewall
        if packet.tagged or packet.destination not in self._sink_addresses:
            return Verdict.WAKE if firewall.forwards or packet.destination in self._guest_addresses else Verdict.DROP
        if packet.kind is Kind.PING:
            return Verdict.ASK if firewall.filters else Verdict.SINK
        if packet.kind is Kind.ICMP:
            return Verdict.SINK
        if packet.kind is Kind.OTHER_IP:
            return Verdict.WAKE
        flow = packet.inbound_flow()
        published = any(protocol == flow.protocol and flow.port in ports for protocol, ports in self._published)
        if published or flow in answered or self.socket_for(flow):
            return Verdict.WAKE
        if firewall.forwards and not packet.opens:  # It may be for a container, which NAT hides.
            return Verdict.WAKE
        # The sink refuses closed ports, but must never reset what might be a connection.
        refusable = packet.opens or packet.kind is Kind.UDP
        return Verdict.SINK if refusable and not firewall.filters else Verdict.DROP


def _judge_blindly(packet: Packet, answered: Collection[Flow]) -> Verdict:
    if packet.kind is Kind.ICMP:
        return Verdict.DROP
    is_new = packet.inbound_flow() not in answered
    if packet.kind is Kind.TCP:
        is_probe = packet.flags == ACK and packet.length <= 1  # Data would have PSH.
        is_for_kernel = is_probe or (packet.opens and not packet.length) or (is_new and packet.flags & RST)
        return Verdict.ASK if is_for_kernel else Verdict.WAKE
    return Verdict.ASK if packet.kind is Kind.PING or (packet.kind is Kind.UDP and is_new) else Verdict.WAKE
