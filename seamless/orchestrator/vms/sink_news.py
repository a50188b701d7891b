"""Act on what the tracer reports about the copies."""

import queue
from collections.abc import Callable

from seamless.orchestrator.parking import Parking
from seamless.protocol.tracer import Notice


class SinkNews:
    def __init__(self, parkings: Callable[[], list[Parking]]) -> None:
        self._parkings = parkings
        self.orphans: queue.SimpleQueue[str] = queue.SimpleQueue()  # tokens that the tracer has, and no park

    def on_notice(self, notice: Notice) -> None:
        for parking in self._parkings():
            group = next((group for group in parking.record.groups if group.token == notice.token), None)
            if group and notice.state == "wake":
                parking.wanted.add(group.token)
                parking.wake_for("copy", notice.reason)
            elif group and notice.state == "guard":
                parking.guard(group, notice.reason)

    def on_connect(self, notices: tuple[Notice, ...]) -> None:
        tokens = {notice.token for notice in notices}
        for parking in self._parkings():
            if parking.record.sink_server:
                continue
            if any(group.live and group.token not in tokens for group in parking.record.groups):
                parking.wake_for("failure", "the tracer ended, and the copies with it")
            tokens -= {group.token for group in parking.copied}
        for token in tokens:
            self.orphans.put(token)
        for notice in notices:
            self.on_notice(notice)
