"""The gate: decides, frame by frame, whether the VM, the sink or the hold gets a parked VM's traffic.

Each connection has one permitted sender. On a copied one that is nobody from the freeze to the hand-over, then the
sink, nobody again from the recall to the graft, and then the VM. None of these changes waits for a switch.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from seamless.network.conversations import Conversations, HeartbeatMeter, QuietConnection
from seamless.network.dhcp import Lease
from seamless.network.diversion import Diversion
from seamless.network.exchanges import NO_KEEPALIVES, Exchanges, KeepaliveLimits
from seamless.network.frames import FIN, RST, URG, Flow, Kind, Packet, parse
from seamless.network.gate_filter import sleep_filter
from seamless.network.guards import Guards
from seamless.network.hold import MOST_FRAMES, Held, Hold
from seamless.network.lore import Lessons, Lore, Place
from seamless.network.offers import Offers
from seamless.network.plan import Rules
from seamless.network.questions import Questions
from seamless.network.renewals import Renewals
from seamless.protocol.guest import Keepalive
from seamless.protocol.state import TcpState
from seamless.protocol.tracer import Datagram

_IMPATIENT_SECONDS = 1.0
_ROUND_TRIP_SECONDS = 1.0
_MOST_WITHHELD = 32
STALLED = "the park stalled for so long that the guest may have given up on it"
_DELAYED = "delayed"  # in the place of a token


class Gate:
    def __init__(
        self,
        rules: Rules,
        on_activity: Callable[[str], None],
        answer_ignored: Callable[[Packet], bytes | None],
        on_upkeep: Callable[[str], None] = lambda _: None,
        heartbeat_max_bytes: int | None = None,
        keepalives: KeepaliveLimits = NO_KEEPALIVES,
        lore: Lore | None = None,
    ) -> None:
        self.lore = lore = lore or Lore()
        self._heartbeats, self._renewals = HeartbeatMeter(heartbeat_max_bytes), Renewals(lore)
        self._offers = Offers(self._renewals)
        self._on_activity = on_activity
        self._lock = threading.Lock()
        self._hold = Hold()
        self._sinks: dict[Diversion, Callable[[bytes], None]] = {}
        self._tokens: dict[Flow, str] = {}  # of the copied sockets
        self._in_sink: set[str] = set()
        self._datagrams: deque[Held] = deque(maxlen=MOST_FRAMES)  # the last that went to copies
        self._withheld: deque[Held] = deque(maxlen=_MOST_WITHHELD)  # the last that the VM sent on held connections
        self._filtered: Sequence[Diversion] = ()
        self._sink_dismissed = self._is_delaying = False
        self._answers_due_at = -math.inf
        self.copies_may_speak: Callable[[], bool] = lambda: True
        self.on_intake: Callable[[Packet], None] = lambda _: None  # of each payload that goes to a copy
        self.gave_up: dict[Flow, float] = {}  # peers that closed, after their data had been held for this long
        self.conversations = Conversations()
        self.sink_seeks: set[str] = set()  # neighbours whose MAC address its datagrams are waiting for
        self.replied = threading.Event()  # the VM has sent data since it woke
        self.guards = Guards(
            *(rules, lore, Questions(lore), Exchanges(lore, keepalives), self._hold, self.conversations),
            *(on_activity, on_upkeep, answer_ignored, self._to_sink, lambda: self._tokens),
        )

    @property
    def dropped_frames(self) -> int:
        return self._hold.dropped

    @property
    def runs_briefly(self) -> bool:
        return self.guards.runs_briefly

    def expect(self, rules: Rules, candidates: Iterable[Flow]) -> None:
        """`candidates` are the sockets that may yet be copied, on which small exchanges are not activity."""
        with self._lock:
            self.guards.rules, self.guards.candidates = rules, frozenset(candidates)

    def attach_sink(self, nic: Diversion, send: Callable[[bytes], None]) -> None:
        self._sinks[nic] = send

    def detach_sinks(self) -> None:
        with self._lock:
            self._sinks.clear()
            self.sink_seeks.clear()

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
            if token in self._in_sink:
                self._in_sink.discard(token)
                self._take_withheld(token)  # The copies have gone on from there.

    def _take_withheld(self, token: str) -> list[Held]:
        taken = [held for held in self._withheld if self._tokens.get(held.packet.outbound_flow()) == token]
        for held in taken:
            self._withheld.remove(held)
        return taken

    def release(self, token: str, unread: Sequence[Datagram] = ()) -> None:
        """Give copied sockets back to the VM, starting with the datagrams that the copies left unread.

        A thawed original may have answered already, and would repeat that only after 200 ms.
        """
        self.recall(token)
        with self._lock:
            answers = self._take_withheld(token)
            self.guards.candidates |= {flow for flow, each in self._tokens.items() if each == token}
            self._tokens = {flow: each for flow, each in self._tokens.items() if each != token}
            for nic, packet in answers:
                if packet.length and not packet.flags & (FIN | RST):
                    self._pass_out(nic, packet)
            wanted, again = list(unread), []
            for held in reversed(self._datagrams):
                if (datagram := Datagram(held.packet.destination_port, held.packet.payload)) in wanted:
                    wanted.remove(datagram)
                    again.append(held)
            for held in (*reversed(again), *self._hold.take(token)):
                self._admit(held)

    def rehearse(self, nics: Sequence[Diversion]) -> None:
        """Take one frame through each of the VM's NICs and one back, unseen by the network."""
        with self._lock:
            self.guards.questions.rehearse(nics)

    def has_answered(self) -> bool:
        return self.guards.questions.has_answered

    def survey(self, nics: Sequence[Diversion], hints: Iterable[Place]) -> None:
        with self._lock:
            self.guards.questions.survey(nics, hints)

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

    def expect_answers(self) -> None:
        """To the guest's probes. A distant peer's would come after the pause, and pass for news."""
        with self._lock:
            self._answers_due_at = time.monotonic() + _ROUND_TRIP_SECONDS

    def sleep(self) -> bool:
        with self._lock:
            if time.monotonic() < self._answers_due_at and any(map(self.conversations.is_unanswered, self._guarded())):
                return False
            self._answers_due_at = -math.inf
            if is_asleep := self.guards.sleep():
                self.replied.clear()
            return is_asleep

    def filter_noise(self, nics: Sequence[Diversion]) -> None:
        """Have the kernel drop what the gate would, until the VM runs. Only the thread that lets it run calls this."""
        with self._lock:
            if not self.guards.is_asleep or self.runs_briefly or self.is_filtered:
                return
            addresses, sought = self.guards.rules.addresses(), self.guards.questions.sought()
        self._filtered = nics
        for nic in nics:
            nic.set_filter(sleep_filter(nic.mac, addresses, sought))

    @property
    def is_filtered(self) -> bool:
        return any(nic.is_filtered for nic in self._filtered)

    def hear_everything(self) -> None:
        """Any thread may call this. It returns only once the filters are gone."""
        for nic in self._filtered:
            nic.set_filter(b"")

    def wake_for_clients(self) -> None:
        with self._lock:
            self.guards.wake_for_clients()

    def may_be_used(self) -> bool:
        with self._lock:
            return self.guards.may_be_used()

    def quiet_connections(self, keepalives: Iterable[Keepalive]) -> tuple[QuietConnection, ...]:
        with self._lock:
            return tuple(self.conversations.quiet(self._guarded(), keepalives))

    def _guarded(self) -> Iterable[Flow]:
        return (flow for flow in self.conversations.sent if flow not in self._tokens)

    def tend(self, nics: Sequence[Diversion], connections: Iterable[QuietConnection]) -> None:
        with self._lock:
            self.conversations.tend(nics, connections)

    def probe_peers(self) -> float:
        """Returns the seconds until it is to be called again."""
        with self._lock:
            return self.conversations.probe_peers()

    def lessons(self) -> Lessons:
        with self._lock:
            return self.lore.lessons()

    def leases(self) -> tuple[Lease, ...]:
        """Of the addresses that the guest has confirmed."""
        with self._lock:
            own = {address for _, address in self.lore.addresses} if self.guards.rules.is_blind else set()
            return tuple(each for each in self.lore.leases.values() if each.address in own)

    def renew_leases(self, nics: Sequence[Diversion], on_failure: Callable[[str], None]) -> float:
        """Returns the seconds until it is to be called again. A guest with our agent is woken to do that itself."""
        with self._lock:
            seconds, failures = self._renewals.send_due(nics) if self.guards.rules.is_blind else (math.inf, [])
        for failure in failures:  # No frame must wait for the journal.
            on_failure(failure)
        return seconds

    def run_briefly(self) -> bool:
        self.hear_everything()
        with self._lock:
            self.replied.clear()
            return self.guards.run_briefly()

    def open(self) -> set[int]:
        """The VM runs. All but the copied sockets are its own again. Returns the ports that packets waited for."""
        self.hear_everything()
        with self._lock:
            self.guards.is_asleep = self.guards.is_watching = False
            self._end_delay()
            released = self._hold.take(None)
            for nic, packet in released:
                nic.to_vm(packet.frame)
            return {held.packet.destination_port for held in released} | self._knocked_ports()

    def has_caller(self) -> bool:
        with self._lock:
            return any(held.packet.opens for held in self._hold.peek(None))

    def waiting_ports(self) -> set[int]:
        with self._lock:
            return self._hold.ports() | self._knocked_ports()

    def _knocked_ports(self) -> set[int]:
        return {self.guards.knock.flow.port} if self.guards.knock else set()

    def from_network(self, nic: Diversion, frame: bytes) -> None:
        packet = parse(frame)
        with self._lock:
            if self._renewals.takes(packet):
                return
            held = Held(nic, packet)
            if self.guards.rules.is_blind and self.guards.is_asleep and (objection := self._offers.objection(held)):
                nic.to_network(objection)
                return
            self.guards.note_arrival(packet)
            self._admit(held)

    def _token(self, flow: Flow) -> str | None:
        socket = self.guards.rules.socket_for(flow) if flow.protocol == "udp" else flow
        return self._tokens.get(socket) if socket else None

    def _admit(self, held: Held) -> None:
        nic, packet = held
        addressed = packet.frame[:6] == nic.mac
        token = self._token(packet.inbound_flow()) if self._tokens and addressed and not packet.tagged else None
        if token:
            self._admit_copied(token, held)
        elif not self.guards.is_asleep:
            # A bridge's broadcasts and floods could fill the hold.
            if self._is_delaying and (addressed or packet.kind is Kind.NEIGHBOUR):
                self._hold.add(_DELAYED, held)
            else:
                nic.to_vm(packet.frame)
            if packet.kind is Kind.NEIGHBOUR and (self._in_sink or self.sink_seeks):
                self._to_sink(held)
            self.guards.pass_by(held)
        else:
            self.guards.admit(held)

    def _admit_copied(self, token: str, held: Held) -> None:
        packet = held.packet
        if packet.kind is Kind.UDP and (self.guards.rules.ignores(packet.source) or self.guards.is_shut_out(packet)):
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

    def from_vm(self, nic: Diversion, frame: bytes) -> None:
        packet = parse(frame)
        flow = packet.outbound_flow()
        with self._lock:
            if packet.kind is Kind.TCP and flow in self._tokens:
                self._withheld.append(Held(nic, packet))
                return
            if not self.guards.questions.is_for_gate(packet):
                self._pass_out(nic, packet)
                if self.guards.rules.is_blind and self.guards.is_watching:
                    self.guards.questions.confirm_source(nic, packet)

    def _pass_out(self, nic: Diversion, packet: Packet) -> None:
        nic.to_network(packet.frame)
        if packet.length and not packet.multicast:
            self.replied.set()
        self.guards.hear_vm(packet)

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
            return self.guards.rules.socket_for(flow) is not None
        if packet.kind is not Kind.TCP:
            return packet.kind in (Kind.NEIGHBOUR, Kind.ICMP, Kind.OTHER_IP)
        if flow not in self._tokens:
            return self.guards.is_asleep and bool(packet.flags & RST) and not self.guards.rules.socket_for(flow)
        # The sink closes a socket only when its copy dies, and the peer must not hear of that.
        if self._tokens[flow] not in self._in_sink or packet.flags & (FIN | RST):
            return False
        self.conversations.note_sent(packet)
        if packet.length:
            self.conversations.moved.add(flow)
        return True

    def _to_sink(self, held: Held) -> bool:
        if held.packet.kind is Kind.NEIGHBOUR:
            self.sink_seeks -= {held.packet.source, held.packet.destination}
        if send := self._sinks.get(held.nic):
            send(held.packet.frame)
        return send is not None


def _is_within(packet: Packet, state: TcpState) -> bool:
    """Whether the segment says nothing that a socket in this state does not know."""
    sends = (packet.seq + packet.length - state.send_seq) % 2**32 <= len(state.unacknowledged)
    acknowledges = (state.receive_seq + len(state.unread) - packet.ack) % 2**32 < 2**31
    return sends and acknowledges and not packet.flags & (FIN | RST)
