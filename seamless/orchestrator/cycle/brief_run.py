"""Let a parked VM run for a moment, for what only it can answer: a handshake, a keep-alive, a question to its kernel.

Its originals stay frozen and its copies keep answering, so this costs a fraction of a wake and a park. A connection
that closes without a byte so leaves it parked. The first byte wakes it.
"""

import contextlib
import time

from seamless.config.settings import MIB
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.steps.pause import Pause
from seamless.orchestrator.cycle.trim_again import trim_again
from seamless.orchestrator.cycle.wake import end_turn, set_clock, take_turn
from seamless.orchestrator.guest.guest import Capability
from seamless.protocol import guest
from seamless.protocol.errors import SeamlessError

_ANSWER_SECONDS = 2.0
_CONFIRMING_SECONDS = 0.15  # for the peer's first message under the new keys
_CLOCK_SECONDS, _REQUEST_SECONDS = 1.0, 0.05
# Watchdogs of frozen gateways count this time. When it is spent, the next cause gets a whole wake.
_MOST_SECONDS = guest.ABANDONED_SECONDS / 3
_GROWTH_BYTES = 8 * MIB


def run_briefly(cycle: Cycle) -> None:
    """For its upkeep. Raises `TurnedRound` if it is wanted meanwhile."""
    gate, cause, cycle.triggers.upkeep = cycle.traffic.gate, cycle.triggers.upkeep, ""
    if cycle.strategy.ends_qemu or cycle.ran_seconds > _MOST_SECONDS:
        gate.wake_for_clients()
        cycle.triggers.wake_for("upkeep", cause)
        return
    started = time.monotonic()
    with cycle.host.admission.hurrying():  # In a crowd most callers wait here, and none must wait for others' tidying.
        take_turn(cycle)
        _prepare_wake(cycle)
        cycle.guest.note_paused(False)
        cycle.machine.resume()
    cycle.resumed_seconds = time.monotonic() - started
    if gate.may_be_used() and not cycle.setting_clock:
        with contextlib.suppress(SeamlessError):
            cycle.guest.set_clock(_CLOCK_SECONDS)
    if gate.run_briefly():
        gate.replied.wait(_ANSWER_SECONDS)
        cycle.triggers.wanted.wait(_CONFIRMING_SECONDS)
    while cycle.guest.is_setting_clock and not cycle.triggers.wanted.wait(_CONFIRMING_SECONDS):
        pass
    if cycle.setting_clock and not cycle.triggers.wanted.wait(_REQUEST_SECONDS):
        with contextlib.suppress(SeamlessError):  # A pause would leave that request hanging.
            cycle.setting_clock()
        cycle.setting_clock = None
    Pause(cycle.machine, cycle.guest, cycle.traffic, cycle.triggers, cycle.log, cycle.check_unwanted).do()
    end_turn(cycle)
    cycle.ran_seconds += time.monotonic() - started
    if cycle.has_grown(_GROWTH_BYTES):
        trim_again(cycle)


def _prepare_wake(cycle: Cycle) -> None:
    """The first caller at a port that has had clients most likely has a request. Later ones are more often scanners."""
    pid, ahead, pages = cycle.log.record.hardware.pid, cycle.host.workers.ahead, cycle.working_set
    port = min(cycle.traffic.gate.waiting_ports(), default=0)
    if port and not cycle.resumed_seconds and pages.has_served(pid, port):
        if Capability.INSIGHT in cycle.guest.can:
            cycle.setting_clock = ahead("clock", lambda: set_clock(cycle))
        ahead("pages", lambda: pages.fetch_spare(pid, port))
