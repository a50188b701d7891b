"""End every park on a host whose VMs may not all fit in its memory.

A parked VM cannot be saved as it is: its gateways are frozen, and their state is in the sink. So each one that does not
fit is woken and then given to libvirt's managed save, which frees its memory for the next.
"""

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from seamless.config.settings import MIB
from seamless.linux.waiting import wait_until
from seamless.orchestrator.capacity import admission
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.vms.registry import Entry, Registry
from seamless.orchestrator.vms.reports import Reports
from seamless.protocol.api import Progress, Unparked, VmStatus
from seamless.protocol.errors import SeamlessError, UnknownVm

_REASON = "`seamless wake --all --save`"


@dataclass
class WakeOrSave:
    """One round."""

    _registry: Registry
    _reports: Reports
    _room_bytes: Callable[[], int]
    _events: Events
    _progress: Callable[[Progress], None]
    _stays_parked: Callable[[Entry], bool] = lambda _: False
    _holds: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _outcomes: dict[str, Unparked] = field(default_factory=dict)
    _running: list[VmStatus] = field(default_factory=list)
    _woken_bytes: int = 0  # what the VMs that were woken and not saved may yet read back from swap
    _claimed_until: float = 0
    _saving_works: bool = True

    def run(self) -> list[Unparked]:
        with self._holds:
            return self._end_parks(self._survey())

    def _end_parks(self, parked: list[VmStatus]) -> list[Unparked]:
        while parked and not self._fits(sum(vm.saved_bytes for vm in parked)):
            vm = parked.pop()
            # A VM that is larger than all the room only trades places with what the kernel swaps out for it.
            if self._make_room(vm.saved_bytes) or self._can_save(vm.name):
                self._unpark(vm, save=True)
            else:
                problem = f"it needs {vm.saved_bytes // MIB} MiB, and no VM can be saved to make that room"
                self._outcomes[vm.name] = Unparked(vm.name, "parked", problem)
        for vm in parked:
            self._unpark(vm, save=False)
        return list(self._outcomes.values())

    def _survey(self) -> list[VmStatus]:
        """The parked VMs, largest last. The others are kept from parking meanwhile."""
        parked = []
        for entry in itertools.filterfalse(self._stays_parked, self._registry.all()):
            try:
                if entry.state == "parked":
                    parked.append(self._reports.status(entry))
                    continue
                if (status := self._hold(entry.vm.name)).state == "running":
                    self._running.append(status)
            except UnknownVm:
                continue
            except SeamlessError as error:
                self._outcomes[entry.vm.name] = Unparked(entry.vm.name, entry.state, str(error))
        self._running.sort(key=lambda vm: vm.resident_bytes)
        return sorted(parked, key=lambda vm: vm.saved_bytes)

    def _hold(self, name: str) -> VmStatus:
        self._holds.enter_context(self._registry.get(name).lifecycle.keep_awake(_REASON))
        return self._reports.status(self._registry.get(name))

    def _fits(self, needed_bytes: int) -> bool:
        """The last wake's claim on the room outlasts it, and would count that VM twice."""
        seconds = self._claimed_until - time.monotonic()
        return not needed_bytes or wait_until(lambda: needed_bytes + self._woken_bytes <= self._room_bytes(), seconds)

    def _make_room(self, needed_bytes: int) -> bool:
        while not self._fits(needed_bytes) and self._running and self._saving_works:
            self._save(self._running.pop().name)
        return self._fits(needed_bytes)

    def _unpark(self, vm: VmStatus, save: bool) -> None:
        self._progress(Progress(vm.name, "wake", "Waking it"))
        try:
            self._outcomes[vm.name] = Unparked(vm.name, self._hold(vm.name).state)
        except SeamlessError as error:
            self._outcomes[vm.name] = Unparked(vm.name, "unknown", str(error))
        self._claimed_until = time.monotonic() + admission.FAULTING_IN_SECONDS
        if not (save and self._outcomes[vm.name].state == "running" and self._save(vm.name)):
            self._woken_bytes += vm.saved_bytes

    def _can_save(self, name: str) -> bool:
        with contextlib.suppress(SeamlessError):  # The save itself then says what is wrong.
            if self._registry.get(name).vm.machine.hardware().save_obstacle:
                return False
        return self._saving_works

    def _save(self, name: str) -> bool:
        if not self._can_save(name):
            return False
        self._progress(Progress(name, "save", "Saving it to disk, as the VMs do not all fit in memory"))
        try:
            (vm := self._registry.get(name).vm).machine.save()
        except SeamlessError as error:
            self._outcomes[name] = Unparked(name, "running", str(error))
            self._saving_works = False  # Most likely the disk is full, and each further try would cost memory.
            return False
        self._outcomes[name] = Unparked(name, "saved")
        self._events.add(name, "saved", f"the VMs did not all fit in memory; `virsh start {name}` resumes it", vm.uuid)
        return True
