"""Take over the parks that an earlier daemon left, and mend or remove whatever belongs to no park."""

import contextlib
import functools
import logging
import shutil
from dataclasses import dataclass, field

from seamless.network import orphans
from seamless.orchestrator.cycle.host import Host
from seamless.orchestrator.cycle.take_over import stray_park, unjournalled_park
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import Entry, Registry
from seamless.orchestrator.vms.sink_news import SinkNews
from seamless.protocol import guest, tracer
from seamless.protocol.errors import SeamlessError, UnknownVm
from seamless.sink.host import SinkHost

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recovery:
    host: Host
    registry: Registry
    policies: Policies
    sink_host: SinkHost
    sink_news: SinkNews
    suspects: set[str] = field(default_factory=set)  # the UUIDs of VMs that may have come back from a park that is over

    def take_over(self) -> None:
        self.sink_host.tracer.check_protocol()
        self.sink_host.erase_checkpoints()
        parks = self.host.journal.parks_at_start
        self.host.journal.note_names({record.hardware.uuid: name for name, record in parks.items()})
        records = {self.registry.expect(record.hardware.uuid, name): record for name, record in parks.items()}
        with contextlib.suppress(SeamlessError):
            for entry in self.registry.all():
                if entry not in records and (record := unjournalled_park(self.host, entry.vm)):
                    records[entry] = record
            known = {each.outer_name for record in records.values() for each in self.host.diversions(record.hardware)}
            orphans.remove_all_but(known, self.host.settings.ovs_run_dir)
        with contextlib.suppress(SeamlessError):  # A park is stored under its VM's name, which may have changed.
            named = {entry.vm.name: record for entry, record in records.items()}
            for name in {*named, *parks} if parks.keys() - named else ():
                self.host.journal.store_park(name, named.get(name))
        for entry in records:
            entry.lifecycle.recover(self.policies.settings(entry.vm), functools.partial(records.get, entry))
        self.sink_host.tracer.start()

    def _erase_saved_files(self) -> None:
        """They hold a guest's secrets. A state that is a stopped VM's only one stays for the operator."""
        folder = self.host.saved_folder
        self.registry.catch_up()
        for path in folder.glob("*"):
            if not (entry := self.registry.known(path.stem)):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
            elif path.is_dir() and not entry.lifecycle.cycle:
                entry.vm.machine.shelf(folder).clear()
                if not (swap := entry.vm.machine.qemu_swap(folder)).is_unplugged() or entry.state != "stopped":
                    swap.clear()

    def sweep(self) -> None:
        """Remove the sinks, copies and files that no park owns."""
        with contextlib.suppress(SeamlessError, OSError):
            self._erase_saved_files()
        with contextlib.suppress(SeamlessError):
            sinks = set(self.sink_host.containers.names())  # First, as a park exists before its sink does.
            owners = [cycle.log.record for cycle in self.registry.cycles()]
            for name in sinks - {record.sink_name for record in owners}:
                self.sink_host.remove(name)
            while not self.sink_news.orphans.empty():
                self.sink_host.tracer.call(tracer.Discard(self.sink_news.orphans.get()), guest.Done)
        with contextlib.suppress(SeamlessError):  # libvirtd's restart may have swallowed an event.
            self.suspects.update(entry.vm.uuid for entry in self.registry.all() if entry.state == "paused")

    def mend_strays(self) -> None:
        for uuid in list(self.suspects):
            self.suspects.discard(uuid)
            try:
                self.registry.catch_up()
                if (entry := self.registry.known(uuid)) and not self._mend(entry):
                    self.suspects.add(uuid)
            except UnknownVm:
                pass
            except SeamlessError as error:
                log.debug("cannot look at %s yet: %s", uuid, error)
                self.suspects.add(uuid)

    def _mend(self, entry: Entry) -> bool:
        """False if it cannot be told yet whether the VM is a stray."""
        machine = entry.vm.machine
        if cycle := entry.lifecycle.cycle:
            return cycle.guest.hardware.is_alive()
        if machine.state() not in ("running", "paused") or not machine.is_marked():
            return True
        if machine.busy_with():
            return False
        entry.lifecycle.recover(self.policies.settings(entry.vm), lambda: stray_park(machine))
        return True
