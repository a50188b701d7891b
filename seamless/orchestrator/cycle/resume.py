"""Make a paused or saved VM run."""

import logging
import time

from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.cycle.steps.save import Save
from seamless.protocol.errors import SeamlessError, UnknownVm
from seamless.service import faults

log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 20  # libvirtd may be restarting.
_PAUSE_SECONDS = 0.5
_RESTORE_ATTEMPTS = 3


class NotRestored(SeamlessError):
    """Only the operator can help. A try of our own could start the VM on a disk that is half mended."""

    def __init__(self, name: str, state: str, error: Exception) -> None:
        self.state = state
        way_out = (
            f"its saved state is intact, so mend that and run `seamless wake {name}`"
            if state == "saved"
            else f"its saved state is gone, so boot it afresh with `virsh start {name}`"
        )
        super().__init__(f"{error}; {way_out}")


def resume(cycle: Cycle) -> None:
    """Returns when the VM runs, or when there is none left to resume."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            faults.point("wake.resume")
            if Save.name in cycle.log.record.steps:
                _restore(cycle)
            if cycle.guest.hardware.is_alive():
                cycle.machine.resume()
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


def _restore(cycle: Cycle) -> None:
    machine, attempts = cycle.machine, 0
    while (state := machine.state()) == "saved":
        try:
            machine.restore_paused()
        except SeamlessError as error:
            attempts, state = attempts + 1, machine.state()
            if state == "stopped" or (state == "saved" and attempts == _RESTORE_ATTEMPTS):
                raise NotRestored(cycle.vm.name, state, error) from error
            time.sleep(_PAUSE_SECONDS)
    if state != "stopped":
        hardware = machine.hardware()
        cycle.log.note(hardware=hardware, cap=None)
        cycle.guest.follow(hardware)
        for diversion, nic in zip(cycle.traffic.nics, hardware.nics, strict=False):
            diversion.follow(nic)
