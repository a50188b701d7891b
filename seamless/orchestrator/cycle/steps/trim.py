"""Push all of the paused VM into swap, and read back what its wake will need."""

from collections.abc import Callable
from dataclasses import dataclass

from seamless.config.settings import MIB, VmSettings
from seamless.linux import procfs
from seamless.orchestrator.cycle.steps.cap import BULK_TARGET_BYTES, FLOOR_BYTES
from seamless.orchestrator.cycle.steps.step import Made, Step
from seamless.orchestrator.store.park_log import ParkLog
from seamless.protocol.errors import SeamlessError
from seamless.swap_suspend import inherited
from seamless.swap_suspend import working_set as pages

_COUNTED_PAGE_TABLE_BYTES = 4 * MIB  # towards `resident_target`; a guest of 1 GiB has less


@dataclass(frozen=True)
class Trim(Step):
    name = "trim"
    doing = "Keeping in RAM only what a wake needs"
    working_set: pages.WorkingSet
    settings: VmSettings
    log: ParkLog
    proceed: Callable[[], None]

    def do(self) -> Made:
        record = self.log.record
        if not (cap := record.cap):
            return None
        pid = record.hardware.pid
        touched = pages.mapped_pages(pid)
        cap.squeeze(FLOOR_BYTES, self.proceed)
        if (kept_bytes := cap.charged_bytes()) > max(BULK_TARGET_BYTES, record.awake_bytes // 2):
            raise SeamlessError(f"{kept_bytes // MIB} MiB of its memory would not go into swap; add swap to the host")
        if record.hardware.shares_ram and not record.trimmed_bytes:
            inherited.page_out(pid, record.hardware.memory_bytes, self.proceed)
        # They cannot be swapped, and those of a large guest would leave no room for the pages that it wakes with.
        table_bytes = _page_table_bytes(pid) + cap.nested_table_bytes()
        most_bytes = self.settings.resident_target_bytes + max(0, table_bytes - _COUNTED_PAGE_TABLE_BYTES)
        self.working_set.keep(pid, touched, lambda: cap.charged_bytes() + MIB < most_bytes)
        return {"trimmed_bytes": cap.charged_bytes()}


def _page_table_bytes(pid: int) -> int:
    try:
        return procfs.size_bytes(procfs.fields(f"/proc/{pid}/status")["VmPTE"])
    except (OSError, KeyError):  # The VM has ended.
        return 0
