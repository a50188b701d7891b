"""If any gateway is to get a copy: find a place for the sink, start it there, and send it the gateways' files."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from seamless.config.settings import MIB, VmSettings
from seamless.orchestrator.cycle.steps.step import Made, Step
from seamless.orchestrator.guest.guest import Capability, Guest
from seamless.orchestrator.sinks.choose import MOST_FULL_COPIES
from seamless.orchestrator.sinks.copies import Copies
from seamless.orchestrator.sinks.vm_sink import VmSink
from seamless.orchestrator.store.park_log import ParkLog
from seamless.protocol.errors import SeamlessError
from seamless.protocol.inventory import Inventory

_SINK_BASE_BYTES = 64 * MIB
_FILES_SECONDS = 60


@dataclass(frozen=True)
class StartSink(Step):
    name = "sink"
    doing = "Preparing stand-in copies, if any server process needs one"
    needs = Capability.COPIES
    sink: VmSink
    copies: Copies
    guest: Guest
    settings: VmSettings
    log: ParkLog
    proceed: Callable[[], None]

    def do(self) -> Made:
        inventory = self.guest.recent_inventory()
        sites, passed_over = self.sink.sites.ranked(self.settings.sink_servers)
        for site in sites[:-1]:
            try:
                return self._start_at(site.server, inventory)
            except SeamlessError as error:
                passed_over[site.server] = str(error)
                with contextlib.suppress(SeamlessError):  # Its lease will run out.
                    self.undo()
        if passed_over:
            reasons = "; ".join(f"{server}: {reason}" for server, reason in passed_over.items())
            self.log.event("local_sink", f"its copies run on this host, as no sink server took them ({reasons})")
        return self._start_at("", inventory)

    def _start_at(self, server: str, inventory: Inventory) -> Made:
        self.log.update(sink_server=server)
        choice = self.copies.choose(inventory, "" if server else None)  # A server that fails is passed over.
        if not choice.groups:
            return {"interfaces": choice.interfaces, "sink_server": "", "copy_obstacle": choice.copy_obstacle}
        # A copy that outgrows this is killed, and its VM wakes.
        limit_bytes = _SINK_BASE_BYTES + self.settings.copy_max_bytes * min(len(choice.groups), MOST_FULL_COPIES) * 2
        started = self.sink.site.start(self.log.record.sink_name, limit_bytes)
        self.sink.wire(started, choice.interfaces)
        self._send_files(inventory, {pid for group in choice.groups for pid in group.pids})
        return {"sink": started, "interfaces": choice.interfaces}

    def _send_files(self, inventory: Inventory, pids: set[int]) -> None:
        deadline = time.monotonic() + _FILES_SECONDS
        for file in (file for process in inventory.processes if process.pid in pids for file in process.files):
            self.proceed()
            if time.monotonic() > deadline:
                break
            with contextlib.suppress(SeamlessError, OSError):  # It is tried again at the checkpoint, which can say why.
                self.copies.send_file(file, deadline)

    def undo(self) -> None:
        self.sink.unwire()
        for group in self.copies.begun:
            self.copies.discard(group)
        record = self.log.record
        if record.sink or any(each.mode == "copy" for each in record.gateways):
            self.sink.site.remove(self.log.record.sink_name)
