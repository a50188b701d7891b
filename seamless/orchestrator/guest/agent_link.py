"""The daemon's side of a guest's agent, which is not trusted: every answer is bounded in size and time."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import TypeVar

from seamless.hypervisor.machine import Hardware
from seamless.linux import procfs
from seamless.protocol import guest
from seamless.protocol.caller import Caller, NoAnswer
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.inventory import Inventory

T = TypeVar("T")
Works = Callable[[], bool]
_REPLY_LIMIT_BYTES = 16 << 20
_GREETING_ATTEMPTS = 2
_IDLE_SECONDS = 30
_RETRY_SECONDS = 60
_FREEZING = (guest.Checkpoint, guest.PrepareRehearsal, guest.Graft)
_GREETING_SECONDS = 3.0  # Longer than the agent waits for the rest of a frame that a killed daemon left.


class AgentLink:
    def __init__(self, vm: str) -> None:
        self._caller = Caller("", f"the agent in {vm}", _REPLY_LIMIT_BYTES)
        self._qemu_pid, self._asked_at = 0, 0.0
        self._cure = f"install it with `seamless agent install {vm}`"
        self._is_silent = self._has_frozen = False
        self._retried_at = -math.inf
        self.inventory: tuple[float, Inventory] | None = None  # the last one, after its time on the monotonic clock

    def use(self, channel: str, qemu_pid: int) -> None:
        if (channel, qemu_pid) != (self._caller.path, self._qemu_pid):
            self._caller.close()
            self._caller.path, self._qemu_pid = channel, qemu_pid
            self._is_silent = self._has_frozen = False

    def is_missing(self, hardware: Hardware, afresh: bool = False) -> bool:
        """Whether the guest is to be treated as one without it. Only the agent could thaw what it may have frozen."""
        self.use(hardware.agent_channel, hardware.pid)
        if self._is_silent and (afresh or time.monotonic() - self._retried_at > _RETRY_SECONDS):
            self._retried_at = time.monotonic()
            with contextlib.suppress(SeamlessError):
                self.ask(guest.Hello(), guest.Greeting, _GREETING_SECONDS, lambda: procfs.is_at_work([hardware.pid]))
        return not hardware.agent_channel or (self._is_silent and not self._has_frozen)

    def hang_up(self) -> None:
        """A guest that was reverted to a snapshot from the middle of a park then knows that this park is over."""
        if time.monotonic() - self._asked_at > _IDLE_SECONDS:
            self._caller.close_unless_busy()

    def greet(self, works: Works = lambda: False) -> guest.Greeting:
        for _ in range(_GREETING_ATTEMPTS):
            with contextlib.suppress(NoAnswer):
                greeting = self.ask(guest.Hello(), guest.Greeting, _GREETING_SECONDS, works)
                if greeting.protocol != guest.AGENT_PROTOCOL:
                    raise Refused(
                        f"its agent speaks protocol {greeting.protocol}, not {guest.AGENT_PROTOCOL}; {self._cure}"
                    )
                return greeting
        raise Refused(f"its agent does not answer; run `systemctl start seamless-agent` in the guest, or {self._cure}")

    def ask(self, request: object, reply: type[T], timeout_seconds: float = 30, works: Works = lambda: False) -> T:
        if not self._caller.path:
            raise Refused(f"it has no channel for the agent; {self._cure}")
        self._asked_at = time.monotonic()
        self._has_frozen |= isinstance(request, _FREEZING)
        self._is_silent = False
        try:
            answer = self._caller.call(request, reply, timeout_seconds, works)
        except NoAnswer:
            self._is_silent = True
            raise
        self._has_frozen &= not isinstance(request, guest.Finish)
        return answer
