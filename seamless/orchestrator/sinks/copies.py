"""The groups of gateways of one park, on their way into the sink and on their way home."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from seamless.config.settings import VmSettings
from seamless.network.gate import Gate
from seamless.network.plan import Rules, flow_of
from seamless.orchestrator.guest.guest import Capability, Guest
from seamless.orchestrator.sinks.choose import Choice, choose
from seamless.orchestrator.sinks.copying import Copying, Outdated
from seamless.orchestrator.sinks.sites import Site
from seamless.orchestrator.sinks.vm_sink import VmSink
from seamless.orchestrator.store.park_log import ParkLog
from seamless.orchestrator.store.records import CopyGroup
from seamless.protocol import tracer
from seamless.protocol.caller import NoAnswer
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.guest import Done
from seamless.protocol.inventory import Inventory
from seamless.protocol.patience import Patience
from seamless.protocol.state import Delta, MappedFile, SocketDelta
from seamless.service import faults
from seamless.service.workers import Workers
from seamless.sink.container import Sink

_DRAFTS = 2  # that a group may outdate before it is checkpointed in one freeze
_GRAFT_SECONDS = 5.0
_GRAFT_PATIENCE = 6  # times that, in all. An agent that was killed needs some of it to start again.
_GRAFT_BYTES_PER_SECOND = 2 << 20
_NOTHING = tracer.Exported(Delta(), ())


def choose_for(
    guest: Guest, inventory: Inventory, settings: VmSettings, site: Site, obstacle: str | None = None
) -> Choice:
    """`obstacle` is why there is no sink. Unless that is known, the site is asked, if any gateway wants a copy."""
    choice = choose(inventory, guest.hardware.nics, settings, site.cpu_flags(), bool(site.server))
    if choice.groups and obstacle is None:
        try:
            site.check()
        except Refused as error:
            obstacle = f"no stand-in copy can be made: {error}"
    if choice.groups and obstacle:
        guards = (
            replace(each, mode="guard", reason=obstacle) if each.mode == "copy" else each for each in choice.gateways
        )
        choice = replace(choice, groups=(), gateways=tuple(guards), copy_obstacle=obstacle)
    return replace(choice, plan=replace(choice.plan, is_blind=Capability.INSIGHT not in guest.can))


class Copies:
    def __init__(
        self, log: ParkLog, sink: VmSink, gate: Gate, guest: Guest, settings: VmSettings, workers: Workers
    ) -> None:
        self._log, self._sink, self._gate, self._guest, self._settings = log, sink, gate, guest, settings
        self._workers = workers
        self.begun = list(log.record.groups)  # all that the tracer may have
        self.wanted: set[str] = set()  # the tokens of those that asked for the wake
        self._exports: dict[str, tracer.Exported] = {}
        self._exporting: dict[str, threading.Lock] = {}

    def choose(self, inventory: Inventory, obstacle: str | None = None) -> Choice:
        choice = choose_for(self._guest, inventory, self._settings, self._sink.site, obstacle)
        self._log.update(plan=choice.plan, gateways=choice.gateways)
        candidates = (flow_of(socket) for group in choice.groups for socket in group.sockets)
        self._gate.expect(Rules(choice.plan, self._settings.ignore_sources, self._settings.wake_sources), candidates)
        return choice

    def send_file(self, file: MappedFile, deadline: float) -> None:
        def read(source: str, offset: int, length: int) -> bytes:
            return self._guest.read(source, offset, length, max(0.01, deadline - time.monotonic()))

        self._sink.site.send_file(self._guest.hardware.uuid, file, read)

    def copy_out(self, sink: Sink, group: CopyGroup, choice: Choice, proceed: Callable[[], None]) -> None:
        """Checkpoint, restore and hand over. If that fails, the originals run on as guards."""
        self.begun.append(group)
        drafts = _DRAFTS if choice.makes_drafts and self._sink.site.takes_drafts() else 0
        for attempt in range(drafts + 1):
            self._log.update(groups=(*self._log.record.groups, group))
            copying = Copying(group, self._sink.site, self._gate, self._guest, self._settings, self._workers)
            try:
                states = copying.run(sink, choice.inward_networks, attempt < drafts, proceed)
                break
            except (SeamlessError, OSError) as error:
                self.bring_home(group)
                copying.join()
                if not isinstance(error, Outdated):
                    self._log.note_guarded(group, str(error))
                    self.discard(group)
                    return
        live = replace(group, live=True)
        self._log.update(groups=tuple(live if each is group else each for each in self._log.record.groups))
        self._sink.site.ask_tracer(tracer.Start(group.token), Done)
        self._gate.hand_over(
            group.token,
            {flow_of(each): state.tcp for each, state in zip(group.sockets, states, strict=True) if state.tcp},
        )
        faults.point("park.handed-over")

    def away(self) -> list[CopyGroup]:
        """The groups that have yet to come home. Those that a client is waiting for are first."""
        return sorted(self._log.record.groups, key=lambda group: group.token not in self.wanted)

    def export(self, group: CopyGroup) -> tracer.Exported:
        """Stop the copies for good, once. If they are lost, the connections that they moved are aborted."""
        if not group.live:
            return _NOTHING
        with self._exporting.setdefault(group.token, threading.Lock()):
            if group.token not in self._exports:
                self._exports[group.token] = self._export(group)
            return self._exports[group.token]

    def _export(self, group: CopyGroup) -> tracer.Exported:
        try:
            faults.point("wake.export")
            if any(socket.protocol == "udp" for socket in group.sockets):  # Nobody would send a datagram again.
                for wire in list(self._sink.wires.values()):
                    wire.flush()
            return self._sink.site.ask_tracer(tracer.Export(group.token), tracer.Exported)
        except SeamlessError as error:
            return tracer.Exported(self._reset(group, str(error), everything=False), ())

    def bring_home(self, group: CopyGroup) -> None:
        """Graft, thaw and release. After the hand-over this only rolls forward, so it can be repeated."""
        faults.point("wake.graft")
        if not self._guest.is_there():
            self.abandon(group, "the VM was stopped or reset while it was parked")
            return
        exported = self.export(group)
        try:
            self._graft(group.token, exported.delta)
        except NoAnswer as error:
            self._reset(group, f"{error}; it lets its server processes go on once it runs again", everything=group.live)
        except SeamlessError as error:
            self._log.note_loss(f"{group.name} could not take over from its stand-in copy: {error}")
        faults.point("wake.grafted")
        self._release(group, exported)

    def _graft(self, token: str, delta: Delta) -> None:
        seconds = _GRAFT_SECONDS + sum(len(each.pages) for each in delta.processes) / _GRAFT_BYTES_PER_SECOND
        patience = Patience(seconds * _GRAFT_PATIENCE, self._guest.deserves_time)
        while True:
            try:
                return self._guest.graft(token, delta, seconds)
            except NoAnswer:
                if not patience.next_wait_seconds() or not self._guest.is_there():
                    raise
                time.sleep(0.2)

    def abandon(self, group: CopyGroup, cause: str) -> None:
        """Give its ports back to the guest with no graft, and tell its peers that their connections are gone."""
        self._reset(group, cause, everything=True)
        self._release(group, _NOTHING)

    def _release(self, group: CopyGroup, exported: tracer.Exported) -> None:
        self._gate.release(group.token, exported.unread)
        self._log.note(groups=tuple(each for each in self._log.record.groups if each.token != group.token))

    def _reset(self, group: CopyGroup, cause: str, everything: bool) -> Delta:
        seen, changes, lost = self._gate.conversations, [], []
        for socket in (each for each in group.sockets if each.protocol == "tcp"):
            flow = flow_of(socket)
            if everything or flow in seen.moved:
                seen.reset(flow)
                changes.append(SocketDelta(socket.inode))
                lost.append(f"{flow.peer} port {flow.peer_port}")
            elif (timestamp := seen.timestamp(flow)) is not None:
                changes.append(SocketDelta(socket.inode, timestamp=timestamp))
        if lost:
            self._log.note_loss(f"{group.name}'s connections with {', '.join(lost)} were reset: {cause}")
        return Delta(sockets=tuple(changes))

    def discard(self, group: CopyGroup) -> None:
        with contextlib.suppress(SeamlessError):  # A tracer that has ended has taken its copies with it.
            self._sink.site.ask_tracer(tracer.Discard(group.token), Done)
