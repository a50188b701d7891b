"""Time wakes at the client, with the contenders interleaved."""

import contextlib
import re
from collections import defaultdict

from benchmarks import throughput, worst_moment
from benchmarks.contenders import Guest, http
from benchmarks.report import Report, Sample, Target, median_ms, say, summarise
from seamless.lab import layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import KEEPALIVES, Login
from seamless.linux import procfs
from seamless.linux.libc import PAGE_BYTES

AWAKE, PAUSE, UNREHEARSED, MANAGED_SAVE = "awake", "pause only", "swap, unrehearsed", "virsh managedsave"
HTTP, KEYSTROKE, FIRST = "SEaMLESS: HTTP", "SEaMLESS: keystroke", "SEaMLESS: first wake ever"
CRIU = "criu restore in the guest"
PLOTTED = (AWAKE, PAUSE, HTTP, KEYSTROKE, UNREHEARSED, CRIU, MANAGED_SAVE)


def _per_cpu_free_bytes() -> int:
    """The kernel hands these out first, but leaves them out of /proc/meminfo."""
    return sum(map(int, re.findall(r"count: +(\d+)", procfs.text("/proc/zoneinfo")))) * PAGE_BYTES


def measure(rounds: int) -> Report:
    """A restore ends QEMU, and with it all that was learned, so the others have a twin from the same image."""
    bring_up(2, 1024, (), "ovs", say)
    ours, twin = Guest(layout.VMS[0]), Guest(layout.VMS[1])
    samples: dict[str, list[Sample]] = defaultdict(list)
    with contextlib.ExitStack() as opened:
        login, twin_login = (
            opened.enter_context(contextlib.closing(Login(each.station.name, *options)))
            for each, options in ((ours, KEEPALIVES), (twin, ()))
        )
        web, twin_web = http(ours.station), http(twin.station)
        twin.checkpoint(twin_login)
        web(), twin_web()

        before = (procfs.meminfo_bytes("MemAvailable"), ours.charged_bytes(), _per_cpu_free_bytes())
        ours.park()
        facts: dict[str, object] = {
            "MiB that MemAvailable rose at the first park": (procfs.meminfo_bytes("MemAvailable") - before[0]) >> 20,
            "MiB that the per-CPU lists of free pages rose": (_per_cpu_free_bytes() - before[2]) >> 20,
            "MiB that the cgroups fell": (before[1] - ours.api.status(ours.station.name).resident_bytes) >> 20,
        }
        samples[FIRST].append(ours.seamless(web))
        for number in range(rounds):
            say(f"Round {number + 1} of {rounds}")
            samples[AWAKE].append(twin.awake(twin_web))
            samples[PAUSE].append(twin.pause_only(twin_web))
            samples[CRIU].append(twin.criu_restore(twin_login))
            samples[HTTP].append(ours.seamless(web))
            samples[UNREHEARSED].append(twin.swap_unrehearsed(twin_web))
            samples[KEYSTROKE].append(ours.seamless(login.keystroke_seconds))
            samples[MANAGED_SAVE].append(twin.managed_save(twin_web))
        facts["seconds of each step of the last park"] = ours.api.status(ours.station.name).park_phases
        for name, request in (("HTTP", web), ("keystroke", login.keystroke_seconds)):
            facts[f"ms for {name} at moments of a park"] = worst_moment.delays_ms(ours, request)
    speeds, slowdown = throughput.measure(ours)
    return Report(samples, [*_targets(samples), slowdown], facts | speeds)


def _targets(samples: dict[str, list[Sample]]) -> list[Target]:
    saved_ms, web, keystroke_ms = (
        median_ms(samples[MANAGED_SAVE]),
        summarise(samples[HTTP]),
        median_ms(samples[KEYSTROKE]),
    )
    return [
        Target("HTTP median at most M/25, ms", web["median_ms"], saved_ms / 25),
        Target("HTTP 95th percentile at most M/10, ms", web["p95_ms"], saved_ms / 10),
        Target("HTTP median against pause only, ratio", web["median_ms"] / median_ms(samples[PAUSE]), 2),
        Target("keystroke median at most M/15, ms", keystroke_ms, saved_ms / 15),
        Target("keystroke median at most a fifth of criu restore, ms", keystroke_ms, median_ms(samples[CRIU]) / 5),
        Target("first wake at most M/8, ms", median_ms(samples[FIRST]), saved_ms / 8),
        Target("resident with nginx and a login, MB", web["resident_mb"], 64),
        Target("the sink with its shim, MB", web["sink_mb"], 8),
    ]
