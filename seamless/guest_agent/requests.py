"""What the agent does for each of the daemon's requests."""

from __future__ import annotations

import gc
import os
import time
from typing import Any, Callable

from seamless.guest_agent import clocksource, graft, groups, hooks, readiness, rehearsal, schedule, socket_table
from seamless.guest_agent.checkpoint import Checkpointing
from seamless.guest_agent.discovery import discover
from seamless.guest_agent.emulation import fixed_addresses
from seamless.guest_agent.fs_freeze import frozen_filesystems
from seamless.guest_agent.head_start import HeadStart
from seamless.guest_agent.park_history import Recorder
from seamless.guest_agent.priority import AGENT_PRIORITY, hurry, relax
from seamless.guest_agent.probing import probe_peers
from seamless.guest_agent.usage import inhibitors, measure_usage
from seamless.guest_agent.whereabouts import identify
from seamless.linux import procfs
from seamless.protocol import guest, idle
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.guest import done
from seamless.protocol.inventory import Inventory
from seamless.protocol.release import VERSION
from seamless.protocol.state import Delta, Update

_MOST_LEAD_NS = 5 * 10**9


class Requests:
    def __init__(self, keep_clock: bool) -> None:
        self._keep_clock = keep_clock
        self.head_start = HeadStart()
        self._recorder = Recorder()
        self._finished = False
        self._checkpoint: Checkpointing | None = None
        self._keepalives: tuple[guest.Keepalive, ...] = ()
        self._lent = ""
        self._gateways: tuple[int, ...] = ()
        self._listening: frozenset[int] = frozenset()

    def handlers(self) -> dict[type, Callable[[Any], object]]:
        return {
            guest.SetClock: done(self._set_clock),
            guest.Graft: done(lambda request: graft.graft(request.token, request.delta)),
            guest.Hello: lambda _: guest.Greeting(guest.AGENT_PROTOCOL, VERSION),
            guest.Discover: self._discover,
            guest.BeforePark: done(self._before_park),
            guest.GetMemory: lambda _: guest.Memory(*map(procfs.meminfo_bytes, ("MemTotal", "MemFree"))),
            guest.Read: _read,
            guest.WarmUp: lambda _: guest.Done(),
            guest.Checkpoint: lambda request: self._begin(request).whole(),
            guest.Draft: lambda request: self._begin(request).draft(),
            guest.CatchUp: self._catch_up,
            guest.HandOver: done(_hand_over),
            guest.ProbePeers: done(self._probe_peers),
            guest.PrepareRehearsal: _prepare_rehearsal,
            guest.Rehearse: done(self._rehearse),
            guest.Confirm: self._confirm,
            guest.Finish: done(self._finish),
            idle.GetUsage: lambda request: measure_usage(request.ignore),
            idle.GetSchedule: _schedule,
            idle.Identify: identify,
            idle.StartUpdates: done(lambda _: schedule.start_updates()),
        }

    def _set_clock(self, request: guest.SetClock) -> None:
        # A guest that was hardly paused would go back by the time that the request took to come.
        if not self._keep_clock and not 0 <= time.time_ns() - request.unix_ns < _MOST_LEAD_NS:
            time.clock_settime_ns(time.CLOCK_REALTIME, request.unix_ns)
        self.head_start.renew()
        self._recorder.note_resumed()

    def _discover(self, _: guest.Discover) -> Inventory:
        with fixed_addresses():
            inventory = discover()
        self._gateways = tuple(process.pid for process in inventory.processes if process.pid != 1)
        self._listening = frozenset(found.local.port for found in inventory.sockets if found.state == "listening")
        return inventory

    def _before_park(self, request: guest.BeforePark) -> None:
        self._finished, self._lent = False, ""
        self._recorder.begin()
        graft.finish()  # A snapshot that was taken during an earlier park brings its frozen originals back.
        try:
            hooks.before_park()
        except Refused as refusal:
            self._recorder.note_objection(str(refusal))
            raise
        if request.tsc_runs_on:
            clocksource.leave_tsc()

    def _begin(self, request: guest.Checkpoint) -> Checkpointing:
        self._end_checkpoint()
        self._checkpoint = Checkpointing(request)
        return self._checkpoint

    def _catch_up(self, request: guest.CatchUp) -> Update:
        if not self._checkpoint or self._checkpoint.token != request.token:
            raise Refused("the agent was restarted while it was being copied")
        return self._checkpoint.catch_up(request.deadline_seconds)

    def _end_checkpoint(self) -> None:
        """Later than could be, when no client waits for it."""
        if self._checkpoint:
            self._checkpoint.remove_images()
        self._checkpoint = None

    def _probe_peers(self, _: guest.ProbePeers) -> None:
        self._end_checkpoint()
        self._lent = _lent_socket()
        self._keepalives = probe_peers(_frozen_inodes())

    def _rehearse(self, _: guest.Rehearse) -> None:
        relax()
        rehearsal.rehearse(self._gateways)

    def _confirm(self, _: guest.Confirm) -> guest.Confirmation:
        confirmation = guest.Confirmation(self._lent or self._activity(), self._keepalives)
        self._recorder.note_objection(confirmation.activity)
        hurry(AGENT_PRIORITY)
        if not (confirmation.activity or self._keep_clock):
            self.head_start.give(self._gateways)
        return confirmation

    def _finish(self, request: guest.Finish) -> None:
        self.head_start.end()
        relax()
        self._end_checkpoint()
        graft.finish()
        groups.forget_decoded()
        gc.collect()  # Whatever outlives its park fragments the heap, which then grows with each one.
        clocksource.return_to_tsc()
        if not self._finished:  # The daemon repeats a request whose answer is late.
            self._finished = True
            hooks.after_wake()
            schedule.catch_up(request.slept_seconds, request.for_work)
            self._recorder.finish(request.slept_seconds)

    def _activity(self) -> str:
        for group in groups.frozen_groups():
            copied = [*(connection.inode for connection in group.connections), *group.stalled]
            for original in group.originals if not group.scratch else ():
                if not original.is_alive():
                    return f"the end of process {original.pid}"
                if arrived := readiness.pending(original.pid, copied) - set(group.pending):
                    return min(arrived)
        if opened := socket_table.listening_ports() - self._listening:
            return f"a new listener on port {min(opened)}"
        return next((f"the inhibitor {name!r}" for name in (*inhibitors(), *frozen_filesystems())), "")


def _schedule(_: idle.GetSchedule) -> idle.Schedule:
    with fixed_addresses():
        return schedule.read_schedule()


def _prepare_rehearsal(request: guest.PrepareRehearsal) -> Delta:
    delta = rehearsal.freeze_scratch_process(request.token)
    hurry(AGENT_PRIORITY)
    return delta


def _frozen_inodes() -> set[int]:
    return {connection.inode for group in groups.frozen_groups() for connection in group.connections}


def _lent_socket() -> str:
    """A freeze has no time to look through every process for a socket that was passed on after the draft."""
    frozen = groups.frozen_groups()
    holders, pids = socket_table.holders() if frozen else {}, {each.pid for group in frozen for each in group.originals}
    strangers = {pid for group in frozen for inode in group.reading for pid in holders.get(inode, ())} - pids
    return f"a socket that was passed to process {min(strangers)}" if strangers else ""


def _read(request: guest.Read) -> guest.Chunk:
    with open(request.source, "rb", buffering=0) as file:
        return guest.Chunk(os.pread(file.fileno(), min(request.length, guest.READ_LIMIT_BYTES), request.offset))


def _hand_over(request: guest.HandOver) -> None:
    group = groups.find(request.token)
    if not group or group.reached("thawed"):
        raise SeamlessError("the guest let it run on before its copy could take over")
    group.mark("handed-over")
