"""One attempt to take a group of gateways into the sink, up to the guest's part of the hand-over."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from seamless.config.settings import VmSettings
from seamless.network.gate import Gate
from seamless.network.plan import flow_of
from seamless.orchestrator.guest.guest import Guest
from seamless.orchestrator.sinks.restoring import Restoring
from seamless.orchestrator.sinks.sites import Site
from seamless.orchestrator.store.records import CopyGroup
from seamless.protocol.errors import BadMessage, Refused, SeamlessError
from seamless.protocol.guest import CatchUp, Checkpoint, Draft
from seamless.protocol.patience import STRETCH
from seamless.protocol.state import Snapshot, SocketState, Update
from seamless.service import faults
from seamless.service.workers import Workers
from seamless.sink.container import Sink
from seamless.sink.host import Restoration

_GRACE_SECONDS = 3  # beyond a deadline, for the answer to arrive
_DUMP_GRACE_SECONDS = 8  # The first release's agent waits for a `criu dump` that it has called off.
_DRAFT_SECONDS = 20  # to take one, and again to restore it


class Outdated(SeamlessError):
    """The originals have changed more since their draft than an update can say."""


@contextlib.contextmanager
def _refusal_outdates() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Outdated(str(error)) from None


class Copying:
    def __init__(
        self, group: CopyGroup, site: Site, gate: Gate, guest: Guest, settings: VmSettings, workers: Workers
    ) -> None:
        self._group, self._gate, self._guest, self._settings = group, gate, guest, settings
        self._inodes = tuple(socket.inode for socket in group.sockets)
        self._restoring = Restoring(site, functools.partial(guest.read, timeout_seconds=_DRAFT_SECONDS), workers)
        self.join = self._restoring.join

    def run(
        self, sink: Sink, inward: tuple[str, ...], as_draft: bool, proceed: Callable[[], None]
    ) -> tuple[SocketState, ...]:
        """Returns the sockets as they were frozen. If it raises, the group must be brought home."""
        group, settings, restoring = self._group, self._settings, self._restoring
        allowed = settings.hold_deadline_seconds

        def restore(snapshot: Snapshot, seconds: float) -> None:
            limits = (settings.copy_max_bytes, seconds + _GRACE_SECONDS, settings.keepalive_ports)
            restoring.start(Restoration(sink, self._guest.hardware.uuid, group.token, snapshot, inward, *limits))

        try:
            proceed()
            if as_draft:
                with _refusal_outdates():
                    draft = self._checkpoint(Draft, _DRAFT_SECONDS)
                restore(draft, _DRAFT_SECONDS)
                restoring.await_draft(_DRAFT_SECONDS * STRETCH, proceed)  # The sink itself sees a hang sooner.
                faults.point("park.drafted")
            self._gate.hold(group.token, map(flow_of, group.sockets))
            deadline = time.monotonic() + allowed
            faults.point("park.checkpoint")
            frozen = self._catch_up() if as_draft else self._checkpoint(Checkpoint, allowed)
            faults.point("park.restore")
            restoring.give(frozen) if isinstance(frozen, Update) else restore(frozen, allowed)
            if not restoring.is_done_by(deadline):
                raise SeamlessError(f"copying it took longer than hold_deadline ({allowed:g} s)")
        finally:
            restoring.call_off()
        faults.point("park.hand-over")
        self._guest.hand_over(group.token, _GRACE_SECONDS)
        return frozen.sockets

    def _checkpoint(self, kind: type[Checkpoint], seconds: float) -> Snapshot:
        group, has_heartbeats = self._group, self._settings.heartbeat_max_bytes is not None
        request = kind(group.token, group.pids, self._inodes, seconds, has_heartbeats)
        snapshot = self._guest.checkpoint(request, seconds + _DUMP_GRACE_SECONDS)
        listed, absent = (snapshot.blanks, snapshot.sockets) if kind is Draft else (snapshot.sockets, snapshot.blanks)
        if len(snapshot.processes) > len(group.pids) or absent or tuple(each.inode for each in listed) != self._inodes:
            raise BadMessage("the agent's checkpoint is of other processes or sockets than were asked for")
        return snapshot

    def _catch_up(self) -> Update:
        allowed = self._settings.hold_deadline_seconds
        with _refusal_outdates():
            update = self._guest.catch_up(CatchUp(self._group.token, allowed), allowed + _GRACE_SECONDS)
        if tuple(each.inode for each in update.sockets) != self._inodes:
            raise BadMessage("the agent's update is of other sockets than were asked for")
        return update
