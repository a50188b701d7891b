"""Give the gateways their copies, one group at a time, so that no connection is held longer for the others.

The wake itself brings them home.
"""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from seamless.orchestrator.cycle.steps.cap import PushOut
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.traffic import Traffic
from seamless.orchestrator.guest.guest import Capability, Guest
from seamless.orchestrator.sinks.copies import Copies
from seamless.orchestrator.sinks.vm_sink import VmSink
from seamless.orchestrator.store.park_log import ParkLog
from seamless.protocol.errors import SeamlessError
from seamless.protocol.guest import ABANDONED_SECONDS

# The guest's clock runs while its gateways are frozen, and their watchdogs with it.
_MOST_COPYING_SECONDS = ABANDONED_SECONDS / 2


@dataclass(frozen=True)
class Copy(Step):
    name = "copy"
    doing = "Making stand-in copies to answer keep-alives, if any are needed"
    needs = Capability.COPIES
    copies: Copies
    sink: VmSink
    traffic: Traffic
    guest: Guest
    log: ParkLog
    proceed: Callable[[], None]

    def do(self) -> None:
        sink = self.log.record.sink
        obstacle = (
            "" if sink else self.log.record.copy_obstacle or "it began to need a stand-in copy after the park had begun"
        )
        choice = self.copies.choose(self.guest.inventory(), obstacle)
        if not sink:
            return
        if trouble := self.sink.trouble():
            raise SeamlessError(trouble)
        if choice.groups and not choice.makes_drafts and PushOut.name in self.log.record.steps:
            self.guest.warm_up()
        deadline = math.inf

        def proceed() -> None:
            self.proceed()
            if time.monotonic() > deadline:
                raise SeamlessError("copying it too would stop the other server processes for too long")

        for group in choice.groups:
            self.proceed()
            self.copies.copy_out(sink, group, choice, proceed)
            if group.token in choice.with_watchdog:
                deadline = min(deadline, time.monotonic() + _MOST_COPYING_SECONDS)
                self.guest.pause_by = min(self.guest.pause_by, time.monotonic() + ABANDONED_SECONDS)
        if not self.log.record.groups:  # Every copy has failed, and the gate can answer for the VM by itself.
            self.traffic.disconnect_sink()
            self.sink.unwire()
            with contextlib.suppress(SeamlessError):  # It is swept up later.
                self.sink.site.remove(self.log.record.sink_name)
            self.log.update(sink=None, sink_server="")
