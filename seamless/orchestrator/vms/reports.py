"""What `status`, `why` and `doctor` say about one VM."""

import time
from collections.abc import Callable
from dataclasses import replace

from seamless.config.settings import VmSettings
from seamless.hypervisor.machine import Machine
from seamless.linux import cgroups
from seamless.orchestrator.cycle.lifecycle import Lifecycle
from seamless.orchestrator.host import Host
from seamless.protocol.api import Explanation, Finding, VmStatus
from seamless.protocol.errors import Refused, SeamlessError


def awake_bytes(machine: Machine) -> int:
    try:
        return cgroups.charged_bytes(cgroups.memory_cgroup(machine.hardware().pid))
    except (SeamlessError, OSError):  # It has just stopped.
        return 0


def status(host: Host, lifecycle: Lifecycle, settings: VmSettings) -> VmStatus:
    cycle, history, vm = lifecycle.cycle, lifecycle.history, lifecycle.vm
    known = VmStatus(
        vm.name,
        "running",
        wakes=history.wakes,
        last_wake=history.last_wake,
        gateways=history.gateways,
        park_phases=history.park_phases,
        idle_after_seconds=settings.idle_after_seconds,
    )
    if not cycle or cycle.state == "running":
        state = vm.machine.state()
        return replace(
            known,
            state="stopped" if state == "saved" else state,
            resident_bytes=awake_bytes(vm.machine) if state in ("running", "paused") else 0,
            memory_bytes=vm.machine.memory_bytes(),
        )
    record = cycle.parking.record
    own_bytes, sink_bytes = cycle.parking.resident_bytes()
    return replace(
        known,
        state=cycle.state,
        resident_bytes=own_bytes + sink_bytes,
        gateways=record.gateways,
        memory_bytes=record.hardware.memory_bytes,
        saved_bytes=max(0, record.awake_bytes + record.swapped_bytes - own_bytes - sink_bytes),
        sink_bytes=sink_bytes,
        shared_bytes=host.sink_host.tracer.resident_bytes() + host.sink_host.files.size_bytes(),
        strategy=record.strategy,
        parked_at=record.parked_at,
        sink_server=record.sink_server or None,
    )


def explanation(lifecycle: Lifecycle, now: VmStatus, why_awake: Callable[[str], str]) -> Explanation:
    cycle = lifecycle.cycle
    if cycle and cycle.state == "waking" and cycle.parking.trigger:
        reason = cycle.parking.trigger.cause
    elif cycle and cycle.state != "running":
        reason, record = cycle.reason, cycle.parking.record
        if record.alarm_at is not None:
            reason += f"; it wakes at {time.strftime('%F %T', time.localtime(record.alarm_at))}: {record.alarm_cause}"
    elif now.state != "running":
        reason = f"it was {now.state} by something other than SEaMLESS"
    else:
        reason = f"it is kept awake for {lifecycle.kept_awake[0]}" if lifecycle.kept_awake else why_awake(now.name)
    return Explanation(now.name, now.state, reason, now.last_wake)


def findings(host: Host, lifecycle: Lifecycle, settings: VmSettings) -> list[Finding]:
    name, cycle = lifecycle.vm.name, lifecycle.cycle
    try:
        record = cycle.parking.record if cycle and cycle.state != "running" else lifecycle.check(settings)
    except Refused as error:
        cause, _, cure = str(error).partition("; ")
        return [Finding(name, "problem", cause, cure)]
    found = [Finding(name, "ok", "it can be parked: its agent, network, sink and memory are ready")]
    if not record.hardware.has_balloon:
        cost = "it has no balloon, so its free memory is written to swap too"
        found.append(Finding(f"{name} balloon", "warning", cost, "add <memballoon model='virtio'/> with `virsh edit`"))
    for server, obstacle in host.sites.ranked(settings.sink_servers)[1].items():
        cause, _, cure = obstacle.partition("; ")
        found.append(Finding(f"{name} sink server {server}", "warning", f"it is passed over: {cause}", cure))
    if record.copy_obstacle:
        cause, _, cure = record.copy_obstacle.partition("; ")
        cost = "it parks with guards only, so an application's keep-alives, such as SSH's, wake it"
        found.append(Finding(f"{name} copies", "warning", f"{cause}: {cost}", cure))
    found += (Finding(f"{name} {each.name}", "ok", f"{each.mode}: {each.reason}") for each in record.gateways)
    return found
