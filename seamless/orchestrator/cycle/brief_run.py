"""Let a parked VM run just long enough to complete a WireGuard handshake, which only it has the keys for.

Its originals stay frozen and its copies keep answering, so this costs a fraction of a wake and a park.
"""

import time

from seamless.orchestrator import suspend
from seamless.orchestrator.parking import Parking
from seamless.protocol import guest

_ANSWER_SECONDS = 2.0
_CONFIRMING_SECONDS = 0.15  # for the peer's first message under the new keys
# Watchdogs of frozen gateways count this time. When it is spent, a handshake gets a whole wake.
_MOST_SECONDS = guest.ABANDONED_SECONDS / 3


def doze(parking: Parking, cause: str) -> None:
    if parking.record.strategy == "disk" or parking.dozed_seconds > _MOST_SECONDS:
        parking.wake_for("upkeep", cause)
        return
    started = time.monotonic()
    parking.machine.resume()
    parking.gate.run_briefly()
    parking.gate.replied.wait(_ANSWER_SECONDS)
    time.sleep(_CONFIRMING_SECONDS)
    suspend.confirm(parking)
    parking.machine.pause()
    parking.dozed_seconds += time.monotonic() - started
    if parking.record.strategy == "swap":
        suspend.trim(parking)
