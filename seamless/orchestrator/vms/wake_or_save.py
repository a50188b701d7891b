"""End every park on a host whose VMs may not all fit in its memory, as its shutdown must.

A parked VM cannot be saved as it is: its gateways are frozen, and their state is in the sink. So each one that does not
fit is woken and then given to libvirt's managed save, which frees its memory for the next.
"""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from seamless.config.settings import MIB
from seamless.linux.waiting import wait_until
from seamless.orchestrator.at_rest import at_rest
from seamless.orchestrator.capacity import admission
from seamless.protocol.api import Progress, Unparked, VmStatus
from seamless.protocol.errors import SeamlessError, UnknownVm

if TYPE_CHECKING:
    from seamless.orchestrator.daemon import Daemon

_REASON = "`seamless wake --all --save`"


def wake_or_save(daemon: "Daemon", progress: Callable[[Progress], None]) -> list[Unparked]:
    with contextlib.ExitStack() as holds:
        return _Round(daemon, progress, holds).run()


class _Round:
    def __init__(self, daemon: "Daemon", progress: Callable[[Progress], None], holds: contextlib.ExitStack) -> None:
        self._daemon = daemon
        self._progress = progress
        self._holds = holds
        self._outcomes: dict[str, Unparked] = {}
        self._running: list[VmStatus] = []
        self._woken_bytes = 0  # what the VMs that were woken and not saved may yet read back from swap
        self._saving_works = True

    def run(self) -> list[Unparked]:
        parked = self._survey()
        while parked and not self._fits(sum(vm.saved_bytes for vm in parked)):
            vm = parked.pop()
            # A VM that is larger than all the room only trades places with what the kernel swaps out for it.
            if self._make_room(vm.saved_bytes) or self._saving_works:
                self._unpark(vm, save=self._saving_works)
            else:
                problem = f"it needs {vm.saved_bytes // MIB} MiB, and no VM can be saved to make that room"
                self._outcomes[vm.name] = Unparked(vm.name, "parked", problem)
        for vm in parked:
            self._unpark(vm, save=False)
        return list(self._outcomes.values())

    def _survey(self) -> list[VmStatus]:
        """The parked VMs, largest last. The others are kept from parking meanwhile."""
        parked = []
        for name in self._daemon.names():
            try:
                if self._daemon.cycle_states().get(name) == "parked":
                    parked.append(self._daemon.status(name))
                    continue
                self._holds.enter_context(at_rest(self._daemon.lifecycle(name), _REASON))
                if (status := self._daemon.status(name)).state == "running":
                    self._running.append(status)
            except UnknownVm:
                continue
            except SeamlessError as error:
                self._outcomes[name] = Unparked(name, "unknown", str(error))
        self._running.sort(key=lambda vm: vm.resident_bytes)
        return sorted(parked, key=lambda vm: vm.saved_bytes)

    def _fits(self, needed_bytes: int) -> bool:
        return needed_bytes == 0 or needed_bytes + self._woken_bytes <= self._daemon.room_bytes()

    def _make_room(self, needed_bytes: int) -> bool:
        # The claim of the last wake outlasts it, although that VM may be saved by now.
        wait_until(lambda: self._fits(needed_bytes), admission.FAULTING_IN_SECONDS, 0.1)
        while not self._fits(needed_bytes) and self._running and self._saving_works:
            self._save(self._running.pop().name)
        return self._fits(needed_bytes)

    def _unpark(self, vm: VmStatus, save: bool) -> None:
        self._progress(Progress(vm.name, "wake", "Waking it"))
        try:
            self._holds.enter_context(at_rest(self._daemon.lifecycle(vm.name), _REASON))
            self._outcomes[vm.name] = Unparked(vm.name, self._daemon.status(vm.name).state)
        except SeamlessError as error:
            self._outcomes[vm.name] = Unparked(vm.name, "unknown", str(error))
        if not (save and self._outcomes[vm.name].state == "running" and self._save(vm.name)):
            self._woken_bytes += vm.saved_bytes

    def _save(self, name: str) -> bool:
        self._progress(Progress(name, "save", "Saving it to disk, as the VMs do not all fit in memory"))
        try:
            self._daemon.lifecycle(name).vm.machine.save()
        except SeamlessError as error:
            self._outcomes[name] = Unparked(name, "running", str(error))
            self._saving_works = False  # Most likely the disk is full, and each further try would cost memory.
            return False
        self._outcomes[name] = Unparked(name, "saved")
        self._daemon.host.events.add(
            name, "saved", f"the VMs did not all fit in memory; `virsh start {name}` resumes it"
        )
        return True
