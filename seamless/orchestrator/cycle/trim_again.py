"""Trim a VM that is already parked. Whatever it is wanted for goes first, even a brief run."""

import contextlib

from seamless.config.settings import MIB
from seamless.orchestrator.cycle.chores import give_way
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.steps.trim import Trim, is_long_asleep
from seamless.orchestrator.cycle.triggers import TurnedRound
from seamless.protocol.errors import SeamlessError

_GROWTH_BYTES = 32 * MIB


def is_due(cycle: Cycle) -> bool:
    return cycle.has_grown(_GROWTH_BYTES) or _keeps_too_much(cycle)


def _keeps_too_much(cycle: Cycle) -> bool:
    record = cycle.log.record
    return cycle.strategy.in_swap and not record.keeps_least and is_long_asleep(record)


def trim_if_due(cycle: Cycle) -> None:
    """A snapshot or a dump reads all of the VM's memory back, and a VM that has slept for long keeps less."""
    with contextlib.suppress(TurnedRound, SeamlessError):  # It stays parked all the same.
        if is_due(cycle) and not cycle.machine.busy_with():
            has_grown, before_bytes = cycle.has_grown(_GROWTH_BYTES), cycle.resident_bytes()[0]
            with cycle.host.admission.parking(lambda: give_way(cycle)):
                is_done = trim_again(cycle)
            if is_done and has_grown:
                sizes = f"{before_bytes // MIB} MiB, and has {cycle.resident_bytes()[0] // MIB} MiB again"
                cycle.log.event("trimmed", f"something, such as a snapshot, read its memory: it had grown to {sizes}")


def trim_again(cycle: Cycle) -> bool:
    """False if it was cut short, or failed."""
    try:
        give_way(cycle)
        cycle.log.note(**Trim(cycle.working_set, cycle.settings, cycle.log, lambda: give_way(cycle)).do() or {})
    except TurnedRound:
        return False
    except (SeamlessError, OSError):  # Swap is full, or the VM has ended. It is not tried every few seconds.
        cycle.log.note(trimmed_bytes=cycle.resident_bytes()[0], keeps_least=is_long_asleep(cycle.log.record))
        return False
    return True
