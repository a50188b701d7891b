"""Let a parked VM run just long enough for a handshake that only it can complete: WireGuard's, or TCP's.

Its originals stay frozen and its copies keep answering, so this costs a fraction of a wake and a park. A connection
that closes without a byte so leaves it parked. The first byte wakes it.
"""

import time

from seamless.config.settings import MIB
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.steps.pause import Pause
from seamless.orchestrator.cycle.steps.trim import Trim
from seamless.orchestrator.cycle.wake import end_turn, take_turn
from seamless.protocol import guest

_ANSWER_SECONDS = 2.0
_CONFIRMING_SECONDS = 0.15  # for the peer's first message under the new keys
# Watchdogs of frozen gateways count this time. When it is spent, a handshake gets a whole wake.
_MOST_SECONDS = guest.ABANDONED_SECONDS / 3
_GROWTH_BYTES = 8 * MIB


def run_briefly(cycle: Cycle, cause: str, spent_seconds: float) -> float:
    """Returns how long the VM ran. Raises `TurnedRound` if it is wanted meanwhile."""
    gate = cycle.traffic.gate
    if cycle.strategy.ends_qemu or spent_seconds > _MOST_SECONDS:
        gate.wake_for_knocks()
        cycle.triggers.wake_for("upkeep", cause)
        return 0
    started = time.monotonic()
    take_turn(cycle)
    cycle.guest.note_paused(False)
    cycle.machine.resume()
    cycle.resumed_seconds = time.monotonic() - started
    if gate.run_briefly():
        gate.replied.wait(_ANSWER_SECONDS)
        cycle.triggers.wanted.wait(_CONFIRMING_SECONDS)
    cycle.step(Pause).do()
    end_turn(cycle)
    ran_seconds = time.monotonic() - started
    if cycle.has_grown(_GROWTH_BYTES):
        cycle.log.note(**cycle.step(Trim).do() or {})
    return ran_seconds
