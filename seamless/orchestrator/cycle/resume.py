"""Make a paused or saved VM run."""

import logging
import time
from collections.abc import Callable

from seamless.hypervisor.machine import Changed
from seamless.linux import procfs
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.cycle.steps.save import Save
from seamless.orchestrator.cycle.steps.unplug import Unplug
from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.errors import SeamlessError, UnknownVm
from seamless.service import faults

log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 20  # libvirtd may be restarting.
_PAUSE_SECONDS = 0.5
_RESTORE_ATTEMPTS = 3


class NotRestored(SeamlessError):
    """Only the operator can help. A try of our own could start the VM on a disk that is half mended."""

    def __init__(self, name: str, state: str, error: Exception, is_intact: bool) -> None:
        self.state, self.is_intact = state, is_intact
        way_out = (
            f"its saved state is intact, so mend that and run `seamless wake {name}`"
            if is_intact
            else f"its saved state is gone, so boot it afresh with `virsh start {name}`"
        )
        super().__init__(str(error) if isinstance(error, Changed) else f"{error}; {way_out}")


def has_new_qemu(record: ParkRecord) -> bool:
    """Whether its wake starts one."""
    return Save.name in record.steps or Unplug.name in record.steps


def resume(cycle: Cycle, on_restored: Callable[[], None]) -> None:
    """Returns when the VM runs, or when there is none left to resume. `on_restored` follows a new QEMU's start."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            faults.point("wake.resume")
            is_restored = has_new_qemu(cycle.log.record) and restore(cycle)
            # Only frozen originals must be kept from sending. Any other guest gets going meanwhile.
            if is_restored and cycle.log.record.groups:
                divert_new_taps(cycle)
            if cycle.guest.hardware.is_alive():
                cycle.machine.resume()
            if is_restored:
                on_restored()
                if not cycle.log.record.groups:
                    divert_new_taps(cycle)
            return
        except UnknownVm:
            return
        except Exception as error:
            if isinstance(error, NotRestored) or time.monotonic() > deadline:
                raise
            if cycle.course.state is State.WAKING and not cycle.course.problem:
                log.error("cannot resume yet: %s", error, extra={"vm": cycle.vm.name})
                cycle.course.report(f"{error}; the daemon keeps trying")
            time.sleep(_PAUSE_SECONDS)


def restore(cycle: Cycle) -> bool:
    """Give it a QEMU again, in which it is paused, unless somebody else has started it. False if it has none."""
    machine, is_upgrade = cycle.machine, Unplug.name in cycle.log.record.steps
    for attempts_left in reversed(range(_RESTORE_ATTEMPTS)):
        was_saved = is_upgrade or machine.state() == "saved"
        try:
            _replug(cycle) if is_upgrade else _take_from_shelf(cycle)
            break
        except (SeamlessError, OSError) as error:
            state = machine.state()
            is_intact = cycle.qemu_swap.is_unplugged() if is_upgrade else state == "saved"
            if state in ("running", "paused") and not attempts_left:
                raise SeamlessError(str(error)) from error
            is_final = isinstance(error, Changed) or not (attempts_left and is_intact)
            if was_saved and state in ("saved", "stopped") and is_final:
                raise NotRestored(cycle.vm.name, state, error, is_intact) from error
            time.sleep(_PAUSE_SECONDS)
    faults.point("wake.restored")
    if machine.state() not in ("running", "paused"):
        return False
    hardware = machine.hardware()
    if hardware.pid != cycle.guest.hardware.pid:
        if not machine.is_marked():  # It has booted afresh.
            cycle.course.is_lost = cycle.guest.was_reset = True
        cycle.working_set.forget()
        cycle.log.note(hardware=hardware, cap=None, cpu_weight=None, boot_id=procfs.boot_id())
    cycle.guest.follow(hardware)
    return True


def divert_new_taps(cycle: Cycle) -> None:
    for diversion, nic in zip(cycle.traffic.nics, cycle.guest.hardware.nics, strict=False):
        diversion.follow(nic)


def _take_from_shelf(cycle: Cycle) -> None:
    cycle.host.workers.ahead("pages", cycle.shelf.fetch)
    cycle.shelf.restore_paused()


def _replug(cycle: Cycle) -> None:
    refusal = cycle.qemu_swap.replug_paused(cycle.log.record.hardware)
    if cycle.kept_old_qemu is None and cycle.machine.state() in ("running", "paused") and cycle.machine.is_marked():
        cycle.kept_old_qemu = refusal
        if refusal:
            cycle.log.event("upgrade_failed", f"it goes on under its old QEMU: {refusal}")
        else:
            cycle.log.event("upgraded", "it has moved to the installed QEMU")
