"""Check: everything that a park needs, with no side effect."""

import contextlib
import os
import secrets
from collections.abc import Iterable

from seamless.config.settings import MIB, VmSettings
from seamless.hypervisor.machine import Hardware
from seamless.hypervisor.ram_file import ram_area
from seamless.linux import procfs
from seamless.network.diversion import Diversion
from seamless.network.plan import NO_PLAN
from seamless.orchestrator.cycle.cycle import Vm
from seamless.orchestrator.cycle.host import Host
from seamless.orchestrator.cycle.strategies import STRATEGIES
from seamless.orchestrator.guest.bare import BareGuest
from seamless.orchestrator.guest.guest import Guest
from seamless.orchestrator.sinks.choose import Choice
from seamless.orchestrator.sinks.copies import choose_for
from seamless.orchestrator.store.records import History, ParkRecord
from seamless.protocol.errors import Refused
from seamless.protocol.guest import Memory
from seamless.swap_suspend import balloon
from seamless.swap_suspend.cap import Cap
from seamless.swap_suspend.cpu_weight import CpuWeight

_SWAP_MARGIN_BYTES = 32 * MIB


class NotNow(Refused):
    """The obstacle will pass by itself."""


def check(host: Host, vm: Vm, settings: VmSettings) -> ParkRecord:
    """The park as it would be. Raises with the cause and the cure."""
    strategy, machine = STRATEGIES[settings.strategy], vm.machine
    host.admission.check_open()
    if (state := machine.state()) != "running":
        raise NotNow(f"it is {state}; start it with `virsh {'resume' if state == 'paused' else 'start'}` first")
    if job := machine.busy_with():
        raise NotNow(f"{job} is under way; try again when it has ended")
    hardware = machine.hardware()
    if hardware.memory_obstacle and strategy.frees_memory:
        raise Refused(f"{hardware.memory_obstacle}; only --strategy ram can park it, and that frees nothing")
    guest, choice = _check_pause(host, vm, hardware, settings) if strategy.pauses else (None, None)
    cap = Cap.of(hardware.pid)
    if strategy.in_swap or not strategy.pauses:
        _check_swap(hardware, cap, guest.memory() if guest else Memory(hardware.memory_bytes, 0))
    return ParkRecord(
        secrets.token_hex(8),
        settings.strategy,
        hardware,
        choice.plan if choice else NO_PLAN,
        gateways=choice.gateways if choice else (),
        copy_obstacle=choice.copy_obstacle if choice else "",
        cap=cap,
        cpu_weight=CpuWeight.of(hardware.pid),
        awake_bytes=(awake_bytes := cap.own_bytes()),
        swapped_bytes=max(procfs.swapped_bytes(hardware.pid), _file_bytes(hardware) - awake_bytes),
        others_swapped_bytes=_others_swapped_bytes(hardware, host.journal.history(vm.uuid)),
        boot_id=procfs.boot_id(),
        guest=guest.kind if guest else BareGuest.kind,
    )


def _file_bytes(hardware: Hardware) -> int:
    """Of the file that its RAM is mapped from, if there is one."""
    with contextlib.suppress(OSError):
        if (area := ram_area(hardware.pid, hardware.memory_bytes)) and area.inode:
            return os.stat(area.file_in(hardware.pid)).st_blocks * 512
    return 0


def _others_swapped_bytes(hardware: Hardware, history: History) -> int:
    """What the kernel had swapped out by itself when this QEMU was first parked."""
    swapped_bytes = procfs.swapped_bytes(hardware.pid)
    was_parked = history.parked_pid == hardware.pid or (history.wakes and not history.parked_pid)
    return min(swapped_bytes, history.others_swapped_bytes) if was_parked else swapped_bytes


def _check_pause(host: Host, vm: Vm, hardware: Hardware, settings: VmSettings) -> tuple[Guest, Choice]:
    strategy = STRATEGIES[settings.strategy]
    if obstacle := hardware.network_obstacle or hardware.pause_obstacle:
        raise Refused(obstacle)
    if vm.has_viewer():
        raise NotNow(
            "a VNC or SPICE viewer is open, and a paused VM would drop its input; close it, or use --strategy squeeze"
        )
    if strategy.ends_qemu:
        check_disk(hardware, host.diversions(hardware))
    else:
        for diversion in host.diversions(hardware):
            diversion.check(tap_will_vanish=False)

    guest = _ready_guest(vm, hardware)
    inventory, site = guest.inventory(), host.sites.ranked(settings.sink_servers)[0][0]
    if inventory.inhibitors:
        raise NotNow(f"the guest inhibits parking: {'; '.join(inventory.inhibitors[:3])}")
    return guest, choose_for(guest, inventory, settings, site)


def check_disk(hardware: Hardware, diversions: Iterable[Diversion]) -> None:
    if hardware.save_obstacle:
        raise Refused(f"it cannot be saved to disk, as {hardware.save_obstacle}; use --strategy swap")
    for diversion in diversions:
        diversion.check(tap_will_vanish=True)


def _ready_guest(vm: Vm, hardware: Hardware) -> Guest:
    guest = vm.guest(hardware, afresh=True)
    try:
        guest.check()
    except Refused:
        if (other := vm.guest(hardware)).kind == guest.kind:
            raise
        (guest := other).check()  # Its agent has just turned out to be silent.
    return guest


def _check_swap(hardware: Hardware, cap: Cap, memory: Memory) -> None:
    needed = balloon.bytes_to_swap(hardware, memory) + _SWAP_MARGIN_BYTES
    if obstacle := cap.swap_obstacle(needed):
        raise Refused(obstacle)
    if (free := procfs.meminfo_bytes("SwapFree")) < needed:
        raise Refused(
            f"the host has {free // MIB} MiB of free swap, and the VM needs {needed // MIB} MiB; "
            "add swap with mkswap and swapon, or use --strategy disk"
        )
