"""Follow a running VM's conversations, to find the last time that its network was really used.

Nothing is use unless a peer begins it and the VM takes part. That alone rules out scans, stray segments and frames
flooded to every port. What the VM begins is kept apart: it needs a VM that runs, but not one that has its memory.
"""

from collections import OrderedDict
from collections.abc import Callable
from ipaddress import ip_address

from seamless.config.settings import VmSettings
from seamless.network.frames import RST, Flow, Kind, Packet
from seamless.network.knocks import Knock
from seamless.network.watch import Capture, Sighting
from seamless.orchestrator.idle.activity import Heard, Use, had_a_job, latest
from seamless.orchestrator.idle.conversation import Conversation
from seamless.protocol.idle import Usage
from seamless.protocol.inventory import Socket

_MAX_FLOWS = 1024
_MOST_SHARE = 0.9  # of a full buffer, for the frames that did not fit to pass for the same kind

_SocketKey = tuple[str, int, str, int]  # the protocol, the VM's port, and the peer's address and port if it has one


class TrafficJudge:
    def __init__(self, on_visit: Callable[[Flow, float, bool], None] = lambda *_: None) -> None:
        """`on_visit` is told of each use of a TCP port: when it was, and whether it was HTTP."""
        self._on_visit = on_visit
        self._conversations: OrderedDict[Flow, Conversation] = OrderedDict()
        self._certain = Heard()
        self._held: set[_SocketKey] = set()
        self._usage: Usage | None = None

    def expect(self, knock: Knock) -> None:
        """Go on with a connection whose beginning only the gate saw."""
        self._conversation(knock.flow).adopt(knock)

    def hear(self, capture: Capture, now: float, settings: VmSettings, usage: Usage, brief: bool = False) -> Heard:
        """Take in one more capture. The answer moves back in time when payloads prove to be keep-alives.

        A `brief` look after a wake is too short to show any rhythm.
        """
        sockets = {_socket_key(each) for each in usage.ignored_sockets}
        held, self._held = sockets | self._held, sockets  # A socket may have closed since the last sample.
        in_job, self._usage = had_a_job(self._usage or usage, usage), usage
        touched = [each for seen in capture.sightings if (each := self._follow(seen, settings, held, in_job))]
        for conversation in {*touched, *(each for each in self._conversations.values() if each.is_undecided)}:
            conversation.judge(now, settings, usage, brief)
            if (use := conversation.heard.use) and conversation.flow.protocol == "tcp":
                self._on_visit(conversation.flow, use.at, conversation.is_http)
        while len(self._conversations) > _MAX_FLOWS:
            self._note(self._conversations.popitem(last=False)[1].heard)
        if capture.overflowed:
            self._note(_flood(Use(now, "heavy network traffic"), touched, len(capture.sightings), in_job))
        return _merged(self._certain, *(each.heard for each in self._conversations.values()))

    def _follow(self, seen: Sighting, settings: VmSettings, held: set[_SocketKey], in_job: bool) -> Conversation | None:
        packet = seen.packet
        flow = packet.inbound_flow() if seen.to_vm else packet.outbound_flow()
        if _is_noise(packet, flow, settings) or (packet.flags & RST and flow not in self._conversations):
            return None
        if packet.kind is Kind.OTHER_IP:
            self._note(Heard(None if seen.to_vm else Use(seen.at, f"IP traffic to {flow.peer}")))
            return None
        conversation = self._conversation(flow)
        is_held = (flow.protocol, flow.port, flow.peer, flow.peer_port) in held
        if packet.kind is Kind.TCP:
            conversation.follow_tcp(seen, settings, is_held, in_job)
        else:
            conversation.follow_udp(seen, settings, is_held, ("udp", flow.port, "", 0) in held, in_job)
        return conversation

    def _conversation(self, flow: Flow) -> Conversation:
        if flow not in self._conversations:
            self._conversations[flow] = Conversation(flow)
        self._conversations.move_to_end(flow)
        return self._conversations[flow]

    def _note(self, heard: Heard) -> None:
        self._certain = _merged(self._certain, heard)


def _merged(*all_heard: Heard) -> Heard:
    kinds = zip(*((each.use, each.own, each.passing) for each in all_heard), strict=True)
    return Heard(*(latest(*kind) for kind in kinds))


def _flood(use: Use, by_frame: list[Conversation], frames: int, in_job: bool) -> Heard:
    """`by_frame` has the conversation of each frame that was no noise."""
    counted, fewest = [each for each in by_frame if not each.is_ignored], (1 - _MOST_SHARE) * frames
    if len(counted) < fewest:
        return Heard()
    return Heard(passing=use) if in_job and sum(each.peer_began for each in counted) < fewest else Heard(use)


def _socket_key(socket: Socket) -> _SocketKey:
    peer = socket.peer
    return socket.protocol, socket.local.port, peer.address if peer else "", peer.port if peer else 0


def _is_noise(packet: Packet, flow: Flow, settings: VmSettings) -> bool:
    if packet.multicast or packet.kind not in (Kind.TCP, Kind.UDP, Kind.OTHER_IP) or packet.opens:
        return True
    return any(ip_address(flow.peer) in network for network in settings.ignore_sources)
