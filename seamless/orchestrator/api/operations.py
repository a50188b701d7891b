"""What the API and the metrics may ask of the daemon. Every method is thread-safe.

Methods raise `SeamlessError`. Those that take a name raise `UnknownVm` if there is no such VM.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass

from seamless.orchestrator.capacity.admission import Admission
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.store.records import StoredEvent
from seamless.orchestrator.vms.policies import OPERATOR, Author, Policies
from seamless.orchestrator.vms.reboot import Reboot, is_ready
from seamless.orchestrator.vms.registry import Registry
from seamless.orchestrator.vms.reports import Reports
from seamless.orchestrator.vms.savings import Savings
from seamless.orchestrator.vms.wake_or_save import WakeOrSave
from seamless.protocol.api import Event, Explanation, Finding, Policy, Progress, Report, Unparked, Upgraded, VmStatus
from seamless.protocol.errors import Refused, SeamlessError, UnknownVm


@dataclass(frozen=True)
class Operations:
    registry: Registry
    policies: Policies
    reports: Reports
    admission: Admission
    stored_events: Events
    reload: Callable[[], list[Finding]]
    savings: Savings

    def names(self) -> list[str]:
        return [entry.vm.name for entry in self.registry.all()]

    def owners(self, name: str, afresh: bool = False) -> tuple[str, ...]:
        """User names, and group names after an `@`. Never raises."""
        with contextlib.suppress(SeamlessError):  # Another VM may have taken the name.
            self.registry.current(name) if afresh else self.registry.get(name)
        entry = self.registry.holder(name)
        return (self.policies.settings(entry.vm) if entry else self.policies.applied(name, {})).owners

    def status(self, name: str) -> VmStatus:
        return self.reports.status(self.registry.get(name))

    def park(self, name: str, strategy: str | None, dry_run: bool, progress: Callable[[Progress], None]) -> VmStatus:
        """Returns when the VM is parked. A dry run returns the gateways as they would be."""
        lifecycle = (entry := self.registry.current(name)).lifecycle
        settings = self.policies.settings(lifecycle.vm)
        settings = dataclasses.replace(settings, strategy=strategy or settings.strategy)
        if not dry_run:
            lifecycle.park(settings, "it was asked to park", lambda *step: progress(Progress(name, *step)))
        elif not lifecycle.away:
            return self.reports.as_planned(entry, lifecycle.check(settings), settings)
        return self.status(name)

    def wake(self, name: str) -> VmStatus:
        self.registry.current(name).lifecycle.wake("a request to wake it")
        if (status := self.status(name)).state in ("stopped", "paused"):
            cure = f"virsh {'start' if status.state == 'stopped' else 'resume'} {name}"
            raise Refused(f"{name} is not parked but {status.state}; run `{cure}`")
        return status

    def shutdown(self, name: str) -> VmStatus:
        """libvirt refuses this for a paused VM. Returns once the guest has been asked."""
        lifecycle = self.registry.current(name).lifecycle
        with lifecycle.keep_awake("its shutdown"):
            lifecycle.vm.machine.shut_down()
        return self.status(name)

    def room_bytes(self) -> int:
        """The memory that wakes may still take. Negative if the host is short of it."""
        return self.admission.room_bytes()

    def wake_or_save(self, progress: Callable[[Progress], None]) -> list[Unparked]:
        return WakeOrSave(self.registry, self.reports, self.room_bytes, self.stored_events, progress).run()

    def prepare_reboot(self, progress: Callable[[Progress], None]) -> list[Unparked]:
        Reboot(self.registry, self.policies, self.admission, self.stored_events, progress).prepare()
        others = WakeOrSave(self.registry, self.reports, self.room_bytes, self.stored_events, progress, is_ready).run()
        return [*(Unparked(each.vm.name, "parked") for each in self.registry.all() if is_ready(each)), *others]

    def upgrade(self, name: str, prepare: bool, copy: bool, progress: Callable[[Progress], None]) -> Upgraded:
        lifecycle = self.registry.current(name).lifecycle
        try:
            if prepare:
                lifecycle.prepare_upgrades()
            if prepare and not copy:
                return Upgraded(name, "from its next start it can be upgraded without a copy of its RAM")
            settings = self.policies.settings(lifecycle.vm)
            return lifecycle.upgrade(settings, copy, lambda *step: progress(Progress(name, *step)))
        except UnknownVm:
            raise
        except Refused as error:
            raise Refused(f"cannot upgrade {name}: {error}") from error

    def why(self, name: str) -> Explanation:
        return self.reports.explanation(self.registry.get(name))

    def policy(self, name: str, changes: Mapping[str, str | None], author: Author = OPERATOR) -> Policy:
        return self.policies.change(self.registry.current(name).vm, changes, author)

    def report(self, names: Iterable[str], seconds: float, of_host: bool) -> Report:
        return self.savings.report([entry for name in names if (entry := self.registry.holder(name))], seconds, of_host)

    def keep_awake_for(self, name: str, seconds: float, reason: str, author: Author) -> None:
        lifecycle = self.registry.current(name).lifecycle
        self.policies.hold_awake(lifecycle.vm, seconds, reason, author)
        if seconds:
            lifecycle.wake(f"it is kept awake for {reason}")

    def keep_awake(self, name: str, reason: str) -> contextlib.AbstractContextManager[None]:
        return self.registry.current(name).lifecycle.keep_awake(reason)

    def examine(self, name: str) -> list[Finding]:
        return self.reports.findings(self.registry.current(name))

    def events(self, follow: bool, of_namesakes: bool) -> Generator[Event | None, None, None]:
        """The stored events, oldest first. With `follow`, then each new one, and None after each quiet second.

        Each has its VM's present name. Those of a VM whose name is now another's come only with `of_namesakes`.
        """
        if not of_namesakes:
            with contextlib.suppress(SeamlessError):
                self.registry.catch_up()
        with contextlib.closing(self.stored_events.read(follow)) as stored:
            for event in stored:
                name = self._present_name(event) if event else None
                if event and (name is not None or of_namesakes):
                    yield Event(event.at, name or event.vm, event.kind, event.message)
                else:
                    yield None

    def _present_name(self, event: StoredEvent) -> str | None:
        holder = self.registry.holder(event.vm)
        if not event.uuid or (holder and holder.vm.uuid == event.uuid):
            return event.vm
        if (entry := self.registry.known(event.uuid)) and self.registry.holder(entry.vm.name) is entry:
            return entry.vm.name
        return None if holder else event.vm
