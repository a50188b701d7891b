"""The gate: decides, frame by frame, whether the VM, the sink or the hold gets a parked VM's traffic.

Each connection has one permitted sender. On a copied one that is nobody from the freeze to the hand-over, then the
sink, nobody again from the recall to the graft, and then the VM. None of these changes waits for a switch.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from seamless.network.conversations import Conversations, HeartbeatMeter, QuietConnection
from seamless.network.diversion import Diversion
from seamless.network.frames import FIN, RST, URG, Flow, Kind, Packet, arp_probe, is_wireguard_upkeep, parse
from seamless.network.hold import MOST_FRAMES, Held, Hold
from seamless.network.knocks import Knock, Knocks
from seamless.network.plan import Rules, Verdict
from seamless.protocol.guest import Keepalive
from seamless.protocol.state import TcpState
from seamless.protocol.tracer import Datagram

# More than this through a connection that is about to be copied is no keep-alive.
_KEEPALIVE_BUDGET_BYTES = 16 << 10
_IMPATIENT_SECONDS = 1.0
_SILENT_SECONDS = 1.0  # after which a new connection that is still open wakes the VM
_MOST_WITHHELD = 32
STALLED = "a stall so long that the guest may have given it up"
_DELAYED = "delayed"  # in the place of a token
_REHEARSAL_MAC = bytes.fromhex("025ea31e5500")


class Gate:
    def __init__(
        self,
        rules: Rules,
        on_activity: Callable[[str], None],
        answer_ignored: Callable[[Packet], bytes | None],
        on_upkeep: Callable[[str], None] = lambda _: None,
        heartbeat_max_bytes: int | None = None,
    ) -> None:
        self._on_upkeep = on_upkeep
        self._heartbeats = HeartbeatMeter(heartbeat_max_bytes)
        self._rules = rules
        self._on_activity = on_activity
        self._answer_ignored = answer_ignored
        self._lock = threading.Lock()
        self._hold = Hold()
        self._sinks: dict[Diversion, Callable[[bytes], None]] = {}
        self._candidates: frozenset[Flow] = frozenset()
        self._tokens: dict[Flow, str] = {}  # of the copied sockets
        self._in_sink: set[str] = set()
        self._datagrams: deque[Held] = deque(maxlen=MOST_FRAMES)  # the last that went to copies
        self._withheld: deque[Held] = deque(maxlen=_MOST_WITHHELD)  # the last that the VM sent on held connections
        self._candidate_bytes: Counter[Flow] = Counter()
        self._asleep = self._running_briefly = self._sink_dismissed = self._is_delaying = False
        self._watching = True
        self.copies_may_speak: Callable[[], bool] = lambda: True
        self.on_intake: Callable[[Packet], None] = lambda _: None  # of each payload that goes to a copy
        self.gave_up: dict[Flow, float] = {}  # peers that closed, after their data had been held for this long
        self.conversations = Conversations()
        self.sink_seeks: set[str] = set()  # neighbours whose MAC address its datagrams are waiting for
        self.replied = threading.Event()  # the VM has sent data since it woke
        self._knocks = Knocks()
        self.knock: Knock | None = None  # the first that was a cause to wake
        self.bare_close = ""  # the description of the first FIN or RST with no data that was a cause to wake
        self.last_heard: Packet | None = None  # the last data that came for the VM while it slept

    @property
    def dropped_frames(self) -> int:
        return self._hold.dropped

    @property
    def runs_briefly(self) -> bool:
        return self._running_briefly

    def expect(self, rules: Rules, candidates: Iterable[Flow]) -> None:
        """`candidates` are the sockets that may yet be copied, on which small exchanges are not activity."""
        with self._lock:
            self._rules, self._candidates = rules, frozenset(candidates)

    def attach_sink(self, nic: Diversion, send: Callable[[bytes], None]) -> None:
        self._sinks[nic] = send

    def dismiss_sink(self) -> None:
        """A frame of its own would draw the VM's traffic back to the gate."""
        with self._lock:
            self._sink_dismissed = True

    def hold(self, token: str, flows: Iterable[Flow]) -> None:
        with self._lock:
            self._tokens.update(dict.fromkeys(flows, token))
            self._withheld.clear()

    def hand_over(self, token: str, frozen: Mapping[Flow, TcpState] | None = None) -> None:
        """What the originals sent before they were `frozen` goes out first. The sink would resend it only after 1 s."""
        with self._lock:
            for nic, packet in self._withheld:
                if frozen and (state := frozen.get(packet.outbound_flow())) and _is_within(packet, state):
                    nic.to_network(packet.frame)
            self._in_sink.add(token)
            for held in self._hold.take(token):
                self._admit(held)

    def recall(self, token: str) -> None:
        with self._lock:
            self._in_sink.discard(token)

    def release(self, token: str, unread: Sequence[Datagram] = ()) -> None:
        """Give copied sockets back to the VM, starting with the datagrams that the copies left unread."""
        with self._lock:
            self._in_sink.discard(token)
            self._candidates |= {flow for flow, each in self._tokens.items() if each == token}
            self._tokens = {flow: each for flow, each in self._tokens.items() if each != token}
            wanted, again = list(unread), []
            for held in reversed(self._datagrams):
                if (datagram := Datagram(held.packet.destination_port, held.packet.payload)) in wanted:
                    wanted.remove(datagram)
                    again.append(held)
            for held in (*reversed(again), *self._hold.take(token)):
                self._admit(held)

    def rehearse(self, nic: Diversion, address: str) -> None:
        """Take one frame through the VM's NIC and one back, unseen by the network."""
        nic.to_vm(arp_probe(nic.mac, _REHEARSAL_MAC, address))

    def delay_for_vm(self) -> None:
        """Before a pause in which the VM counts as awake. vhost-net would lose a frame that came meanwhile."""
        with self._lock:
            self._is_delaying = True

    def end_delay(self) -> None:
        with self._lock:
            self._end_delay()

    def _end_delay(self) -> None:
        self._is_delaying = False
        for nic, packet in self._hold.take(_DELAYED):
            nic.to_vm(packet.frame)

    def sleep(self) -> bool:
        """False while a new connection has yet to close without a byte, or to wake the VM."""
        with self._lock:
            if self._knocks.unsettled():
                self._wake_for_knock(time.monotonic() - _SILENT_SECONDS)
                return False
            self._asleep, self._running_briefly = True, False
            self.replied.clear()
            return True

    def wake_for_knocks(self) -> None:
        """If one is waiting. For a VM that cannot be let run for a moment."""
        with self._lock:
            self._wake_for_knock(time.monotonic())

    def _wake_for_knock(self, latest_at: float) -> None:
        if (knocks := self._knocks.unsettled()) and knocks[0].at <= latest_at:
            self._answer_knock(knocks[0])

    def _answer_knock(self, knock: Knock) -> None:
        self.knock = self.knock or knock
        self._on_activity(knock.describe())

    def _is_knock(self, packet: Packet) -> bool:
        """Notes a new connection that the VM can try without a wake. A frozen process could not."""
        flow = packet.inbound_flow()
        if not (packet.opens and self._knocks.add(flow, time.monotonic())):
            return False
        if packet.length or self._rules.shares_a_process(flow, (*self._tokens, *self._candidates)):
            self._knocks.follow(flow, packet, to_vm=True)
            self._answer_knock(self._knocks.by_flow[flow])
        return True

    def quiet_connections(self, keepalives: Iterable[Keepalive]) -> tuple[QuietConnection, ...]:
        with self._lock:
            guarded = (flow for flow in self.conversations.sent if isinstance(flow, Flow) and flow not in self._tokens)
            return tuple(self.conversations.quiet(guarded, keepalives))

    def tend(self, nics: Sequence[Diversion], connections: Iterable[QuietConnection]) -> None:
        with self._lock:
            self.conversations.tend(nics, connections)

    def probe_peers(self) -> float:
        """Returns the seconds until it is to be called again."""
        with self._lock:
            return self.conversations.probe_peers()

    def run_briefly(self) -> bool:
        """The VM runs, for handshakes alone. All else is treated as if it slept. True if one is WireGuard's."""
        with self._lock:
            self._running_briefly = True
            self.replied.clear()
            waiting = self._hold.take(None)
            for held in waiting:
                self._guard(held)
            return any(held.packet.kind is Kind.UDP for held in waiting)

    def open(self) -> set[int]:
        """The VM runs. All but the copied sockets are its own again. Returns the ports that packets waited for."""
        with self._lock:
            self._asleep = self._watching = False
            self._end_delay()
            released = self._hold.take(None)
            for nic, packet in released:
                nic.to_vm(packet.frame)
            return {held.packet.destination_port for held in released} | self._knocked_ports()

    def waiting_ports(self) -> set[int]:
        with self._lock:
            return self._hold.ports() | self._knocked_ports()

    def _knocked_ports(self) -> set[int]:
        return {self.knock.flow.port} if self.knock else set()

    def from_network(self, nic: Diversion, frame: bytes) -> None:
        packet = parse(frame)
        with self._lock:
            if packet.kind is Kind.TCP:
                self._knocks.follow(packet.inbound_flow(), packet, to_vm=True)
                if packet.length and self._asleep and not self._rules.ignores(packet.source):
                    self.last_heard = packet
            self._admit(Held(nic, packet))

    def _token(self, flow: Flow) -> str | None:
        socket = self._rules.socket_for(flow) if flow.protocol == "udp" else flow
        return self._tokens.get(socket) if socket else None

    def _admit(self, held: Held) -> None:
        nic, packet = held
        addressed = packet.frame[:6] == nic.mac
        token = self._token(packet.inbound_flow()) if self._tokens and addressed and not packet.tagged else None
        if token:
            self._admit_copied(token, held)
        elif not self._asleep:
            # A bridge's broadcasts and floods could fill the hold.
            if self._is_delaying and (addressed or packet.kind is Kind.NEIGHBOUR):
                self._hold.add(_DELAYED, held)
            else:
                nic.to_vm(packet.frame)
            self.conversations.repeats_acknowledgement(packet)
            if packet.kind is Kind.NEIGHBOUR and (self._in_sink or self.sink_seeks):
                self._to_sink(held)
            if self._watching and addressed and self._rules.judge(packet, ()) is Verdict.WAKE:
                self._watch(packet, packet.inbound_flow(), packet.describe())
        elif addressed or packet.multicast:
            self._guard(held)

    def _admit_copied(self, token: str, held: Held) -> None:
        packet = held.packet
        if packet.kind is Kind.UDP and (self._rules.ignores(packet.source) or self._is_shut_out(packet)):
            return
        # The sink's sockets stay established, so that there is one state to carry home.
        changes_state = packet.flags & (FIN | RST | URG) or packet.opens
        if packet.flags & (FIN | RST) and (seconds := self._hold.kept_waiting(packet)) > _IMPATIENT_SECONDS:
            self.gave_up.setdefault(packet.inbound_flow(), seconds)
        if self._heartbeats.over(packet) or (token in self._in_sink and changes_state):
            self._on_activity(packet.describe())
        elif token in self._in_sink and not self.copies_may_speak():
            self._on_activity(STALLED)
        elif token in self._in_sink and not self._hold.has(token):
            if packet.length:
                self.on_intake(packet)
            if packet.kind is Kind.UDP:
                self._datagrams.append(held)
            else:
                self.conversations.note_for_sink(held)
            self._to_sink(held)
            return
        self._hold.add(token, held)

    def _is_shut_out(self, packet: Packet) -> bool:
        return self._asleep and self._rules.shuts_out(packet, self.conversations.sent)

    def _guard(self, held: Held) -> None:
        nic, packet = held
        if knock := self._knocks.by_flow.get(packet.inbound_flow()):
            self._guard_knock(knock, held)
            return
        if self._running_briefly and (packet.kind is Kind.NEIGHBOUR or is_wireguard_upkeep(packet)):
            nic.to_vm(packet.frame)
            if packet.kind is not Kind.NEIGHBOUR:
                return
        reply = self.conversations.probe_reply(packet)
        if not reply and self.conversations.repeats_acknowledgement(packet):
            return
        if not reply and packet.kind is Kind.TCP and self._rules.ignores(packet.source):
            reply = self._answer_ignored(packet)
        verdict = self._rules.judge(packet, self.conversations.sent)
        if reply:
            nic.to_network(reply)
        elif verdict is Verdict.SINK:
            self._to_sink(held)
        elif self._is_shut_out(packet):
            return
        elif verdict is Verdict.WAKE and self._is_knock(packet):
            self._guard_knock(self._knocks.by_flow[packet.inbound_flow()], held)
        elif verdict is Verdict.WAKE:
            self._hold.add(None, held)
            if packet.flags & (FIN | RST) and not packet.length:
                self.bare_close = self.bare_close or packet.describe()
            self._on_activity(packet.describe())
        elif verdict is Verdict.UPKEEP:
            self._hold.add(None, held)
            self._on_upkeep(f"a WireGuard handshake from {packet.source}")

    def _guard_knock(self, knock: Knock, held: Held) -> None:
        """Only the guest's kernel can take a connection, so the VM is let run for that. Data waits for the wake."""
        if knock.peer_bytes or self.knock:
            self._hold.add(None, held)
            self._answer_knock(knock)
        elif self._running_briefly:
            held.nic.to_vm(held.packet.frame)
        elif held.packet.opens or not knock.is_closed:
            self._hold.add(None, held)
            self._on_upkeep(knock.describe())
        else:
            self._hold.forget(knock.flow)

    def _watch(self, packet: Packet, flow: Flow, description: str) -> None:
        """While the VM still runs it serves everything, and use of it turns the park round."""
        if not (packet.opens or packet.length) or self._rules.is_background(flow):
            return
        if packet.length and (knock := self._knocks.by_flow.get(flow)):
            self._answer_knock(knock)
            return
        if flow == packet.inbound_flow() and self._is_knock(packet):
            return
        if not packet.opens and (socket := self._rules.socket_for(flow)) and socket in self._candidates:
            self._candidate_bytes[socket] += packet.length
            if self._candidate_bytes[socket] <= _KEEPALIVE_BUDGET_BYTES:
                return
        if not (self.conversations.probe_reply(packet) or self.conversations.answers_guest(packet)):
            self._on_activity(description)

    def from_vm(self, nic: Diversion, frame: bytes) -> None:
        packet = parse(frame)
        flow = packet.outbound_flow()
        with self._lock:
            if packet.kind is Kind.TCP and flow in self._tokens:
                self._withheld.append(Held(nic, packet))
                return
            if frame[:6] == _REHEARSAL_MAC:
                return
            nic.to_network(frame)
            if packet.length and not packet.multicast:
                self.replied.set()
            if flow in self._knocks.by_flow:
                self._knocks.follow(flow, packet, to_vm=False)
            elif packet.kind in (Kind.TCP, Kind.UDP, Kind.ICMP) and not packet.flags & RST:
                self.conversations.note_sent(packet)
            if self._watching and packet.kind is Kind.TCP:
                self._watch(packet, flow, f"TCP data from the guest to {flow.peer} port {flow.peer_port}")

    def from_sink(self, nic: Diversion, frame: bytes) -> None:
        packet = parse(frame)
        with self._lock:
            if frame[6:12] == nic.mac and not self._sink_dismissed and self._sink_may_send(packet):
                if packet.kind is Kind.NEIGHBOUR and packet.multicast and len(self.sink_seeks) < MOST_FRAMES:
                    self.sink_seeks.add(packet.destination)
                nic.to_network(frame)

    def _sink_may_send(self, packet: Packet) -> bool:
        flow = packet.outbound_flow()
        if packet.kind is Kind.UDP:  # Even after the recall: it answers a datagram that the VM will never see.
            return self._rules.socket_for(flow) is not None
        if packet.kind is not Kind.TCP:
            return packet.kind in (Kind.NEIGHBOUR, Kind.ICMP, Kind.OTHER_IP)
        if flow not in self._tokens:
            return self._asleep and bool(packet.flags & RST) and not self._rules.socket_for(flow)
        # The sink closes a socket only when its copy dies, and the peer must not hear of that.
        if self._tokens[flow] not in self._in_sink or packet.flags & (FIN | RST):
            return False
        self.conversations.note_sent(packet)
        if packet.length:
            self.conversations.moved.add(flow)
        return True

    def _to_sink(self, held: Held) -> None:
        if held.packet.kind is Kind.NEIGHBOUR:
            self.sink_seeks -= {held.packet.source, held.packet.destination}
        if send := self._sinks.get(held.nic):
            send(held.packet.frame)


def _is_within(packet: Packet, state: TcpState) -> bool:
    """Whether the segment says nothing that a socket in this state does not know."""
    sends = (packet.seq + packet.length - state.send_seq) % 2**32 <= len(state.unacknowledged)
    acknowledges = (state.receive_seq + len(state.unread) - packet.ack) % 2**32 < 2**31
    return sends and acknowledges and not packet.flags & (FIN | RST)
