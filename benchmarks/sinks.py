"""Many guests on one host, with namespaces standing in for the VMs: 100 that are watched, then 200 that are parked."""

import contextlib
import itertools
import time
from pathlib import Path
from typing import Any

from benchmarks.cpu import percent_of_a_core
from benchmarks.report import Report, Target, say
from seamless.lab import layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import Login
from seamless.linux import cgroups, procfs
from seamless.protocol.errors import SeamlessError
from seamless.sink.limits import SinkCgroups
from seamless.sink.shared_container import shim_bytes
from tests.process.host import DaemonHost
from tests.process.rootfs import stand_in_root
from tests.process.stand_in import StandIn
from tests.victims import containers, tracer_pid

_WATCHED, _PARKED, _STEP = 100, 200, 50


def _docker_and_sinks() -> dict[str, list[int]]:
    """dockerd with its containerd, and the shim with all that runs in its container."""
    parents = {}
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            parents[pid] = int(procfs.fields(f"/proc/{pid}/status")["PPid"])
    dockerd, root = (
        layout.service_pid("dockerd"),
        cgroups.hierarchies().get("memory") or cgroups.hierarchies()[cgroups.UNIFIED],
    )
    folders = Path(root, layout.CGROUP).glob(f"{'?' * 64}/**/")
    inside = [pid for folder in folders for pid in cgroups.members(folder)]
    shims = {parents[pid] for pid in inside} - set(inside)
    docker = [dockerd, *(pid for pid in parents if parents[pid] == dockerd)]
    return {"dockerd and containerd": docker, "Docker's shim": list(shims), "copies": inside}


def _container_bytes() -> int:
    return sum(SinkCgroups(pid, "").shared_bytes() + shim_bytes(pid) for pid in containers().values() if pid)


def measure(_rounds: int) -> Report:
    bring_up(0, 0, (), "bridge", say)  # Open vSwitch's user-space datapath would poll 600 ports.
    host = DaemonHost()
    host.config.write_text(host.config.read_text().replace('sample_interval = "1s"', ""))
    host.api.reload()
    vms: list[Any] = []
    logins = []
    for number in range(1, _PARKED + 1):
        station = layout.Station(f"vm{number}", 10 + number)
        vms.append(StandIn(station, stand_in_root(), "bridge", layout.BRIDGE, host.api))
        vms[-1].start_sshd()
        logins.append(Login(station.ipv4, "-oServerAliveInterval=15"))
        if number % _STEP == 0:
            say(f"{number} guests")
    for vm in vms[:_WATCHED]:
        vm.api.policy(vm.name, {"idle_after": "1h"})
    time.sleep(15)
    watching = percent_of_a_core({"daemon": [host.process.pid]})["daemon"]
    for vm in vms[:_WATCHED]:
        vm.api.policy(vm.name, {"idle_after": None})

    ours, totals_mb = {"daemon": [host.process.pid], "tracer": [tracer_pid()]}, []
    for first in range(0, _PARKED + 1, _STEP):
        for vm in vms[max(0, first - _STEP) : first]:
            vm.park()
        shared = sum(procfs.size_bytes(procfs.fields(f"/proc/{pid}/status")["RssAnon"]) for (pid,) in ours.values())
        shared += _container_bytes()
        totals_mb.append(round((shared + sum(vm.status().sink_bytes for vm in vms[:first])) / 1e6))
        say(f"{first} parked: {totals_mb[-1]} MB")
    busy = percent_of_a_core(ours | _docker_and_sinks())
    for vm, login in zip(vms, logins, strict=True):
        if (
            vm.status().state != "parked"
            or vm.gateway("sshd-session").mode != "copy"
            or login.process.poll() is not None
        ):
            raise SeamlessError(f"{vm.name} did not stay parked with its login copied: {vm.status()}")
    steps = [later - earlier for earlier, later in itertools.pairwise(totals_mb)]
    targets = [
        Target("the daemon watching 100 awake guests, % of a core", watching, 2),
        Target("200 sinks with keep-alives, % of a core", sum(busy.values()), 3),
        Target("memory of the last 50 sinks against the first 50, ratio", steps[-1] / steps[0], 1.1),
    ]
    return Report({}, targets, {"% of a core": busy, f"MB in all, at each {_STEP} sinks": totals_mb})
