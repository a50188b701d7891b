"""Let a parked VM run just long enough to complete a WireGuard handshake, which only it has the keys for.

Its originals stay frozen and its copies keep answering, so this costs a fraction of a wake and a park.
"""

import time

from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.steps.pause import Pause
from seamless.protocol import guest

_ANSWER_SECONDS = 2.0
_CONFIRMING_SECONDS = 0.15  # for the peer's first message under the new keys
# Watchdogs of frozen gateways count this time. When it is spent, a handshake gets a whole wake.
_MOST_SECONDS = guest.ABANDONED_SECONDS / 3


def run_briefly(cycle: Cycle, cause: str, spent_seconds: float) -> float:
    """Returns how long the VM ran."""
    if cycle.strategy.ends_qemu or spent_seconds > _MOST_SECONDS:
        cycle.triggers.wake_for("upkeep", cause)
        return 0
    started, steps = time.monotonic(), cycle.strategy.steps
    cycle.guest.note_paused(False)
    cycle.machine.resume()
    cycle.traffic.gate.run_briefly()
    cycle.traffic.gate.replied.wait(_ANSWER_SECONDS)
    time.sleep(_CONFIRMING_SECONDS)
    cycle.step(Pause).do()
    ran_seconds = time.monotonic() - started
    for step in steps[steps.index(Pause) + 1 :]:
        cycle.step(step).do()
    return ran_seconds
