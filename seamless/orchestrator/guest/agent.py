"""A guest that runs our agent."""

import math
import time
from typing import TypeVar

from seamless.hypervisor.machine import Hardware
from seamless.orchestrator.guest.agent_link import AgentLink
from seamless.orchestrator.guest.guest import Capability, Guest
from seamless.orchestrator.guest.vetting import vet
from seamless.protocol import guest as messages
from seamless.protocol.idle import GetSchedule, GetUsage, Identify, Identity, IgnoreRules, Schedule, StartUpdates, Usage
from seamless.protocol.inventory import Inventory
from seamless.protocol.state import Delta, Snapshot, Update

T = TypeVar("T")
_DISCOVER_SECONDS, _RECENT_SECONDS = 45, 1
_BRIEF_SECONDS, _IDENTIFY_SECONDS = 10, 3
_PROBES_PER_SECOND = 100
_LEASE_SECONDS = messages.ABANDONED_SECONDS - 10
# A client or another VM waits for these, or they are repeated, so their deadlines are more than a guard against a hang.
_URGENT = (
    messages.Checkpoint,
    messages.CatchUp,
    messages.HandOver,
    messages.Graft,
    messages.SetClock,
    GetUsage,
    Identify,
)


class AgentGuest(Guest):
    kind = "agent"
    can = Capability.COPIES | Capability.REHEARSAL | Capability.CLOCK | Capability.INSIGHT

    def __init__(self, hardware: Hardware, link: AgentLink) -> None:
        self._link = link
        self._clock_is_behind, self._rehearsal = False, ""
        self._lease_left_seconds: float = _LEASE_SECONDS  # when it was paused
        super().__init__(hardware)

    def follow(self, hardware: Hardware) -> None:
        super().follow(hardware)
        self._link.use(hardware.agent_channel, hardware.pid)

    def _ask(self, request: object, reply: type[T], timeout_seconds: float = 30) -> T:
        is_urgent = type(request) in _URGENT and getattr(request, "token", None) != self._rehearsal
        return self._link.ask(request, reply, timeout_seconds, lambda: not is_urgent and self.deserves_time())

    def _ask_in_park(self, request: object, reply: type[T], timeout_seconds: float = 30) -> T:
        """The agent counts its patience from each such request. Once that may have run out, nothing renews it."""
        asked_at = time.monotonic()
        answer = self._ask(request, reply, timeout_seconds)
        has_frozen = self.frozen_until < math.inf or type(request) in (messages.Checkpoint, messages.CatchUp)
        if has_frozen and time.monotonic() < self.frozen_until:
            self.frozen_until = asked_at + _LEASE_SECONDS
        return answer

    def note_paused(self, is_paused: bool) -> None:
        """A paused guest thaws nothing, so its lease stands still."""
        super().note_paused(is_paused)
        if (left_seconds := self.frozen_until - time.monotonic()) <= 0:
            return
        if is_paused:
            self._lease_left_seconds, self.frozen_until = min(left_seconds, _LEASE_SECONDS), math.inf
        else:
            self.frozen_until = time.monotonic() + self._lease_left_seconds

    def check(self) -> None:
        self._link.greet(self.deserves_time)

    def inventory(self) -> Inventory:
        vet(inventory := self._ask(messages.Discover(), Inventory, _DISCOVER_SECONDS))
        self._link.inventory = time.monotonic(), inventory
        return inventory

    def recent_inventory(self) -> Inventory:
        last = self._link.inventory
        return last[1] if last and time.monotonic() - last[0] < _RECENT_SECONDS else self.inventory()

    def usage(self, ignore: IgnoreRules) -> Usage:
        return self._ask(GetUsage(ignore), Usage, _BRIEF_SECONDS)

    def schedule(self) -> Schedule:
        return self._ask(GetSchedule(), Schedule)

    def identify(self, request: Identify) -> Identity:
        return self._ask(request, Identity, _IDENTIFY_SECONDS)

    def start_updates(self) -> None:
        self._ask(StartUpdates(), messages.Done)

    def memory(self) -> messages.Memory:
        return self._ask(messages.GetMemory(), messages.Memory)

    def before_park(self) -> None:
        self._ask(messages.BeforePark(self.hardware.tsc_runs_on), messages.Done)

    def probe_peers(self, count: int) -> None:
        self._ask_in_park(messages.ProbePeers(), messages.Done, 30 + count / _PROBES_PER_SECOND)

    def confirm(self) -> messages.Confirmation:
        return self._ask_in_park(messages.Confirm(), messages.Confirmation)

    def set_clock(self, timeout_seconds: float) -> None:
        self._clock_is_behind = True
        self._ask(messages.SetClock(time.time_ns()), messages.Done, timeout_seconds)
        self._clock_is_behind = False

    def after_wake(self, parked_seconds: float, for_work: bool = False) -> None:
        if self._clock_is_behind:  # The agent did not answer at the wake.
            self._set_clock_late()
        self._ask(messages.Finish(parked_seconds, for_work), messages.Done, _BRIEF_SECONDS)
        self.has_right_time = True

    def _set_clock_late(self) -> None:
        """An agent that is slow to answer was slow to read the time, so it first gets to finish what it does."""
        self._link.greet(self.deserves_time)
        self.set_clock(_BRIEF_SECONDS)

    def warm_up(self) -> None:
        self._ask(messages.WarmUp(), messages.Done)

    def checkpoint(self, request: messages.Checkpoint, timeout_seconds: float) -> Snapshot:
        return self._ask_in_park(request, Snapshot, timeout_seconds)

    def catch_up(self, request: messages.CatchUp, timeout_seconds: float) -> Update:
        return self._ask_in_park(request, Update, timeout_seconds)

    def read(self, source: str, offset: int, length: int, timeout_seconds: float) -> bytes:
        return self._ask(messages.Read(source, offset, length), messages.Chunk, timeout_seconds).data

    def hand_over(self, token: str, timeout_seconds: float) -> None:
        self._ask_in_park(messages.HandOver(token), messages.Done, timeout_seconds)

    def graft(self, token: str, delta: Delta, timeout_seconds: float) -> None:
        self._ask_in_park(messages.Graft(token, delta), messages.Done, timeout_seconds)

    def prepare_rehearsal(self, token: str) -> Delta:
        self._rehearsal = token
        return self._ask_in_park(messages.PrepareRehearsal(token), Delta)

    def rehearse_serving(self) -> None:
        self._ask_in_park(messages.Rehearse(), messages.Done)
