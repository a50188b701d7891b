"""Empty the VM, then go through a wake, so that what is mapped afterwards is what a wake touches.

The clock is not set: what systemd does about that can wait until the client has its answer.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from seamless.hypervisor.machine import Machine
from seamless.linux.waiting import wait_until
from seamless.orchestrator.cycle.round import Round
from seamless.orchestrator.cycle.steps.cap import FLOOR_BYTES
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.traffic import Traffic
from seamless.orchestrator.guest.guest import Capability, Guest
from seamless.orchestrator.store.park_log import ParkLog
from seamless.swap_suspend.pages import mapped_pages
from seamless.swap_suspend.working_set import WorkingSet

_ANSWER_SECONDS = 1


@dataclass(frozen=True)
class Rehearse(Step):
    name = "rehearse"
    doing = "Finding out which memory a wake needs"
    machine: Machine
    guest: Guest
    traffic: Traffic
    working_set: WorkingSet
    round: Round
    log: ParkLog
    proceed: Callable[[], None]

    def do(self) -> None:
        if self.round.is_under_way and self.working_set.is_rehearsed:  # Nothing has been used since the last one.
            return
        record, token, gate = self.log.record, secrets.token_hex(8), self.traffic.gate
        if self.working_set.is_taught(record.hardware.pid, record.servers):
            self.working_set.drop_certainty()
            return
        delta = self.guest.prepare_rehearsal(token) if Capability.REHEARSAL in self.guest.can else None
        gate.delay_for_vm()
        self.machine.pause()
        self.guest.note_paused(True)
        if record.cap:
            self.working_set.expect(mapped_pages(record.hardware.pid))  # The park may be called off meanwhile.
            record.cap.squeeze(FLOOR_BYTES, self.proceed)
        self.guest.note_paused(False)
        self.machine.resume()
        gate.end_delay()
        gate.rehearse(self.traffic.nics)
        if delta is not None:
            self.guest.graft(token, delta, timeout_seconds=30)
        else:
            wait_until(gate.has_answered, _ANSWER_SECONDS)
            self.guest.warm_up()
        self.working_set.remember_rehearsal(record.hardware.pid)
        if delta is not None:
            self.guest.rehearse_serving()
