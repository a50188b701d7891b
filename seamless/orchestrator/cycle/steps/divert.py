"""Lead all the VM's frames through the gate."""

from dataclasses import dataclass

from seamless.linux.waiting import wait_until
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.traffic import Traffic
from seamless.orchestrator.sinks.copies import Copies
from seamless.orchestrator.sinks.vm_sink import VmSink

_NEIGHBOUR_SECONDS = 1.5


@dataclass(frozen=True)
class Divert(Step):
    name = "divert"
    doing = "Diverting the VM's traffic through the gate"
    vital = True
    traffic: Traffic
    sink: VmSink
    copies: Copies

    def do(self) -> None:
        self.traffic.open()
        self.traffic.connect_sink(self.sink.wires)
        for nic in self.traffic.nics:
            nic.divert()

    def undo(self) -> None:
        gate, pump = self.traffic.gate, self.traffic.pump
        if pump and self.copies.begun:  # A copy's last answers may still be in the sink, waiting for ARP.
            pump.drain(quiet_seconds=0.01, most_seconds=0.3)
            wait_until(lambda: not gate.sink_seeks, _NEIGHBOUR_SECONDS)
        gate.dismiss_sink()
        for nic in self.traffic.nics:
            nic.release()
        if pump:
            pump.drain(quiet_seconds=0.03, most_seconds=0.5)
            for nic in self.traffic.nics:
                nic.confirm_release()
            pump.drain(quiet_seconds=0.03, most_seconds=0.5)
        self.traffic.close()
