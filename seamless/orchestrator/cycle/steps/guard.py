"""From here on, any use of a port or connection that has no copy wakes the VM."""

from dataclasses import dataclass

from seamless.config.settings import VmSettings
from seamless.network.plan import Rules
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.traffic import Traffic
from seamless.orchestrator.guest.guest import Guest
from seamless.orchestrator.store.park_log import ParkLog


@dataclass(frozen=True)
class Guard(Step):
    name = "guard"
    doing = "Setting which traffic wakes the VM"
    traffic: Traffic
    guest: Guest
    settings: VmSettings
    log: ParkLog

    def do(self) -> None:
        rules = Rules(self.log.record.plan, self.settings.ignore_sources, self.settings.wake_sources)
        self.traffic.gate.expect(rules, ())
        self.guest.probe_peers(len(self.log.record.plan.sockets))
        if not rules.is_blind:
            self.traffic.gate.expect_answers()
