"""What others may ask of one VM. They start a cycle or give it a cause to wake, and always get an answer."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator

from seamless.config.settings import VmSettings
from seamless.hypervisor import places
from seamless.install import ram_folder
from seamless.orchestrator.cycle.check import NotNow, check
from seamless.orchestrator.cycle.cycle import Cycle, Vm
from seamless.orchestrator.cycle.go_round import go_round
from seamless.orchestrator.cycle.host import Host
from seamless.orchestrator.cycle.park import park
from seamless.orchestrator.cycle.state import State, Transition
from seamless.orchestrator.cycle.strategies import STRATEGIES, UPGRADE
from seamless.orchestrator.cycle.take_over import take_over
from seamless.orchestrator.cycle.triggers import UNREPORTED
from seamless.orchestrator.cycle.upgrade import check_upgrade, plan_upgrade, upgrade_parked, upgrade_running
from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.api import Upgraded
from seamless.protocol.errors import Refused, RolledBack, SeamlessError, UnknownVm
from seamless.service.workers import NoThread

_WAKE_SECONDS = 300
_PARK_SECONDS = 1800  # It may wait behind those of all the host's other VMs.


class Lifecycle:
    def __init__(self, host: Host, vm: Vm) -> None:
        self._host = host
        self.vm = vm
        self.cycle: Cycle | None = None
        self.kept_awake: list[str] = []
        self.refusals: dict[str, str] = {}  # by strategy, why its last check failed
        self.wanted_at = -math.inf  # when somebody last asked for it to be awake
        self._starting = threading.Lock()

    @property
    def away(self) -> Cycle | None:
        """Its cycle, unless the VM serves."""
        cycle = self.cycle
        return cycle if cycle and cycle.course.is_away else None

    def holds(self) -> list[str]:
        """What it is kept awake for."""
        timed = self._host.journal.history(self.vm.uuid).terms.holds.values()
        return self.kept_awake + [
            f"{each.reason}, until {time.strftime('%F %R', time.localtime(each.until))}"
            for each in timed
            if each.until > time.time()
        ]

    def check(self, settings: VmSettings) -> ParkRecord:
        if holds := self.holds():
            raise Refused(f"cannot park {self.vm.name}: it is kept awake for {holds[0]}")
        try:
            record = check(self._host, self.vm, settings)
        except UnknownVm:
            raise
        except SeamlessError as error:
            if not isinstance(error, NotNow):
                self.refusals[settings.strategy] = str(error)
            raise Refused(f"cannot park {self.vm.name}: {error}") from error
        self.refusals.pop(settings.strategy, None)
        return record

    def park(
        self, settings: VmSettings, reason: str, progress: Callable[[str, str], None], by_command: bool = True
    ) -> None:
        """Only a command turns a pause into a squeeze."""
        while True:
            with self._no_other_start():
                if not (cycle := self.cycle):
                    progress("check", "Checking the VM and the host")
                    begin = functools.partial(park, progress=progress)
                    cycle = self._begin(settings, self.check(settings), reason, begin)
                    break
            if cycle.strategy.pauses != STRATEGIES[settings.strategy].pauses and (
                by_command or not cycle.strategy.pauses
            ):
                cycle.triggers.wake_for(
                    "request" if cycle.strategy.pauses else UNREPORTED, f"a change to {settings.strategy}"
                )
            if not cycle.triggers.first and cycle.strategy is not UPGRADE:
                break
            try:
                self._await_end(cycle)
            except SeamlessError as error:
                raise Refused(f"cannot park {self.vm.name}: {error}") from error
        course = cycle.course
        course.wait(lambda: course.slept or course.is_stuck or course.state is State.ENDED, _PARK_SECONDS)
        if not course.slept:
            ending = f"the park of {self.vm.name} was {course.undone}"
            if problem := course.problem:
                raise SeamlessError(f"{ending}, and the VM is not as it was: {problem}")
            outcome = f"again, but {'; '.join(cycle.log.losses[:3])}" if cycle.log.losses else "as before"
            raise RolledBack(f"{ending}. The VM runs {outcome}")

    def park_afresh(self, settings: VmSettings, reason: str) -> None:
        """End its park with no report of a wake, and begin another."""
        if cycle := self.cycle:
            cycle.triggers.wake_for(UNREPORTED, reason)
        self.park(settings, reason, lambda *_: None)

    def prepare_upgrades(self) -> None:
        ram_folder.provide(places.ram_folder())
        self.vm.machine.qemu_swap(self._host.saved_folder).share_ram()

    def upgrade(self, settings: VmSettings, may_copy: bool, progress: Callable[[str, str], None]) -> Upgraded:
        """Returns when it has the installed QEMU, and is running or parked as before."""
        if (cycle := self.cycle) and cycle.course.state is State.PARKING:
            course = cycle.course
            course.wait(lambda: course.state is not State.PARKING, _PARK_SECONDS)
        if cycle and cycle.course.state is State.PARKED and not cycle.triggers.first:
            if cycle.strategy.ends_qemu:
                return Upgraded(self.vm.name, "it is on disk, and has no QEMU to upgrade")
            check_upgrade(self._host, self.vm, may_copy)
            if cycle.strategy.pauses:
                cycle.kept_old_qemu = None
                cycle.triggers.have_done(functools.partial(upgrade_parked, cycle))
                return self._upgraded(cycle, "it has the installed QEMU, and is still parked")
            cycle.triggers.wake_for(UNREPORTED, "its upgrade")
        if cycle:
            self._await_end(cycle)
        with self._no_other_start():
            if self.cycle or self.kept_awake:
                raise Refused("it has just begun to park, or is kept awake; try again")
            record = plan_upgrade(self._host, self.vm, may_copy)
            begin = functools.partial(upgrade_running, progress=progress)
            cycle = self._begin(settings, record, "it is being upgraded", begin)
        course = cycle.course
        course.wait(lambda: not course.is_away or course.is_stuck, _PARK_SECONDS)
        seconds = time.time() - (cycle.log.record.parked_at or 0)
        self._await_end(cycle)
        return self._upgraded(cycle, f"it has the installed QEMU, after a pause of {seconds:.2f} s", seconds)

    def _upgraded(self, cycle: Cycle, message: str, pause_seconds: float = 0) -> Upgraded:
        if not cycle.guest.is_there():
            raise SeamlessError(f"{self.vm.name} was stopped during its upgrade; see `seamless events`")
        if cycle.kept_old_qemu != "":
            cause = cycle.course.undone or cycle.kept_old_qemu
            raise RolledBack(f"{self.vm.name} goes on under its old QEMU: {cause}")
        return Upgraded(self.vm.name, message, moved=True, pause_seconds=pause_seconds)

    def end_round(self) -> None:
        """It is not going to park again soon."""
        if not ((cycle := self.away) and cycle.course.state is State.PARKING and cycle.strategy.pauses):
            self.vm.round.end()

    def recover(self, settings: VmSettings, find: Callable[[], ParkRecord | None]) -> None:
        """Take over a park that this daemon did not begin, unless one of its own is under way."""
        with self._no_other_start():
            if not self.cycle and (record := find()):
                self._begin(settings, record, "it was parked when the daemon started", take_over)

    def wake(self, cause: str) -> None:
        """Returns when the VM serves."""
        self.wanted_at = time.monotonic()
        with self._no_other_start():
            cycle = self.cycle
        if cycle:
            course, failures = cycle.course, cycle.course.failures
            cycle.triggers.wake_for("request", cause)
            course.wait(lambda: not course.is_away or course.failures > failures, _WAKE_SECONDS)
            if (problem := course.problem) and course.is_away:
                raise SeamlessError(f"{self.vm.name} did not come back: {problem}")

    @contextlib.contextmanager
    def keep_awake(self, reason: str) -> Iterator[None]:
        """Within the block nothing of a park is left on the VM, so it may be migrated, saved or backed up."""
        self.kept_awake.append(reason)
        try:
            self.wake(f"it is kept awake for {reason}")
            if cycle := self.cycle:
                self._await_end(cycle)
            yield
        finally:
            self.kept_awake.remove(reason)

    def _await_end(self, cycle: Cycle) -> None:
        course = cycle.course
        course.wait(lambda: course.is_stuck or course.state is State.ENDED, _WAKE_SECONDS)
        if course.state is not State.ENDED:
            raise SeamlessError(f"the last park of {self.vm.name} is not over: {course.problem or course.doing}")

    @contextlib.contextmanager
    def _no_other_start(self) -> Iterator[None]:
        if not self._starting.acquire(timeout=_WAKE_SECONDS):
            raise SeamlessError(f"a check of {self.vm.name} has not ended in {_WAKE_SECONDS} s; see if libvirtd hangs")
        try:
            yield
        finally:
            self._starting.release()

    def _begin(self, settings: VmSettings, record: ParkRecord, reason: str, begin: Callable[[Cycle], None]) -> Cycle:
        self.cycle = cycle = Cycle(self._host, self.vm, settings, record, reason)
        try:
            self._host.workers.start(self.vm.name, self._go_round, cycle, begin)
        except NoThread:
            self.cycle = None
            raise
        return cycle

    def _go_round(self, cycle: Cycle, begin: Callable[[Cycle], None]) -> None:
        go_round(cycle, begin)
        self.cycle = None
        self._host.on_change()
        cycle.course.move(Transition.END)
