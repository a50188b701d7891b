"""What groups of processes cost while nothing is asked of them."""

import os
import time
from collections.abc import Iterable

from seamless.linux import procfs

_SECONDS = 60  # Twice the period of the daemon's sweep, and of a shim's garbage collection.


def _cpu_seconds(pids: Iterable[int]) -> float:
    fields = (procfs.text(f"/proc/{pid}/stat").rpartition(")")[2].split() for pid in pids)
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def percent_of_a_core(groups: dict[str, list[int]]) -> dict[str, float]:
    before = {name: _cpu_seconds(pids) for name, pids in groups.items()}
    time.sleep(_SECONDS)
    return {name: round((_cpu_seconds(pids) - before[name]) / _SECONDS * 100, 2) for name, pids in groups.items()}
