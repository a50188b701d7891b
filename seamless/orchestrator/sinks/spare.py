"""The sink of a VM's last park, kept for the next while the VM is awake for no use."""

import math
import time
from collections.abc import Sequence

from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.inventory import Interface
from seamless.sink.container import Sink

_FRESH_SECONDS = 300
# Each copy leaves a zombie in its sink, and uses up process numbers.
_MOST_PARKS, _MOST_COPIES = 20, 8


class Spare:
    """One for each VM."""

    def __init__(self) -> None:
        self._record: ParkRecord | None = None
        self._woke_at = -math.inf
        self.rest_since: float | None = None  # of the last park
        self._parks = self._limit_bytes = 0

    @property
    def is_expected(self) -> bool:
        """Whether the VM has lately woken for something after which it parks again."""
        return time.monotonic() - self._woke_at < _FRESH_SECONDS

    @property
    def record(self) -> ParkRecord | None:
        """Of the park whose sink is kept. The next one takes its token, which names the sink."""
        return self._record if self.is_expected else None

    def expect(self, rest_since: float | None) -> None:
        self._woke_at, self.rest_since = time.monotonic(), rest_since

    def keep(self, record: ParkRecord) -> bool:
        """False if the sink is to be removed."""
        copies = sum(len(each.pids) for each in record.gateways if each.mode == "copy")
        is_worn = self._parks >= _MOST_PARKS or copies > _MOST_COPIES
        if is_kept := bool(self.is_expected and record.sink and not record.sink_server and not is_worn):
            self._record = record
        return is_kept

    def take(self, name: str, interfaces: Sequence[Interface], limit_bytes: int) -> Sink | None:
        """The kept sink, if it has this name and still fits."""
        record, self._record = self._record, None
        sink = record.sink if record and record.sink_name == name and record.interfaces == interfaces else None
        if sink and sink.is_alive() and limit_bytes == self._limit_bytes:
            self._parks += 1
            return sink
        self._parks, self._limit_bytes = 1, limit_bytes
        return None

    def drop(self) -> ParkRecord | None:
        """Returns the park whose sink is now to be removed."""
        record, self._record, self._woke_at = self._record, None, -math.inf
        return record
