"""The steps of a park that take the VM's memory away, and their undos."""

import secrets
import time
from array import array

from seamless.config.settings import MIB
from seamless.linux import procfs
from seamless.orchestrator.parking import Parking
from seamless.protocol import guest
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import Delta
from seamless.swap_suspend import balloon, working_set

# What the VM keeps until its gateways are copied, so that the checkpoint is not slowed by swapping.
_BULK_TARGET_BYTES = 192 * MIB
_FLOOR_BYTES = 4 * MIB
_COUNTED_PAGE_TABLE_BYTES = 4 * MIB  # towards `resident_target`; a guest of 1 GiB has less


def sweep(parking: Parking) -> None:
    memory = parking.agent.ask(guest.GetMemory(), guest.Memory)
    if spare_bytes := balloon.worthwhile_bytes(parking.record.hardware, memory):
        parking.update(balloon_bytes=parking.machine.balloon_bytes())
        if not balloon.move(parking.machine, parking.record.balloon_bytes - spare_bytes, parking.proceed):
            parking.event("no_balloon", "the guest's balloon does not follow, so its free memory is swapped too")
        deflate(parking)


def deflate(parking: Parking) -> None:
    if parking.record.balloon_bytes and parking.guest_is_there():
        balloon.move(parking.machine, parking.record.balloon_bytes)
        parking.note(balloon_bytes=0)


def _squeeze(parking: Parking, target_bytes: int) -> None:
    if parking.record.cap:
        parking.record.cap.squeeze(target_bytes, parking.proceed)


def push_out_bulk(parking: Parking) -> None:
    _squeeze(parking, _BULK_TARGET_BYTES)


def lift(parking: Parking) -> None:
    if parking.record.cap:
        parking.record.cap.lift()


def rehearse(parking: Parking) -> None:
    """Empty the VM, then go through a wake, so that what is mapped afterwards is what a wake touches.

    The clock is not set: what systemd does about that can wait until the client has its answer.
    """
    token = secrets.token_hex(8)
    delta = parking.agent.ask(guest.PrepareRehearsal(token), Delta)
    parking.machine.pause()
    _squeeze(parking, _FLOOR_BYTES)
    parking.machine.resume()
    for nic in parking.nics:
        own = (
            each
            for interface in parking.record.interfaces
            if interface.mac == nic.nic.mac
            for each in interface.addresses
        )
        if address := next((each.partition("/")[0] for each in own if ":" not in each), None):
            parking.gate.rehearse(nic, address)
    parking.agent.tell(guest.Graft(token, delta))
    parking.rehearsed = array("Q", working_set.mapped_pages(parking.record.hardware.pid))
    parking.agent.tell(guest.Rehearse())


def confirm(parking: Parking) -> None:
    # From here on nothing reaches the guest, so what the agent confirms stays true.
    parking.gate.sleep()
    if activity := parking.agent.ask(guest.Confirm(), guest.Confirmation).activity:
        parking.wake_for("traffic", activity[:200])
    parking.proceed()


def pause(parking: Parking) -> None:
    confirm(parking)
    parking.update(parked_at=time.time())
    parking.machine.mark(parked=True)
    parking.machine.pause()


def unmark(parking: Parking) -> None:
    if parking.guest_is_there():
        parking.machine.mark(parked=False)


def _page_table_bytes(pid: int) -> int:
    try:
        return procfs.size_bytes(procfs.fields(f"/proc/{pid}/status")["VmPTE"])
    except (OSError, KeyError):  # The VM has ended.
        return 0


def trim(parking: Parking) -> None:
    pid, cap = parking.record.hardware.pid, parking.record.cap
    touched = working_set.mapped_pages(pid)
    _squeeze(parking, _FLOOR_BYTES)
    kept_bytes = cap.charged_bytes() if cap else 0
    if kept_bytes > max(_BULK_TARGET_BYTES, parking.record.awake_bytes // 2):
        raise SeamlessError(f"{kept_bytes // MIB} MiB of its memory would not go into swap; add swap to the host")
    # They cannot be swapped, and those of a large guest would leave no room for the pages that it wakes with.
    most_bytes = parking.settings.resident_target_bytes + max(0, _page_table_bytes(pid) - _COUNTED_PAGE_TABLE_BYTES)

    def has_room() -> bool:
        return cap is not None and cap.charged_bytes() + MIB < most_bytes

    parking.vm.working_set.keep(pid, parking.rehearsed, touched, has_room)


def save(parking: Parking) -> None:
    for nic in parking.nics:
        nic.outlive_tap()
    parking.machine.save()
