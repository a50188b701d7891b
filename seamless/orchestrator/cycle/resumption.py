"""Take over what an earlier daemon left: from the journal, and from what is really there."""

import contextlib
import socket

from seamless.hypervisor.machine import Hardware, Machine
from seamless.network.diversion import TAP_PREFIXES
from seamless.network.plan import Plan, flow_of
from seamless.orchestrator import suspend
from seamless.orchestrator.host import Host
from seamless.orchestrator.parking import Parking, TurnedRound
from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.errors import SeamlessError
from seamless.protocol.inventory import Firewall

_UNRECORDED = "parked without a record"


def resume_park(parking: Parking) -> None:
    """A VM that was parked stays so. One that was on its way, in either direction, is woken."""
    record, gate = parking.record, parking.gate
    parking.agent.use(record.hardware.agent_channel, record.hardware.pid)
    suspend.lift(parking)  # A daemon that was killed in the middle of a squeeze left the cap on.
    gate.sleep()
    for group in record.groups:
        gate.hold(group.token, map(flow_of, group.sockets))
        gate.conversations.moved.update(map(flow_of, group.sockets))  # What moved before the restart is not known.
    if "divert" in record.steps:
        parking.open_gate()
        # A tap's name is used again, so that of a QEMU that has gone may now be another VM's.
        for nic in parking.nics if parking.guest_is_there() and "save" not in record.steps else ():
            nic.divert()
        try:
            parking.wire_sink()
            parking.connect_sink()
        except SeamlessError as error:
            parking.wake_for("failure", str(error))
    if record.state != "parked":
        restart = f"the daemon was restarted while the VM was {record.state}"
        parking.wake_for("failure", "finding it parked with no record" if record.state == _UNRECORDED else restart)
        raise TurnedRound
    for group in record.groups:
        gate.hand_over(group.token)


def unjournalled_park(host: Host, machine: Machine) -> ParkRecord | None:
    """A record that undoes a park whose own record was lost with the journal. Its gate's taps give it away."""
    devices = {name for _, name in socket.if_nameindex() if name.startswith(TAP_PREFIXES)}
    with contextlib.suppress(SeamlessError):
        if host.journal.damage and machine.state() == "saved" and machine.is_marked():
            machine.restore_paused()
        if devices and machine.state() in ("running", "paused"):
            hardware = machine.hardware()
            if any(diversion.outer_name in devices for diversion in host.diversions(hardware)):
                return _unrecorded(hardware, ("guest", "divert", "pause"))
        return stray_park(machine)
    return None


def stray_park(machine: Machine) -> ParkRecord | None:
    """The same for a VM that was saved, migrated or snapshotted while it was parked, and has come back like that."""
    if machine.state() in ("running", "paused") and machine.is_marked() and not machine.busy_with():
        return _unrecorded(machine.hardware(), ("guest", "pause"))
    return None


def _unrecorded(hardware: Hardware, steps: tuple[str, ...]) -> ParkRecord:
    return ParkRecord("lost", "ram", hardware, Plan((), (), (), Firewall()), _UNRECORDED, steps)
