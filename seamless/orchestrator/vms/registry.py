"""The host's VMs, by UUID, as the hypervisor last listed them. It is asked again only after news of a change."""

import contextlib
import threading
import time
from typing import Any

from seamless.config.settings import VmSettings
from seamless.hypervisor.machine import Hardware, Hypervisor
from seamless.linux import cgroups
from seamless.orchestrator.cycle import interference, parked_monitor
from seamless.orchestrator.cycle.cycle import Cycle, Vm
from seamless.orchestrator.cycle.host import Host
from seamless.orchestrator.cycle.lifecycle import Lifecycle
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.guest.agent_link import AgentLink
from seamless.protocol.errors import SeamlessError, UnknownVm
from seamless.swap_suspend.working_set import WorkingSet

ABSENT = "absent"
_FORGET_SECONDS = 60


class Entry:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self.lifecycle = lifecycle
        self.listed_state = ABSENT
        self.seen_at = time.monotonic()
        self._facts: dict[str, Any] = {}

    @property
    def vm(self) -> Vm:
        return self.lifecycle.vm

    @property
    def state(self) -> str:
        """As `status` gives it."""
        if cycle := self.lifecycle.away:
            return cycle.course.state.value
        return "stopped" if self.listed_state in ("saved", ABSENT) else self.listed_state

    @property
    def is_present(self) -> bool:
        return self.listed_state != ABSENT or bool(self.lifecycle.cycle)

    def forget_facts(self) -> None:
        self._facts = {}

    def _fact(self, name: str) -> Any:
        facts = self._facts  # An answer that a change has overtaken is not kept.
        if name not in facts:
            facts[name] = getattr(self.vm.machine, name)()
        return facts[name]

    def memory_bytes(self) -> int:
        return int(self._fact("memory_bytes"))

    def hardware(self) -> Hardware:
        hardware: Hardware = self._fact("hardware")
        return hardware

    def obstacle(self, settings: VmSettings) -> str:
        return self.lifecycle.refusals.get(settings.strategy, "") if self.state == "running" else ""

    def is_outdated(self) -> bool:
        if cycle := self.lifecycle.away:
            return cycle.guest.hardware.is_outdated() and cycle.guest.hardware.is_alive()
        with contextlib.suppress(SeamlessError):  # It has just stopped.
            return self.listed_state in ("running", "paused") and self.hardware().is_outdated()
        return False

    def awake_bytes(self) -> int:
        with contextlib.suppress(SeamlessError, OSError):  # It has just stopped.
            if self.listed_state in ("running", "paused"):
                return cgroups.own_bytes(cgroups.memory_cgroup(self.hardware().pid))
        return 0


class Registry:
    """Methods raise `SeamlessError` while the hypervisor is away, but never for a VM that is in a cycle."""

    def __init__(self, hypervisor: Hypervisor, host: Host) -> None:
        self._hypervisor, self._host = hypervisor, host
        self._listing, self._changing = threading.Lock(), threading.Lock()
        self._entries: dict[str, Entry] = {}
        self._named: dict[str, Entry] = {}
        self._news, self._heard = object(), object()

    def note_change(self, uuid: str | None = None, happening: str = "state") -> None:
        """Never waits. An empty UUID means that events may have been lost, for any VM."""
        self._news = object()
        for entry in [each for key, each in self._entries.items() if uuid in (key, "")]:
            entry.forget_facts()
            self._note_signs(entry, happening if uuid else "unknown")
            if cycle := entry.lifecycle.away:
                interference.notice(cycle, happening)

    def _note_signs(self, entry: Entry, happening: str) -> None:
        vm, signs = entry.vm, entry.vm.signs
        if happening in ("start", "unknown"):
            signs.viewers = None
        elif signs.viewers is not None:
            signs.viewers = max(0, signs.viewers + {"viewer came": 1, "viewer left": -1}.get(happening, 0))
        if happening == "reset" or (happening == "start" and not entry.lifecycle.cycle):  # It reads its RTC.
            signs.refuses_time = False
            entry.lifecycle.refusals.clear()
            vm.clock_lag(self._host.journal).set(0)

    def all(self) -> list[Entry]:
        """In the order of their names."""
        try:
            self.catch_up()
        except SeamlessError:  # Parked VMs can be seen and asked to wake while libvirtd is away.
            if not self.cycles():
                raise
            return [entry for entry in self._named.values() if entry.lifecycle.away]
        return self.last_known()

    def last_known(self) -> list[Entry]:
        """Asks nobody."""
        return [entry for entry in self._named.values() if entry.listed_state != ABSENT or entry.lifecycle.away]

    def get(self, name: str) -> Entry:
        """Raises `UnknownVm`."""
        if not ((entry := self._named.get(name)) and entry.lifecycle.away):
            self.catch_up()
            entry = self._named.get(name)
        if not (entry and entry.is_present):
            raise UnknownVm.named(name)
        return entry

    def current(self, name: str) -> Entry:
        """For an action, which must not go to an earlier VM of that name because an event is still on its way."""
        if (entry := self._named.get(name)) and entry.lifecycle.cycle:
            return entry
        self.note_change()
        return self.get(name)

    def known(self, uuid: str) -> Entry | None:
        """Asks nobody."""
        return self._entries.get(uuid)

    def holder(self, name: str) -> Entry | None:
        """The VM that has the name, or lately had it. Asks nobody."""
        return self._named.get(name)

    def expect(self, uuid: str, name: str) -> Entry:
        """A VM that the hypervisor may not have: one that was parked when the daemon started, or is about to come."""
        with self._changing:
            entry = self._enter(uuid, name)
            entry.seen_at = time.monotonic()
            self._index()
            return entry

    def cycles(self) -> list[Cycle]:
        """Asks nobody."""
        return [cycle for entry in self._entries.values() if (cycle := entry.lifecycle.cycle)]

    def look_again(self) -> None:
        """Now and then, for the changes that give no event."""
        self.note_change()
        with contextlib.suppress(SeamlessError):  # libvirtd is away.
            for entry in self.all():
                entry.forget_facts()
                if not entry.lifecycle.cycle:
                    entry.vm.agent.hang_up()
                if not (cycle := entry.lifecycle.away):
                    entry.memory_bytes()  # These two are fetched now, so that no request has to.
                    entry.awake_bytes()
                elif cycle.course.state is State.PARKED and not parked_monitor.is_undisturbed(
                    cycle, entry.listed_state
                ):
                    cycle.triggers.attention.set()

    def catch_up(self) -> None:
        if self._heard is self._news:
            return
        with self._listing:
            if self._heard is (news := self._news):
                return
            listed, now = {each.uuid: each for each in self._hypervisor.list()}, time.monotonic()
            self._host.journal.note_names({uuid: each.name for uuid, each in listed.items()}, are_all=True)
            with self._changing:
                for uuid, each in listed.items():
                    self._enter(uuid, each.name).seen_at = now
                for uuid, entry in self._entries.items():
                    if entry.listed_state != (state := listed[uuid].state if uuid in listed else ABSENT):
                        entry.forget_facts()
                        entry.listed_state = state
                self._entries = {
                    uuid: entry
                    for uuid, entry in self._entries.items()
                    if now - entry.seen_at < _FORGET_SECONDS or entry.lifecycle.cycle or entry.lifecycle.kept_awake
                }
                self._index()
            self._heard = news

    def _enter(self, uuid: str, name: str) -> Entry:
        entry = self._entries.get(uuid)
        if not entry or entry.vm.name != name:
            vm = Vm(uuid, name, self._hypervisor.machine(uuid, name), AgentLink(name), WorkingSet())
            entry = entry or Entry(Lifecycle(self._host, vm))
            entry.lifecycle.vm = vm
            self._entries = {**self._entries, uuid: entry}  # Readers take no lock.
        return entry

    def _index(self) -> None:
        """A VM that has gone keeps its name until its park is undone, as the journal has the park under that name."""
        ranked = sorted(
            self._entries.values(), key=lambda each: (bool(each.lifecycle.cycle), each.listed_state != ABSENT)
        )
        self._named = dict(sorted({entry.vm.name: entry for entry in ranked}.items()))
