"""Move a VM to the installed QEMU. A running one goes round a cycle for that, and a parked one stays parked."""

import secrets
from collections.abc import Callable

from seamless.hypervisor.machine import Hardware
from seamless.linux import procfs
from seamless.network.plan import NO_PLAN
from seamless.orchestrator.cycle.cycle import Cycle, Vm
from seamless.orchestrator.cycle.host import Host
from seamless.orchestrator.cycle.park import take_steps
from seamless.orchestrator.cycle.resume import divert_new_taps, restore
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.cycle.steps.unplug import Unplug, outlive_taps
from seamless.orchestrator.cycle.strategies import UPGRADE_NAME
from seamless.orchestrator.cycle.triggers import UNREPORTED, TurnedRound
from seamless.orchestrator.cycle.trim_again import trim_again
from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.errors import Refused, SeamlessError
from seamless.service import faults
from seamless.swap_suspend.cap import Cap
from seamless.swap_suspend.cpu_weight import CpuWeight

_UPGRADING = "being upgraded"  # A daemon that finds this state wakes the VM.


def check_upgrade(host: Host, vm: Vm, may_copy: bool) -> Hardware:
    """Raises with the cause and the cure."""
    if job := vm.machine.busy_with():
        raise Refused(f"{job} is under way; try again when it has ended")
    hardware = vm.machine.hardware()
    if hardware.save_obstacle:
        raise Refused(f"it cannot be saved, as {hardware.save_obstacle}; shut it down and start it again")
    if obstacle := hardware.network_obstacle or hardware.pause_obstacle:
        raise Refused(obstacle)
    if vm.has_viewer():
        raise Refused("a VNC or SPICE viewer is open, and would be cut off; close it")
    if not (hardware.shares_ram or may_copy):
        raise Refused(
            "its RAM belongs to its QEMU, and would have to be copied while it is paused; allow that with --copy, "
            "and add --prepare so that it is not needed next time"
        )
    vm.machine.qemu_swap(host.saved_folder).check()
    return hardware


def plan_upgrade(host: Host, vm: Vm, may_copy: bool) -> ParkRecord:
    """Of a running VM."""
    host.admission.check_open()
    if (state := vm.machine.state()) != "running":
        raise Refused(f"it is {state}" + ("; `virsh resume` it first" if state == "paused" else ", and has no QEMU"))
    hardware = check_upgrade(host, vm, may_copy)
    for diversion in host.diversions(hardware):
        diversion.check(tap_will_vanish=False)
    return ParkRecord(
        *(secrets.token_hex(8), UPGRADE_NAME, hardware, NO_PLAN),
        awake_bytes=hardware.memory_bytes,
        boot_id=procfs.boot_id(),
        guest=vm.guest(hardware).kind,
    )


def upgrade_running(cycle: Cycle, progress: Callable[[str, str], None]) -> None:
    """The wake that follows starts the new QEMU."""
    cycle.traffic.gate.guards.is_watching = False
    take_steps(cycle, progress)
    cycle.triggers.wake_for(UNREPORTED, "its upgrade")


def upgrade_parked(cycle: Cycle) -> None:
    """In the VM's own thread. After a failure it is woken."""
    log, before = cycle.log, cycle.log.record
    if cycle.strategy.ends_qemu:
        return
    try:
        log.update(state=_UPGRADING, steps=(*before.steps, Unplug.name))
        log.sync()
        outlive_taps(cycle.traffic, cycle.proceed)
        (unplug := cycle.step(Unplug)).do()
        faults.point("upgrade.unplugged")
        if not (restore(cycle) and cycle.guest.is_there()):
            raise SeamlessError("its state was lost in its upgrade")
        divert_new_taps(cycle)
        unplug.undo()
        pid = cycle.guest.hardware.pid
        log.update(state=State.PARKED, steps=before.steps, cap=Cap.of(pid), cpu_weight=CpuWeight.of(pid))
    except (SeamlessError, TurnedRound, OSError) as error:
        cycle.triggers.wake_for("failure", str(error))
        raise SeamlessError(f"it is woken, as {error or 'something needs it'}") from error
    if cycle.strategy.in_swap:
        trim_again(cycle)
