"""Follow a running VM's conversations, to find the last time that its network was really used.

Nothing is use unless the VM takes part. That alone rules out scans, stray segments and frames flooded to every port.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address

from seamless.config.settings import VmSettings
from seamless.network.frames import ACK, RST, SYN, Flow, Kind, Packet, is_wireguard_upkeep
from seamless.network.watch import Capture, Sighting
from seamless.orchestrator.idle.activity import Use, latest
from seamless.orchestrator.idle.heartbeats import carries_heartbeats, find_heartbeats
from seamless.orchestrator.idle.keepalives import Segment, find_keepalives
from seamless.protocol.inventory import Socket

_MAX_FLOWS = 1024
_MAX_SEGMENTS = 128  # of one connection; enough for three slow keep-alives among the other end's quick ones
_IGNORED_SHARE = 0.9  # of a full buffer, for the frames that did not fit to pass for ignored too
_ANSWER_SECONDS = 5.0  # a datagram this soon after one in the other direction answers it

_SocketKey = tuple[str, int, str, int]  # the protocol, the VM's port, and the peer's address and port if it has one


@dataclass
class _Conversation:
    vm_spoke: bool = False
    peer_began: bool = False
    ignored: bool = False  # an ignored process was seen to hold this TCP connection
    began_at: float = -math.inf  # the latest exchange of datagrams
    next_seq: dict[bool, int] = field(default_factory=dict)  # by `to_vm`
    segments: list[Segment] = field(default_factory=list)
    keepalives: set[Segment] = field(default_factory=set)
    certain_use: Use | None = None
    use: Use | None = None  # may yet turn out to be a keep-alive


class TrafficJudge:
    def __init__(self) -> None:
        self._conversations: OrderedDict[Flow, _Conversation] = OrderedDict()
        self._certain_use: Use | None = None
        self._held: set[_SocketKey] = set()

    def last_use(
        self, capture: Capture, now: float, settings: VmSettings, ignored: Sequence[Socket] = (), brief: bool = False
    ) -> Use | None:
        """Take in one more capture. The answer moves back in time when payloads prove to be keep-alives.

        `ignored` are the sockets of ignored processes. A `brief` look after a wake is too short to show any rhythm.
        """
        sockets = {_socket_key(each) for each in ignored}
        held, self._held = sockets | self._held, sockets  # A socket may have closed since the last sample.
        changed, ignored_frames = {}, 0
        for sighting in capture.sightings:
            packet = sighting.packet
            flow = packet.inbound_flow() if sighting.to_vm else packet.outbound_flow()
            if _is_noise(packet, flow, settings):
                continue
            if packet.kind is Kind.TCP:
                changed[flow] = self._conversation(flow)
                _follow_tcp(changed[flow], sighting, flow, settings)
                changed[flow].ignored |= ("tcp", flow.port, flow.peer, flow.peer_port) in held
                ignored_frames += changed[flow].ignored
            elif packet.kind is Kind.UDP:
                conversation = self._conversation(flow)
                use = _udp_use(conversation, sighting, flow, settings)
                # A runtime binds the ports that it publishes for containers, so what a peer begins there is use.
                own = ("udp", flow.port, "", 0) in held and not conversation.peer_began
                if own or ("udp", flow.port, flow.peer, flow.peer_port) in held:
                    ignored_frames += 1
                else:
                    self._note(use)
            elif not sighting.to_vm:
                self._note(Use(sighting.at, f"IP traffic to {flow.peer}"))
        for flow, conversation in changed.items():
            _judge_payloads(conversation, flow, settings, brief)
        while len(self._conversations) > _MAX_FLOWS:
            self._note(self._conversations.popitem(last=False)[1].use)
        if capture.overflowed and ignored_frames <= _IGNORED_SHARE * len(capture.sightings):
            self._note(Use(now, "heavy network traffic"))
        return latest(self._certain_use, *(each.use for each in self._conversations.values()))

    def _conversation(self, flow: Flow) -> _Conversation:
        conversation = self._conversations.setdefault(flow, _Conversation())
        self._conversations.move_to_end(flow)
        return conversation

    def _note(self, use: Use | None) -> None:
        self._certain_use = latest(self._certain_use, use)


def _socket_key(socket: Socket) -> _SocketKey:
    peer = socket.peer
    return socket.protocol, socket.local.port, peer.address if peer else "", peer.port if peer else 0


def _is_noise(packet: Packet, flow: Flow, settings: VmSettings) -> bool:
    if packet.multicast or packet.kind not in (Kind.TCP, Kind.UDP, Kind.OTHER_IP) or packet.opens or packet.flags & RST:
        return True
    return any(ip_address(flow.peer) in network for network in settings.ignore_sources)


def _follow_tcp(conversation: _Conversation, sighting: Sighting, flow: Flow, settings: VmSettings) -> None:
    packet, to_vm = sighting.packet, sighting.to_vm
    conversation.vm_spoke |= not to_vm
    if packet.flags & SYN:
        conversation.peer_began, conversation.ignored = not to_vm, False
        conversation.next_seq.clear()
    if flow.peer_port in settings.ignore_ports and not conversation.peer_began:
        return
    if packet.flags & SYN:
        conversation.certain_use = Use(sighting.at, f"a TCP connection {_ends(flow, to_vm=not to_vm)}")
        return
    # Neither a retransmission nor the stale byte in some systems' keep-alive probes goes beyond what was sent before.
    if _advance(conversation, to_vm, packet.seq + packet.length) and packet.length:
        conversation.segments.append(Segment(sighting.at, to_vm, packet.length))
    if packet.flags & ACK:
        _advance(conversation, not to_vm, packet.ack)


def _advance(conversation: _Conversation, to_vm: bool, seq: int) -> bool:
    is_new = to_vm not in conversation.next_seq or 0 < (seq - conversation.next_seq[to_vm]) % 2**32 < 2**31
    if is_new:
        conversation.next_seq[to_vm] = seq
    return is_new


def _judge_payloads(conversation: _Conversation, flow: Flow, settings: VmSettings, brief: bool) -> None:
    if conversation.ignored:
        conversation.segments, conversation.certain_use, conversation.use = [], None, None
        return
    keepalives = conversation.keepalives | find_keepalives(conversation.segments, flow, settings)
    keepalives |= find_heartbeats(conversation.segments, flow, settings)
    if brief:
        # The answers to all the heartbeats that queued during the park may leave in one segment.
        backlog = carries_heartbeats(flow, settings)
        small_bytes = settings.keepalive_max_bytes
        keepalives |= {
            each for each in conversation.segments if each.size_bytes <= small_bytes or (backlog and not each.to_vm)
        }

    def last_use(segments: list[Segment]) -> Use | None:
        last = next((segment for segment in reversed(segments) if segment not in keepalives), None)
        return Use(last.at, f"TCP data {_ends(flow, last.to_vm)}") if last else None

    forgotten, conversation.segments = conversation.segments[:-_MAX_SEGMENTS], conversation.segments[-_MAX_SEGMENTS:]
    conversation.keepalives = keepalives.intersection(conversation.segments)
    conversation.certain_use = latest(conversation.certain_use, last_use(forgotten))
    if conversation.vm_spoke:
        conversation.use = latest(conversation.certain_use, last_use(conversation.segments))


def _udp_use(conversation: _Conversation, sighting: Sighting, flow: Flow, settings: VmSettings) -> Use | None:
    if is_wireguard_upkeep(sighting.packet):
        return None
    if sighting.at - conversation.began_at > _ANSWER_SECONDS:
        conversation.began_at, conversation.peer_began = sighting.at, sighting.to_vm
    if sighting.to_vm or (flow.peer_port in settings.ignore_ports and not conversation.peer_began):
        return None
    return Use(sighting.at, f"UDP traffic {_ends(flow, to_vm=conversation.peer_began)}")


def _ends(flow: Flow, to_vm: bool) -> str:
    peer = f"{flow.peer} port {flow.peer_port}"
    return f"from {peer} to port {flow.port}" if to_vm else f"from port {flow.port} to {peer}"
