"""What `status`, `why` and `doctor` say about one VM."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from seamless.config.doubts import unknown_owners
from seamless.config.settings import VmSettings
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.guest.caveats import caveats
from seamless.orchestrator.sinks.placing import Sites
from seamless.orchestrator.store.journal import Journal
from seamless.orchestrator.store.records import ParkRecord
from seamless.orchestrator.vms.policies import Policies
from seamless.orchestrator.vms.registry import Entry
from seamless.protocol.api import Explanation, Finding, VmStatus
from seamless.protocol.errors import Refused


@dataclass(frozen=True)
class Reports:
    journal: Journal
    policies: Policies
    sites: Sites
    shared_bytes: Callable[[], int]
    why_awake: Callable[[str], str]
    advice: Callable[[str], tuple[str, ...]]

    def status(self, entry: Entry) -> VmStatus:
        cycle, history = entry.lifecycle.cycle, self.journal.history(entry.vm.uuid)
        settings = self.policies.settings(entry.vm)
        guest = cycle.log.record.guest if cycle and cycle.strategy.pauses else history.guest
        known = VmStatus(
            entry.vm.name,
            entry.state,
            wakes=history.wakes,
            last_wake=history.last_wake,
            gateways=history.gateways,
            park_phases=history.park_phases,
            idle_after_seconds=settings.idle_after_seconds,
            guest=guest,
            caveats=caveats(entry.vm.name, guest, settings, history.clock_lag_seconds),
            problem=cycle.course.problem if cycle else "",
            outdated=entry.is_outdated(),
            observed=settings.observe_only,
            obstacle=entry.obstacle(settings),
        )
        if not cycle or not cycle.course.is_away:
            return replace(known, resident_bytes=entry.awake_bytes(), memory_bytes=entry.memory_bytes())
        record = cycle.log.record
        own_bytes, sink_bytes = cycle.resident_bytes()
        return replace(
            known,
            resident_bytes=own_bytes + sink_bytes,
            gateways=record.gateways,
            memory_bytes=record.hardware.memory_bytes,
            saved_bytes=cycle.saved_bytes(),
            freed_bytes=cycle.freed_bytes(),
            sink_bytes=sink_bytes,
            shared_bytes=self.shared_bytes(),
            strategy=record.strategy,
            parked_at=record.parked_at,
            sink_server=record.sink_server or None,
        )

    def as_planned(self, entry: Entry, record: ParkRecord, settings: VmSettings) -> VmStatus:
        guest = record.guest if settings.strategy != "squeeze" else ""
        told = caveats(entry.vm.name, guest, settings, self.journal.history(entry.vm.uuid).clock_lag_seconds)
        return replace(self.status(entry), gateways=record.gateways, guest=guest, caveats=told)

    def explanation(self, entry: Entry) -> Explanation:
        now, cycle, holds = self.status(entry), entry.lifecycle.away, entry.lifecycle.holds()
        if now.problem:
            reason = now.problem
        elif cycle and cycle.course.state is State.WAKING and cycle.triggers.first:
            reason = f"{cycle.triggers.first.cause}; the daemon is {cycle.course.doing}"
        elif cycle and cycle.course.state is State.PARKING:
            reason = f"{cycle.reason}; the daemon is {cycle.course.doing}"
        elif cycle:
            reason, record = cycle.reason, cycle.log.record
            if reason.startswith("idle for") and record.parked_at:
                reason = f"at {time.strftime('%F %T', time.localtime(record.parked_at))} it had been {reason}"
            if not cycle.strategy.pauses:
                reason = f"it is squeezed, and runs on; {reason}"
            elif record.alarm_at is not None:
                reason += (
                    f"; it wakes at {time.strftime('%F %T', time.localtime(record.alarm_at))}: {record.alarm_cause}"
                )
        elif now.state != "running":
            reason = f"it was {now.state} by something other than SEaMLESS"
        else:
            reason = f"it is kept awake for {holds[0]}" if holds else self.why_awake(now.name)
        if (cycle.is_squeezed if cycle else now.state == "running") and (note := self.policies.overdue_note(entry.vm)):
            reason += f"; {note}"
        return Explanation(now.name, now.state, reason, now.last_wake, self.advice(now.name))

    def findings(self, entry: Entry) -> list[Finding]:
        name, cycle, settings = entry.vm.name, entry.lifecycle.cycle, self.policies.settings(entry.vm)
        try:
            if cycle and cycle.course.is_stuck:
                raise Refused(cycle.course.problem)
            record = cycle.log.record if cycle and cycle.course.is_away else entry.lifecycle.check(settings)
        except Refused as error:
            cause, _, cure = str(error).partition("; ")
            return [Finding(name, "problem", cause, cure)]
        found = [Finding(name, "ok", "it can be parked: its network and memory are ready")]
        for caveat in self.as_planned(entry, record, settings).caveats:
            found.append(Finding(f"{name} guest", "warning", *caveat.split("; ", 1)))
        if not (record.hardware.has_balloon and record.hardware.balloon_gives_way):
            cost = "it has no balloon that gives way when the guest needs memory, so its free memory is swapped too"
            cure = "give it <memballoon model='virtio' autodeflate='on'/> with `virsh edit`, and start it again"
            found.append(Finding(f"{name} balloon", "warning", cost, cure))
        found += unknown_owners(settings.owners)
        if obstacle := record.hardware.save_obstacle:
            cost = f"it cannot be saved to disk, as {obstacle}, and so the host's shutdown needs room to wake it"
            found.append(Finding(f"{name} saving", "warning", cost, "keep memory free for it, or do not park it"))
        if (outdated := record.hardware.is_outdated()) or not (record.hardware.shares_ram or obstacle):
            found.append(_upgrade_finding(name, outdated, record.hardware.shares_ram))
        for server, obstacle in self.sites.ranked(settings.sink_servers)[1].items():
            cause, _, cure = obstacle.partition("; ")
            found.append(Finding(f"{name} sink server {server}", "warning", f"it is passed over: {cause}", cure))
        if record.copy_obstacle and not record.plan.is_blind:
            cause, _, cure = record.copy_obstacle.partition("; ")
            cost = "nothing answers for its servers while it is parked, so it runs briefly for each keep-alive"
            found.append(Finding(f"{name} copies", "warning", f"{cause}: {cost}", cure))
        found += (Finding(f"{name} {each.name}", "ok", f"{each.mode}: {each.reason}") for each in record.gateways)
        return found


def _upgrade_finding(name: str, is_outdated: bool, shares_ram: bool) -> Finding:
    if is_outdated:
        cure = f"run `seamless upgrade {name}{'' if shares_ram else ' --prepare --copy'}`"
        return Finding(f"{name} QEMU", "warning", "its program has been replaced since it started", cure)
    offer = f"an upgrade would copy its RAM, unless it is started after `seamless upgrade {name} --prepare`"
    return Finding(f"{name} QEMU", "ok", offer)
