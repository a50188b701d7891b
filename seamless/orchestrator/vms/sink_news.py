"""Act on what the tracer reports about the copies."""

import queue
from collections.abc import Callable

from seamless.orchestrator.cycle.cycle import Cycle
from seamless.protocol.tracer import Notice


class SinkNews:
    def __init__(self, cycles: Callable[[], list[Cycle]]) -> None:
        self._cycles = cycles
        self.orphans: queue.SimpleQueue[str] = queue.SimpleQueue()  # tokens that the tracer has, and no park

    def on_notice(self, notice: Notice) -> None:
        for cycle in self._cycles():
            group = next((group for group in cycle.log.record.groups if group.token == notice.token), None)
            if group and notice.needs_time:
                cycle.log.note_guarded(group, notice.reason)
                cycle.remember()  # So that `status` says why the VM is awake.
                cycle.triggers.wake_for("copy", f"the timers of {group.name}")
            elif group and notice.state == "wake":
                cycle.copies.wanted.add(group.token)
                cycle.triggers.wake_for("copy", notice.reason)
            elif group and notice.state == "guard":
                cycle.log.note_guarded(group, notice.reason)

    def on_connect(self, notices: tuple[Notice, ...]) -> None:
        tokens = {notice.token for notice in notices}
        for cycle in (each for each in self._cycles() if not each.log.record.sink_server):
            if any(group.live and group.token not in tokens for group in cycle.log.record.groups):
                cycle.triggers.wake_for("failure", "the supervisor of the copies ended, and the copies with it")
            tokens -= {group.token for group in cycle.copies.begun}
        for token in tokens:
            self.orphans.put(token)
        for notice in notices:
            self.on_notice(notice)
