"""What other tools do to a parked VM without changing libvirt's state of it, which only QEMU reports."""

import contextlib
import threading

from seamless.orchestrator.parking import Parking
from seamless.protocol.errors import SeamlessError

_MIGRATING = "somebody began to migrate it"
_one_at_a_time = threading.Lock()


def notice(parking: Parking, happening: str) -> None:
    """On libvirt's event thread, which must not call libvirt."""
    if happening == "power button":
        parking.wake_for("outside", "somebody asked it to shut down or reboot")
    elif happening == "reset":
        parking.guest_was_reset = True
        parking.wake_for("outside", "somebody else reset it")
    elif happening == "migration":
        threading.Thread(target=_call_off_migration, args=(parking,), daemon=True).start()


def _call_off_migration(parking: Parking) -> None:
    """It would arrive paused, with frozen gateways whose state is here. libvirt lets nobody resume it meanwhile."""
    with contextlib.suppress(SeamlessError), _one_at_a_time:  # QEMU reports each stage of a migration.
        if not (parking.trigger and parking.trigger.cause == _MIGRATING) and parking.machine.call_off_migration():
            parking.event("migration_called_off", "it was parked, and would have lost connections; migrate it again")
            parking.wake_for("outside", _MIGRATING)
