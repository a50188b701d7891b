"""Push the paused VM into swap, all but what its wake will need."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from seamless.config.settings import MIB, VmSettings
from seamless.linux import procfs
from seamless.linux.libc import PAGE_BYTES
from seamless.orchestrator.cycle.steps.cap import BULK_TARGET_BYTES, FLOOR_BYTES
from seamless.orchestrator.cycle.steps.step import Made, Step
from seamless.orchestrator.store.park_log import ParkLog
from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.errors import SeamlessError
from seamless.swap_suspend import inherited
from seamless.swap_suspend.working_set import WorkingSet

_COUNTED_PAGE_TABLE_BYTES = 4 * MIB  # towards `resident_target`; a guest of 1 GiB has less
_LONG_SECONDS, LONG_SHARE = 3600, 0.38


def is_long_asleep(record: ParkRecord) -> bool:
    """Its next wake is then likely to be far off too, so it keeps less. Rounds do not count as wakes."""
    return time.time() - (record.rest_since or record.parked_at or time.time()) > _LONG_SECONDS


@dataclass(frozen=True)
class Trim(Step):
    name = "trim"
    doing = "Keeping in RAM only what a wake needs"
    working_set: WorkingSet
    settings: VmSettings
    log: ParkLog
    proceed: Callable[[], None]

    def do(self) -> Made:
        record = self.log.record
        if not (cap := record.cap):
            return None
        pid = record.hardware.pid
        # They cannot be swapped, and those of a large guest would leave no room for the pages that it wakes with.
        table_bytes = _page_table_bytes(pid) + cap.nested_table_bytes()
        floor_bytes = max(FLOOR_BYTES, table_bytes + MIB)
        keeps_least = is_long_asleep(record)
        target_bytes = int(self.settings.resident_target_bytes * (LONG_SHARE if keeps_least else 1))
        most_bytes = target_bytes + max(0, table_bytes - _COUNTED_PAGE_TABLE_BYTES)

        def empty(but: Collection[int]) -> None:
            cap.squeeze_to_pages(pid, but, floor_bytes, self.proceed)
            if (kept_bytes := cap.charged_bytes()) - len(but) * PAGE_BYTES > max(
                BULK_TARGET_BYTES, record.awake_bytes // 2
            ):
                raise SeamlessError(
                    f"{kept_bytes // MIB} MiB of its memory would not go into swap; add swap to the host"
                )
            if record.hardware.shares_ram and not record.trimmed_bytes:
                inherited.page_out(pid, record.hardware.memory_bytes, self.proceed)

        def has_room(share: float) -> bool:
            return cap.charged_bytes() + MIB < most_bytes - target_bytes * (1 - share)

        most_pages = max(0, most_bytes - floor_bytes - MIB) // PAGE_BYTES
        with cap.past_zswap():
            self.working_set.keep(pid, most_pages, empty, has_room, self.proceed)
        return {"trimmed_bytes": cap.charged_bytes(), "keeps_least": keeps_least}


def _page_table_bytes(pid: int) -> int:
    try:
        return procfs.size_bytes(procfs.fields(f"/proc/{pid}/status")["VmPTE"])
    except (OSError, KeyError):  # The VM has ended.
        return 0
