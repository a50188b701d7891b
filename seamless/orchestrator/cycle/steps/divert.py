"""Lead all the VM's frames through the gate."""

from dataclasses import dataclass

from seamless.hypervisor.machine import KnownLease, Machine
from seamless.linux.waiting import wait_until
from seamless.network import dhcp6
from seamless.network.dhcp import Lease, identity
from seamless.network.lore import Place
from seamless.orchestrator.cycle.round import Round
from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.traffic import Traffic
from seamless.orchestrator.guest.guest import Guest
from seamless.orchestrator.sinks.copies import Copies
from seamless.orchestrator.sinks.vm_sink import VmSink
from seamless.orchestrator.store.park_log import ParkLog

_NEIGHBOUR_SECONDS = 1.5


def _identity(lease: KnownLease) -> str:
    if ":" in lease.address:
        return dhcp6.identity(lease.client_id, lease.iaid, lease.address)
    return identity(lease.client_id, lease.hostname)


@dataclass(frozen=True)
class Divert(Step):
    name = "divert"
    doing = "Diverting the VM's traffic through the daemon"
    vital = True
    traffic: Traffic
    sink: VmSink
    copies: Copies
    machine: Machine
    guest: Guest
    round: Round
    log: ParkLog

    def do(self) -> None:
        gate, record = self.traffic.gate, self.log.record
        # A guest that is asked for its addresses has most likely kept them, but only its answer counts.
        is_known = self.round.is_under_way and record.plan.is_blind
        hints = [] if is_known else gate.lore.forget_answers()
        gate.lore.adopt(record.interfaces)
        if record.plan.is_blind and not is_known:
            hints += self._hints()
        self.traffic.open()
        self.traffic.connect_sink(self.sink.wires)
        for nic in self.traffic.nics:
            nic.divert()
        if record.plan.is_blind:
            gate.survey(self.traffic.nics, hints)

    def _hints(self) -> list[Place]:
        lore = self.traffic.gate.lore
        for each in self.machine.leases():
            if (each.mac, each.address) not in lore.leases:
                lore.note_lease(Lease(each.mac, each.address, _identity(each)))
        found = dict.fromkeys((*lore.leases, *self.guest.addresses()))
        return [(nic.mac, address) for nic in self.traffic.nics for mac, address in found if mac == nic.nic.mac]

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
