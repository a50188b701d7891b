"""What other tools do to a parked VM without changing libvirt's state of it, which only QEMU reports."""

import contextlib
import threading

from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.guest.signs import VIEWER
from seamless.protocol.errors import SeamlessError

_MIGRATING = "somebody began to migrate it"
_one_at_a_time = threading.Lock()


def notice(cycle: Cycle, happening: str) -> None:
    """On libvirt's event thread, which must not call libvirt."""
    if happening == "power button":
        cycle.triggers.wake_for("outside", "somebody asked it to shut down or reboot")
    elif happening == "viewer":
        cycle.triggers.wake_for("traffic", VIEWER)
    elif happening == "reset":
        cycle.guest.was_reset = True
        cycle.triggers.wake_for("outside", "somebody else reset it")
    elif happening == "migration" and not cycle.strategy.pauses:
        cycle.triggers.wake_for("outside", _MIGRATING)
    elif happening == "migration":
        cycle.host.workers.start("migration", _call_off_migration, cycle)
    cycle.triggers.attention.set()


def _call_off_migration(cycle: Cycle) -> None:
    """It would arrive paused, with frozen gateways whose state is here. libvirt lets nobody resume it meanwhile."""
    with contextlib.suppress(SeamlessError), _one_at_a_time:  # QEMU reports each stage of a migration.
        trigger = cycle.triggers.first
        if not (trigger and trigger.cause == _MIGRATING) and cycle.machine.call_off_migration():
            cycle.log.event("migration_called_off", "it was parked, and would have lost connections; migrate it again")
            cycle.triggers.wake_for("outside", _MIGRATING)
