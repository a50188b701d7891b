"""Empty the VM, then go through a wake, so that what is mapped afterwards is what a wake touches.

The clock is not set: what systemd does about that can wait until the client has its answer.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from seamless.hypervisor.machine import Machine
from seamless.orchestrator.cycle.steps.cap import FLOOR_BYTES
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.traffic import Traffic
from seamless.orchestrator.guest.guest import Capability, Guest
from seamless.orchestrator.sinks.spare import Spare
from seamless.orchestrator.store.park_log import ParkLog
from seamless.swap_suspend.working_set import WorkingSet


@dataclass(frozen=True)
class Rehearse(Step):
    name = "rehearse"
    doing = "Rehearsing the wake"
    needs = Capability.REHEARSAL
    machine: Machine
    guest: Guest
    traffic: Traffic
    working_set: WorkingSet
    spare: Spare
    log: ParkLog
    proceed: Callable[[], None]

    def do(self) -> None:
        if self.spare.is_expected and self.working_set.is_rehearsed:  # Nothing has been used since the last one.
            return
        record, token = self.log.record, secrets.token_hex(8)
        delta = self.guest.prepare_rehearsal(token)
        self.traffic.gate.delay_for_vm()
        self.machine.pause()
        if record.cap:
            record.cap.squeeze(FLOOR_BYTES, self.proceed)
        self.machine.resume()
        self.traffic.gate.end_delay()
        for nic in self.traffic.nics:
            own = (address for each in record.interfaces if each.mac == nic.nic.mac for address in each.addresses)
            if address := next((each.partition("/")[0] for each in own if ":" not in each), None):
                self.traffic.gate.rehearse(nic, address)
        self.guest.graft(token, delta, timeout_seconds=30)
        self.working_set.remember_rehearsal(record.hardware.pid)
        self.guest.rehearse_serving()
