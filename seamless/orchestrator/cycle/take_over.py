"""Take over a park that an earlier daemon began, from its record or from what is really there."""

import contextlib
import socket

from seamless.hypervisor.machine import Hardware, Machine
from seamless.linux import procfs
from seamless.linux.waiting import wait_until
from seamless.network.diversion import TAP_PREFIXES
from seamless.network.frames import packed_mac
from seamless.network.plan import NO_PLAN, flow_of
from seamless.orchestrator.cycle.cycle import Cycle, Vm
from seamless.orchestrator.cycle.host import Host
from seamless.orchestrator.cycle.parked_monitor import notice_interference
from seamless.orchestrator.cycle.resume import has_new_qemu
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.cycle.steps.cap import PushOut
from seamless.orchestrator.cycle.steps.divert import Divert
from seamless.orchestrator.cycle.steps.guest import AskGuest
from seamless.orchestrator.cycle.steps.pause import Pause
from seamless.orchestrator.cycle.steps.save import give_autostart_back
from seamless.orchestrator.cycle.strategies import STRATEGIES
from seamless.orchestrator.cycle.triggers import TurnedRound
from seamless.orchestrator.cycle.wake import end_turn
from seamless.orchestrator.guest.agent import AgentGuest
from seamless.orchestrator.guest.bare import BareGuest, QemuAgentGuest
from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.errors import SeamlessError

_UNRECORDED = "parked without a record"
_BRIDGE_SECONDS = 120


def take_over(cycle: Cycle) -> None:
    """A VM that was parked stays so. One that was on its way, in either direction, is woken."""
    record, gate = cycle.log.record, cycle.traffic.gate
    cycle.step(PushOut).undo()  # A daemon that was killed in the middle of a squeeze left the cap on.
    end_turn(cycle)  # And one that was killed in a brief run, the raised CPU weight.
    gate.lore.adopt(record.interfaces)
    gate.lore.learn(record.lessons)
    for lease in record.leases:
        gate.lore.note_lease(lease)
        gate.lore.addresses[packed_mac(lease.mac), lease.address] = False
    gate.sleep()
    gate.tend(cycle.traffic.nics, record.quiet)
    for group in record.groups:
        gate.hold(group.token, map(flow_of, group.sockets))
        gate.conversations.moved.update(map(flow_of, group.sockets))  # What moved before the restart is not known.
    if Divert.name in record.steps:
        cycle.traffic.open()
        for nic in cycle.traffic.nics if not has_new_qemu(record) else ():
            nic.divert()
        try:
            if record.sink:
                cycle.sink.wire(record.sink, record.interfaces)
            cycle.traffic.connect_sink(cycle.sink.wires)
        except SeamlessError as error:
            cycle.triggers.wake_for("failure", str(error))
    if record.state != State.PARKED:
        restart = f"a restart of the daemon while the VM was {record.state}"
        cycle.triggers.wake_for(
            "failure",
            "the daemon found it parked, but had no record of the park" if record.state == _UNRECORDED else restart,
        )
        raise TurnedRound
    if record.strategy not in STRATEGIES:
        raise SeamlessError(f"this release does not know its strategy, {record.strategy}")
    if cycle.strategy.pauses:
        cycle.guest.note_paused(True)
    notice_interference(cycle)  # A guest that has run meanwhile may have thawed its originals.
    for group in record.groups if not cycle.triggers.first else ():
        gate.hand_over(group.token)
    if record.is_from_earlier_boot and not cycle.triggers.first:
        _come_back_parked(cycle)


def _come_back_parked(cycle: Cycle) -> None:
    if cycle.log.record.groups:
        cycle.triggers.wake_for("failure", "its stand-in copies ended when the host went down")
        return
    for nic in cycle.traffic.nics:
        if not wait_until(nic.rejoin, _BRIDGE_SECONDS, 0.5):
            cycle.triggers.wake_for("failure", f"its place on the bridge {nic.nic.bridge} did not come back")
    with contextlib.suppress(SeamlessError):  # Its wake tries again.
        give_autostart_back(cycle.machine, cycle.log)
    if not cycle.triggers.first:
        cycle.outlived_host = False
        cycle.log.note(boot_id=procfs.boot_id())
        cycle.log.event("kept", "the host went down, and it has come back parked, with its memory whole")


def unjournalled_park(host: Host, vm: Vm) -> ParkRecord | None:
    """A record that undoes a park whose own record was lost. Its gate's taps give it away."""
    devices, machine = {name for _, name in socket.if_nameindex() if name.startswith(TAP_PREFIXES)}, vm.machine
    with contextlib.suppress(SeamlessError):
        if host.journal.may_have_lost_park(vm.name) and machine.state() == "saved" and machine.is_marked():
            machine.restore_paused()
        if devices and machine.state() in ("running", "paused"):
            hardware = machine.hardware()
            if any(diversion.outer_name in devices for diversion in host.diversions(hardware)):
                return _unrecorded(hardware, (AskGuest.name, Divert.name, Pause.name))
        return stray_park(machine)
    return None


def stray_park(machine: Machine) -> ParkRecord | None:
    """The same for a VM that was saved, migrated or snapshotted while it was parked, and has come back like that."""
    if machine.state() in ("running", "paused") and machine.is_marked() and not machine.busy_with():
        return _unrecorded(machine.hardware(), (AskGuest.name, Pause.name))
    return None


def _unrecorded(hardware: Hardware, steps: tuple[str, ...]) -> ParkRecord:
    guest = AgentGuest if hardware.agent_channel else QemuAgentGuest if hardware.has_qemu_agent else BareGuest
    return ParkRecord("lost", "ram", hardware, NO_PLAN, _UNRECORDED, steps, guest=guest.kind)
