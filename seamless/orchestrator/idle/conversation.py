"""What one flow of a running VM amounts to: use, the VM's own traffic, or nothing."""

import math
from dataclasses import replace

from seamless.config.settings import VmSettings
from seamless.network.frames import ACK, FIN, RST, SYN, Flow, is_wireguard_upkeep
from seamless.network.knocks import HTTP_REQUEST, Knock
from seamless.network.watch import Sighting
from seamless.orchestrator.idle.activity import Heard, Use, latest
from seamless.orchestrator.idle.heartbeats import carries_heartbeats, find_heartbeats
from seamless.orchestrator.idle.keepalives import EXCHANGE_GAP_SECONDS, Segment, find_keepalives
from seamless.protocol.idle import Identify, Usage
from seamless.protocol.state import Endpoint

_MAX_SEGMENTS = 128  # enough for three slow keep-alives among the other end's quick ones
_ANSWER_SECONDS = 5.0  # a datagram this soon after one in the other direction answers it
_FIRST_EPHEMERAL_PORT = 32768
_REDRAW_BYTES = 1024  # a status bar
_LOGIN_SECONDS = 120  # after which sshd hangs up on a client that has not logged in
_TYPING_SECONDS = 30  # for a password, or for the banner of a server that makes its callers wait


class Conversation:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.heard = Heard()  # Some of it may yet turn out to be keep-alives.
        self.peer_began = not flow.port >= _FIRST_EPHEMERAL_PORT > flow.peer_port  # a guess, until its SYN is seen
        self.is_ignored = self.is_http = False
        self._knock: Knock | None = None  # for as long as nothing has come of it
        self._vm_spoke = self._vm_leads = self._is_jobs = self._saw_syn = self._is_judged = False
        self._awaits_answer = self._is_closing = False
        self._last_at = -math.inf  # of the latest payload; for UDP, of the beginning of the latest exchange
        self._next_seq: dict[bool, int] = {}  # by `to_vm`
        self._segments: list[Segment] = []
        self._keepalives: set[Segment] = set()
        self._certain = Heard()

    @property
    def is_undecided(self) -> bool:
        """Whether it can change with no further frame: by a login, or by time alone."""
        if self._awaits_answer:
            return True
        return self._knock is not None and (self._knock.is_ssh or self.heard.passing is not None or not self._is_judged)

    def adopt(self, knock: Knock) -> None:
        self._knock, self._last_at = replace(knock), knock.at
        self.peer_began = self._vm_spoke = self._saw_syn = True

    def follow_tcp(self, seen: Sighting, settings: VmSettings, is_ignored: bool, in_job: bool) -> None:
        packet, to_vm = seen.packet, seen.to_vm
        self._is_closing = bool(packet.flags & (FIN | RST)) or (self._is_closing and not packet.flags & SYN)
        if packet.flags & RST:
            if self._knock:
                self._knock.follow(packet, to_vm)
            return
        self._vm_spoke |= not to_vm
        if packet.flags & SYN:  # with its ACK
            self._next_seq.clear()
            self.peer_began, self.is_ignored, self._saw_syn, self._is_jobs = not to_vm, False, True, in_job
            self._knock = None if to_vm else Knock(self.flow, seen.at)
        self.is_ignored |= is_ignored
        if self.flow.peer_port in settings.ignore_ports and not (self.peer_began and self._saw_syn):
            return
        if packet.flags & SYN:
            if to_vm:
                self._certain = replace(self._certain, own=self._use(seen.at, "a TCP connection", to_vm=False))
            return
        # Neither a retransmission nor the stale byte in some keep-alive probes goes beyond what was sent before.
        is_new = self._advance(to_vm, packet.seq + packet.length) and packet.length
        if self._knock and (is_new or not packet.length):
            self._knock.follow(packet, to_vm)
        if is_new:
            if seen.at - self._last_at > EXCHANGE_GAP_SECONDS:
                self._vm_leads = not to_vm and self.flow.port not in settings.keepalive_ports
            self._last_at, self._is_jobs = seen.at, self._is_jobs and in_job
            self.is_http |= to_vm and bool(HTTP_REQUEST.match(packet.payload))
            self._segments.append(Segment(seen.at, to_vm, packet.length, self._vm_leads or not self.peer_began))
        if packet.flags & ACK:
            self._advance(not to_vm, packet.ack)

    def _advance(self, to_vm: bool, seq: int) -> bool:
        is_new = to_vm not in self._next_seq or 0 < (seq - self._next_seq[to_vm]) % 2**32 < 2**31
        if is_new:
            self._next_seq[to_vm] = seq
        return is_new

    def follow_udp(self, seen: Sighting, settings: VmSettings, is_ignored: bool, is_bound: bool, in_job: bool) -> None:
        """`is_bound` if an ignored process has the port. A runtime has those of containers, where a peer's are use."""
        if is_wireguard_upkeep(seen.packet):
            return
        if seen.at - self._last_at > _ANSWER_SECONDS:
            self._is_jobs = in_job and (self._is_jobs or self._last_at == -math.inf)
            self._last_at, self.peer_began = seen.at, seen.to_vm
        self.is_ignored = is_ignored or (is_bound and not self.peer_began)
        if not (
            seen.to_vm or self.is_ignored or (self.flow.peer_port in settings.ignore_ports and not self.peer_began)
        ):
            use = self._use(seen.at, "UDP traffic", to_vm=self.peer_began)
            self._certain = replace(self._certain, **{"use" if self.peer_began else "own": use})

    def judge(self, now: float, settings: VmSettings, usage: Usage, brief: bool) -> None:
        self._is_judged, self._awaits_answer = True, False
        if self.is_ignored and self.flow.protocol == "tcp":
            self._segments, self._certain, self.heard = [], Heard(), Heard()
        elif self._knock and not self._came_to_something(self._knock, now, usage):
            self._segments = []
            self._judge_caller(self._knock, now)
        elif self._vm_spoke or self.flow.protocol == "udp":
            heard = self._judge_payloads(settings, usage, brief)
            self._awaits_answer = usage.is_from_outside and self._opener_spoke_last(settings)
            if self._awaits_answer:
                heard = replace(heard, own=self._use(now, "an answer to the request", self.peer_began))
            self.heard = Heard(heard.use, passing=heard.own) if self._is_jobs else heard
        del self._segments[:-_MAX_SEGMENTS]

    def _opener_spoke_last(self, settings: VmSettings) -> bool:
        """SSH has no requests: either end may speak last."""
        is_exempt = self._is_closing or {self.flow.port, self.flow.peer_port}.intersection(settings.keepalive_ports)
        last = self._segments[-1] if self._segments and not is_exempt else None
        return bool(last and last.to_vm == self.peer_began and last not in self._keepalives)

    def _came_to_something(self, knock: Knock, now: float, usage: Usage) -> bool:
        has_logged_in = usage.session_seconds is None or now - usage.session_seconds >= knock.at - 1
        if not knock.has_asked or (knock.is_ssh and not has_logged_in and self._last_at - knock.at < _LOGIN_SECONDS):
            return False
        self._knock, self._certain = None, Heard(self._use(knock.at, "a TCP connection", to_vm=True))
        return True

    def _judge_caller(self, knock: Knock, now: float) -> None:
        is_at_the_door = not knock.peer_has_left and now - max(knock.at, self._last_at) < _TYPING_SECONDS
        self.heard = Heard(passing=self._use(now, "a TCP connection", to_vm=True) if is_at_the_door else None)

    def _judge_payloads(self, settings: VmSettings, usage: Usage, brief: bool) -> Heard:
        segments, flow = self._segments, self.flow
        idle = self._keepalives | find_keepalives(segments, flow, settings) | find_heartbeats(segments, flow, settings)
        if usage.has_status_bar and flow.port in settings.keepalive_ports:  # A job's output shows on its terminal.
            idle |= {each for each in segments if not each.to_vm and each.size_bytes <= _REDRAW_BYTES}
        if brief and not self._saw_syn:
            # The answers to all the heartbeats that queued during the park may leave in one segment.
            backlog, small_bytes = carries_heartbeats(flow, settings), settings.keepalive_max_bytes
            idle |= {each for each in segments if each.size_bytes <= small_bytes or (backlog and not each.to_vm)}

        def after_certain(some: list[Segment]) -> Heard:
            last = {each.is_own: each for each in some if each not in idle}
            uses = {is_own: self._use(each.at, "TCP data", each.to_vm) for is_own, each in last.items()}
            return Heard(latest(uses.get(False), self._certain.use), latest(uses.get(True), self._certain.own))

        self._keepalives = idle.intersection(segments[-_MAX_SEGMENTS:])
        self._certain = after_certain(segments[:-_MAX_SEGMENTS])
        return after_certain(segments[-_MAX_SEGMENTS:])

    def _use(self, at: float, what: str, to_vm: bool) -> Use:
        flow = self.flow
        peer = f"{flow.peer} port {flow.peer_port}"
        ends = f"from {peer} to port {flow.port}" if to_vm else f"from port {flow.port} to {peer}"
        return Use(at, f"{what} {ends}", Identify(port=flow.port, peer=Endpoint(flow.peer, flow.peer_port)))
