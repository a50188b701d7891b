"""Take over the parks that an earlier daemon left, and mend or remove whatever belongs to no park."""

import contextlib
import logging
import threading
from typing import TYPE_CHECKING

from seamless.linux import own_memory
from seamless.network import orphans
from seamless.orchestrator.cycle import resumption as recovery
from seamless.protocol import guest, tracer
from seamless.protocol.errors import SeamlessError, UnknownVm

if TYPE_CHECKING:
    from seamless.orchestrator.daemon import Daemon

log = logging.getLogger(__name__)
_SWEEP_SECONDS = 30
_AGAIN_SECONDS = 1


class Leftovers:
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon
        self._suspects: set[str] = set()  # VMs that may have come back from a park that is over
        self._news = threading.Event()

    def take_over(self) -> None:
        daemon, host = self._daemon, self._daemon.host
        host.sink_host.erase_checkpoints()
        records = dict(host.journal.parks_at_start)
        with contextlib.suppress(SeamlessError):
            for name in set(daemon.hypervisor.names()) - set(records):
                if record := recovery.unjournalled_park(host, daemon.hypervisor.machine(name)):
                    records[name] = record
            known = {each.outer_name for record in records.values() for each in host.diversions(record.hardware)}
            orphans.remove_all_but(known, host.settings.ovs_run_dir)
        for name, record in records.items():
            daemon.lifecycle(name, known=True).recover(daemon.settings(name), record)
        host.sink_host.tracer.start()

    def suspect(self, name: str) -> None:
        self._suspects.add(name)
        self._news.set()

    def sweep(self) -> None:
        """Remove the sinks and copies that no park owns."""
        daemon, sink_host = self._daemon, self._daemon.host.sink_host
        with contextlib.suppress(SeamlessError):
            sinks = set(sink_host.containers.names())  # First, as a park exists before its sink does.
            for name in sinks - {parking.record.sink_name for parking in daemon.parkings()}:
                sink_host.remove(name)
            while not daemon.sink_news.orphans.empty():
                sink_host.tracer.call(tracer.Discard(daemon.sink_news.orphans.get()), guest.Done)
        with contextlib.suppress(SeamlessError):  # libvirtd's restart may have swallowed an event.
            for name in set(daemon.hypervisor.paused()) - set(daemon.cycle_states()):
                self.suspect(name)

    def start(self, stopping: threading.Event) -> None:
        def sweep() -> None:
            self.sweep()
            while not stopping.wait(_SWEEP_SECONDS):
                self.sweep()
                if not self._daemon.host.admission.is_waking():
                    own_memory.give_back()

        threading.Thread(target=sweep, name="sweep", daemon=True).start()
        threading.Thread(target=self._mend_strays, args=(stopping,), name="strays", daemon=True).start()

    def _mend_strays(self, stopping: threading.Event) -> None:
        while not stopping.wait(_AGAIN_SECONDS):
            if not self._suspects:
                self._news.wait()
            self._news.clear()
            for name in list(self._suspects):
                self._suspects.discard(name)
                if not self._mend(name):
                    self._suspects.add(name)

    def _mend(self, name: str) -> bool:
        """False if it cannot be told yet whether the VM is a stray."""
        try:
            lifecycle = self._daemon.lifecycle(name)
            if cycle := lifecycle.cycle:
                return cycle.parking.guest_is_there()
            if lifecycle.vm.machine.state() not in ("running", "paused") or not lifecycle.vm.machine.is_marked():
                return True
            if lifecycle.vm.machine.busy_with():
                return False
            lifecycle.adopt(self._daemon.settings(name), lambda: recovery.stray_park(lifecycle.vm.machine))
        except UnknownVm:
            pass
        except SeamlessError as error:
            log.debug("cannot look at it yet: %s", error, extra={"vm": name})
            return False
        return True
