"""What becomes of the packets that no copy takes: they are answered for the VM, or get a brief run, or wake it.

The gate calls all of this under its lock.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from seamless.network import replies, stand_in
from seamless.network.conversations import Conversations
from seamless.network.exchanges import Exchanges
from seamless.network.frames import ACK, FIN, RST, SYN, Flow, Kind, Packet, is_wireguard_upkeep
from seamless.network.hold import Held, Hold
from seamless.network.knocks import Knock, Knocks
from seamless.network.lore import Lore
from seamless.network.plan import Rules, Verdict
from seamless.network.questions import Questions

# More than this through a connection that is about to be copied is no keep-alive.
_KEEPALIVE_BUDGET_BYTES = 16 << 10
_SILENT_SECONDS = 1.0  # after which a new connection that is still open wakes the VM


@dataclass
class Guards:
    rules: Rules
    lore: Lore
    questions: Questions
    _exchanges: Exchanges
    _hold: Hold
    _conversations: Conversations
    _on_activity: Callable[[str], None]
    _on_upkeep: Callable[[str], None]
    _answer_ignored: Callable[[Packet], bytes | None]
    _to_sink: Callable[[Held], bool]  # False if there is none
    _copied: Callable[[], Collection[Flow]]

    candidates: frozenset[Flow] = frozenset()  # the sockets that may yet be copied
    is_asleep: bool = False
    runs_briefly: bool = False
    is_watching: bool = True  # until the wake
    knock: Knock | None = None  # the first that was a cause to wake
    bare_close: str = ""  # the description of the first FIN or RST with no data that was a cause to wake
    doubt: str = ""  # a packet that the VM was let run for, and that a process may be at work on
    last_heard: Packet | None = None  # the last data that came for the VM while it slept
    _knocks: Knocks = field(default_factory=Knocks)
    _candidate_bytes: Counter[Flow] = field(default_factory=Counter)

    def sleep(self) -> bool:
        """False while the VM has yet to answer, or a new connection to close without a byte or to wake it."""
        if (doubts := self.questions.settle()) is None:
            return False
        if self.runs_briefly:
            asked = (each for each in doubts if not self._conversations.answers_guest(each))
            self.doubt = self.doubt or next(map(Packet.describe, asked), "")
        if self._knocks.unsettled() or self._exchanges.is_open():
            self._wake_for_knock(time.monotonic() - _SILENT_SECONDS)
            return False
        if unanswered := self._exchanges.unanswered():
            self._on_activity(unanswered.describe())
        self.is_asleep, self.runs_briefly = True, False
        for held in self.questions.take_late():
            if held.packet.kind is Kind.UDP:  # It must not arrive twice, so the VM only gets the time to read it.
                self.questions.note(held)
                self._on_upkeep(held.packet.describe())
            else:
                self._guard(held)
        return True

    def wake_for_clients(self) -> None:
        """If one is waiting. For a VM that cannot be let run for a moment."""
        self._wake_for_knock(time.monotonic())
        for _, packet in self._hold.peek(None):
            if packet.opens or (packet.length and packet.kind is Kind.TCP):
                self._on_activity(packet.describe())

    def may_be_used(self) -> bool:
        """Whether a process of the guest's may take what is held for more than a keep-alive."""
        datagrams = (each for _, each in self._hold.peek(None) if each.kind is Kind.UDP)
        return self._exchanges.has_unusual() or any(
            not (is_wireguard_upkeep(each) or self._exchanges.has(each.inbound_flow())) for each in datagrams
        )

    def run_briefly(self) -> bool:
        """The VM runs, for what only it can answer. All else is treated as if it slept. True for WireGuard's sake."""
        self.runs_briefly = True
        waiting = self._hold.take(None)
        for held in waiting:
            self._guard(held)
        return any(is_wireguard_upkeep(held.packet) for held in waiting)

    def note_arrival(self, packet: Packet) -> None:
        """Once for each frame from the network."""
        self.lore.hear_network(packet)
        if packet.kind is Kind.TCP:
            self._knocks.follow(packet.inbound_flow(), packet, to_vm=True)
            if packet.length and self.is_asleep and not self.rules.ignores(packet.source):
                self.last_heard = packet

    def pass_by(self, held: Held) -> None:
        """A packet that the VM gets, as it still runs."""
        packet = held.packet
        self._conversations.repeats_acknowledgement(packet)
        if self.questions.is_sought(packet):
            self.questions.note_found(held)
        verdict = self._judge(packet, ()) if self.is_watching and packet.frame[:6] == held.nic.mac else None
        if verdict is Verdict.WAKE:
            self._watch(packet, packet.inbound_flow(), packet.describe())
        elif verdict is Verdict.ASK and not self._conversations.answers_guest(packet):
            self.questions.note(held)

    def admit(self, held: Held) -> None:
        """A packet for the sleeping VM."""
        nic, packet = held
        if replies.is_magic(packet.frame, nic.mac) and packet.kind is not Kind.TCP:
            if not (self.rules.ignores(packet.source) or self.rules.excludes(packet.source)):
                self._on_activity(f"Wake-on-LAN from {packet.source or packet.frame[6:12].hex(':')}")
        elif packet.frame[:6] == nic.mac or packet.multicast:
            self._guard(held)

    def hear_vm(self, packet: Packet) -> None:
        flow = packet.outbound_flow()
        if self.is_watching:
            self._judge_answer(packet, flow)
        if flow in self._knocks.by_flow:
            self._knocks.follow(flow, packet, to_vm=False)
        elif packet.kind in (Kind.TCP, Kind.UDP) and not packet.flags & RST and (self.is_watching or self.is_asleep):
            self._conversations.note_sent(packet)  # After the wake nobody asks, and there may be a burst of clients.
        if self.is_watching and packet.kind is Kind.TCP and not self._exchanges.has(flow):
            self._watch(packet, flow, f"TCP data from the guest to {flow.peer} port {flow.peer_port}")

    def _judge(self, packet: Packet, answered: Collection[Flow]) -> Verdict:
        """A datagram is no question if a process answered on its flow before this park. It may be a keep-alive."""
        verdict = self.rules.judge(packet, answered)
        return Verdict.WAKE if verdict is Verdict.ASK and self.lore.is_served(packet) else verdict

    def _judge_answer(self, packet: Packet, flow: Flow) -> None:
        asked, peer = self.questions.answered_by(packet), f"{flow.peer} port {flow.peer_port}"
        if self.rules.is_blind and packet.flags & (SYN | ACK) == SYN | ACK and not self.rules.is_background(flow):
            if not self._knocks.add(flow, time.monotonic()):
                self._on_activity(f"TCP connection from {peer} to port {flow.port}")
        elif packet.length and (question := self._exchanges.judge_answer(packet)):
            self._on_activity(question.describe())
        elif asked and packet.kind is Kind.UDP and flow not in self._conversations.sent:
            self.lore.note_payload(asked.packet, to_vm=True, at=(now := time.monotonic()))
            self.lore.note_payload(packet, to_vm=False, at=now)
            self._on_activity(f"UDP data from {peer} to port {flow.port}")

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
        if packet.length or self.rules.shares_a_process(flow, (*self._copied(), *self.candidates)):
            self._knocks.follow(flow, packet, to_vm=True)
            self._answer_knock(self._knocks.by_flow[flow])
        return True

    def is_shut_out(self, packet: Packet) -> bool:
        return self.is_asleep and self.rules.shuts_out(packet, self._conversations.sent)

    def _guard(self, held: Held) -> None:
        nic, packet = held
        if knock := self._knocks.by_flow.get(packet.inbound_flow()):
            self._guard_knock(knock, held)
            return
        if self.questions.is_sought(packet) and self.runs_briefly:
            self.questions.note_found(held)
        elif self.questions.is_sought(packet):
            self._hold_for_brief_run(held, packet.describe())
        is_receipt = self._exchanges.is_receipt(packet)
        if self.runs_briefly and (packet.kind is Kind.NEIGHBOUR or is_receipt or is_wireguard_upkeep(packet)):
            nic.to_vm(packet.frame)
            if packet.kind is not Kind.NEIGHBOUR:
                return
        reply = self._conversations.probe_reply(packet)
        if not reply and (self._conversations.repeats_acknowledgement(packet) or is_receipt):
            return
        if not reply and packet.kind is Kind.TCP and self.rules.ignores(packet.source):
            reply = self._answer_ignored(packet)
        verdict = self._judge(packet, self._conversations.sent)
        if reply:
            nic.to_network(reply)
        elif verdict is Verdict.SINK:
            if not self._to_sink(held):
                self._answer_or_ask(held, stand_in.answers(held, self.lore, self.rules.is_blind))
        elif verdict is Verdict.ASK:
            self._answer_or_ask(held, stand_in.remembered_answers(packet, self.lore))
        elif self.is_shut_out(packet):
            return
        elif verdict is Verdict.WAKE:
            self._guard_use(held)
        elif verdict is Verdict.UPKEEP:
            self._hold_for_brief_run(held, f"a WireGuard handshake from {packet.source}")

    def _hold_for_brief_run(self, held: Held, cause: str) -> None:
        self._hold.add(None, held)
        self._on_upkeep(cause)

    def _answer_or_ask(self, held: Held, answers: list[bytes] | None) -> None:
        for answer in answers or ():
            held.nic.to_network(answer)
        if answers is None and not self.is_shut_out(held.packet):
            if held.packet.kind is Kind.NEIGHBOUR:
                self.lore.note_request(held.nic.mac + held.packet.tags, held.packet)
            if self.runs_briefly:
                self.questions.ask(held)
            else:
                self._hold_for_brief_run(held, held.packet.describe())

    def _guard_use(self, held: Held) -> None:
        """A packet for a process of the guest's."""
        nic, packet = held
        if self._is_knock(packet):
            self._guard_knock(self._knocks.by_flow[packet.inbound_flow()], held)
        elif self.rules.is_blind and self._conversations.answers_guest(packet):
            self._answer_or_ask(held, None)
        elif not self._exchanges.takes(packet):
            self._hold.add(None, held)
            if packet.flags & (FIN | RST) and not packet.length:
                self.bare_close = self.bare_close or packet.describe()
            self._on_activity(packet.describe())
        elif self.runs_briefly:
            self._exchanges.note_delivery(packet)
            nic.to_vm(packet.frame)
        else:
            self._hold_for_brief_run(held, packet.describe())

    def _guard_knock(self, knock: Knock, held: Held) -> None:
        """Only the guest's kernel can take a connection, so the VM is let run for that. Data waits for the wake."""
        if knock.peer_bytes or self.knock:
            self._hold.add(None, held)
            self._answer_knock(knock)
        elif self.runs_briefly:
            held.nic.to_vm(held.packet.frame)
        elif held.packet.opens or not knock.is_closed:
            self._hold_for_brief_run(held, knock.describe())
        else:
            self._hold.forget(knock.flow)

    def _watch(self, packet: Packet, flow: Flow, description: str) -> None:
        """While the VM still runs it serves everything, and use of it turns the park round."""
        if not (packet.opens or packet.length) or self.rules.is_background(flow):
            return
        if packet.length and (knock := self._knocks.by_flow.get(flow)):
            self._answer_knock(knock)
            return
        if flow == packet.inbound_flow() and self._is_knock(packet):
            return
        if not packet.opens and (socket := self.rules.socket_for(flow)) and socket in self.candidates:
            self._candidate_bytes[socket] += packet.length
            if self._candidate_bytes[socket] <= _KEEPALIVE_BUDGET_BYTES:
                return
        if self._conversations.probe_reply(packet) or self._conversations.answers_guest(packet):
            return
        if flow == packet.inbound_flow() and self._exchanges.takes(packet):
            self._exchanges.note_delivery(packet)
        else:
            self._on_activity(description)
