"""One group of gateways on its way into the sink, and on its way home."""

import contextlib
import dataclasses
import time

from seamless.network.plan import flow_of
from seamless.orchestrator.parking import Parking
from seamless.orchestrator.store.records import CopyGroup
from seamless.protocol import guest, tracer
from seamless.protocol.caller import NoAnswer
from seamless.protocol.errors import BadMessage, SeamlessError
from seamless.protocol.state import Delta, MappedFile, Snapshot, SocketDelta
from seamless.service import faults
from seamless.sink.container import Sink
from seamless.sink.host import Restoration

_GRACE_SECONDS = 3  # beyond a deadline, for the answer to arrive
_GRAFT_SECONDS = 5.0
_GRAFT_PATIENCE = 6  # times that, in all. An agent that was killed needs some of it to start again.
_GRAFT_BYTES_PER_SECOND = 2 << 20
NOTHING = tracer.Exported(Delta(), ())


def _read(parking: Parking, source: str, offset: int, length: int, timeout_seconds: float) -> bytes:
    return parking.agent.ask(guest.Read(source, offset, length), guest.Chunk, timeout_seconds).data


def send_file(parking: Parking, file: MappedFile, deadline: float) -> None:
    def read(source: str, offset: int, length: int) -> bytes:
        return _read(parking, source, offset, length, max(0.01, deadline - time.monotonic()))

    parking.site.send_file(parking.record.hardware.uuid, file, read)


def copy_out(parking: Parking, sink: Sink, group: CopyGroup, inward_networks: tuple[str, ...]) -> None:
    """Checkpoint, restore and hand over. If that fails, the originals run on as guards."""
    parking.update(groups=(*parking.record.groups, group))
    parking.copied.append(group)
    parking.gate.hold(group.token, map(flow_of, group.sockets))
    try:
        _restore(parking, sink, group, inward_networks)
        faults.point("park.hand-over")
        parking.agent.tell(guest.HandOver(group.token), _GRACE_SECONDS)
    except (SeamlessError, OSError) as error:
        parking.guard(group, str(error))
        bring_home(parking, group, NOTHING)
        discard(parking, group)
        return
    live = dataclasses.replace(group, live=True)
    parking.update(groups=tuple(live if each is group else each for each in parking.record.groups))
    parking.site.ask_tracer(tracer.Start(group.token), guest.Done)
    parking.gate.hand_over(group.token)
    faults.point("park.handed-over")


def _restore(parking: Parking, sink: Sink, group: CopyGroup, inward_networks: tuple[str, ...]) -> None:
    allowed = parking.settings.hold_deadline_seconds
    deadline, inodes = time.monotonic() + allowed, tuple(socket.inode for socket in group.sockets)
    faults.point("park.checkpoint")
    request = guest.Checkpoint(
        group.token, group.pids, inodes, allowed, parking.settings.heartbeat_max_bytes is not None
    )
    snapshot = parking.agent.ask(request, Snapshot, allowed + guest.CRIU_GRACE_SECONDS + _GRACE_SECONDS)
    if len(snapshot.processes) > len(group.pids) or [state.inode for state in snapshot.sockets] != list(inodes):
        raise BadMessage("the agent's checkpoint is of other processes or sockets than were asked for")

    def read(source: str, offset: int, length: int) -> bytes:
        if time.monotonic() > deadline:
            raise SeamlessError(f"its checkpoint took longer than hold_deadline ({allowed:g} s)")
        return _read(parking, source, offset, length, _GRACE_SECONDS)

    faults.point("park.restore")
    uuid, seconds = parking.record.hardware.uuid, deadline + _GRACE_SECONDS - time.monotonic()
    job = Restoration(sink, uuid, group.token, snapshot, inward_networks, parking.settings.copy_max_bytes, seconds)
    parking.site.restore(job, read)


def export(parking: Parking, group: CopyGroup) -> tracer.Exported:
    """Never raises. If the copies are lost, the connections that they moved are aborted."""
    if not group.live:
        return NOTHING
    try:
        faults.point("wake.export")
        if any(socket.protocol == "udp" for socket in group.sockets):  # Nobody would send a datagram again.
            for wire in list(parking.wires.values()):
                wire.flush()
        return parking.site.ask_tracer(tracer.Export(group.token), tracer.Exported)
    except SeamlessError as error:
        return tracer.Exported(abandon(parking, group, str(error)), ())


def abandon(parking: Parking, group: CopyGroup, cause: str, everything: bool = False) -> Delta:
    seen, changes, lost = parking.gate.conversations, [], []
    for socket in group.sockets:
        flow = flow_of(socket)
        if socket.protocol != "tcp":
            continue
        if everything or flow in seen.moved:
            seen.reset(flow)
            changes.append(SocketDelta(socket.inode))
            lost.append(f"{flow.peer} port {flow.peer_port}")
        elif (timestamp := seen.timestamp(flow)) is not None:
            changes.append(SocketDelta(socket.inode, timestamp=timestamp))
    if lost:
        parking.event("connections_lost", f"{group.name}'s connections with {', '.join(lost)} were reset: {cause}")
    return Delta(sockets=tuple(changes))


def bring_home(parking: Parking, group: CopyGroup, exported: tracer.Exported) -> None:
    """Graft, thaw and release. After the hand-over this only rolls forward, so an unanswered graft is sent again."""
    request = guest.Graft(group.token, exported.delta)
    patience = _GRAFT_SECONDS + sum(len(each.pages) for each in exported.delta.processes) / _GRAFT_BYTES_PER_SECOND
    deadline = time.monotonic() + patience * _GRAFT_PATIENCE
    while True:
        try:
            parking.agent.tell(request, patience)
        except NoAnswer as error:
            if time.monotonic() < deadline and parking.agent_is_there():
                time.sleep(0.2)
                continue
            abandon(parking, group, f"{error}; it thaws its gateways once it runs again", everything=group.live)
        except SeamlessError as error:
            parking.event("connections_lost", f"the graft of {group.name} failed: {error}")
        break
    with contextlib.suppress(SeamlessError):
        faults.point("wake.grafted")
    parking.gate.release(group.token, exported.unread)
    parking.note(groups=tuple(each for each in parking.record.groups if each.token != group.token))


def discard(parking: Parking, group: CopyGroup) -> None:
    with contextlib.suppress(SeamlessError):  # A tracer that has ended has taken its copies with it.
        parking.site.ask_tracer(tracer.Discard(group.token), guest.Done)
