"""Time wakes at the client, with the contenders interleaved."""

import contextlib
import re
from collections import defaultdict

from benchmarks import throughput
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
HTTP_ONLY, HOUR = "SEaMLESS: HTTP alone", "SEaMLESS: HTTP, after an hour"
SQUEEZE, DISK = "SEaMLESS: squeeze", "SEaMLESS: disk"
PLOTTED = (AWAKE, PAUSE, SQUEEZE, HTTP, HOUR, KEYSTROKE, UNREHEARSED, CRIU, DISK, MANAGED_SAVE)
_FEW_ROUNDS, _SETTLING_ROUNDS = 7, 6


def _per_cpu_free_bytes() -> int:
    """The kernel hands these out first, but leaves them out of /proc/meminfo."""
    return sum(map(int, re.findall(r"count: +(\d+)", procfs.text("/proc/zoneinfo")))) * PAGE_BYTES


def _first_park(guest: Guest) -> dict[str, object]:
    """Where the memory goes that the cgroups give back."""

    def sizes() -> dict[str, int]:
        status, vm_bytes = guest.api.status(guest.station.name), guest.charged_bytes()
        host = {name: procfs.meminfo_bytes(name) for name in ("MemAvailable", "AnonPages", "Shmem", "SUnreclaim")}
        return host | {
            "the per-CPU lists of free pages": _per_cpu_free_bytes(),
            "the cgroups": vm_bytes + status.sink_bytes,
            "of those, the disk image's cache": vm_bytes - guest.own_bytes(),
        }

    before = sizes()
    guest.park()
    return {"MiB of change at the first park": {name: size - before[name] >> 20 for name, size in sizes().items()}}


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

        facts = _first_park(ours)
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
        few = range(min(rounds, _FEW_ROUNDS))
        samples[HTTP_ONLY] = [ours.seamless(web) for _ in range(_SETTLING_ROUNDS + len(few))][_SETTLING_ROUNDS:]
        samples[HOUR] = [ours.after_an_hour(web) for _ in few]
        samples[SQUEEZE] = ours.squeezed(web, len(few))
        samples[DISK] = [ours.on_disk(web) for _ in few]
    speeds, slowdown = throughput.measure(ours)
    return Report(samples, [*_targets(samples), slowdown], facts | speeds)


def _targets(samples: dict[str, list[Sample]]) -> list[Target]:
    saved_ms, web, keystroke_ms = (
        median_ms(samples[MANAGED_SAVE]),
        summarise(samples[HTTP]),
        median_ms(samples[KEYSTROKE]),
    )
    pause_ms, hour = median_ms(samples[PAUSE]), summarise(samples[HOUR])
    return [
        Target("HTTP 95th percentile against its median, ratio", web["p95_ms"] / web["median_ms"], 2),
        Target("keystroke median against pause only, ratio", keystroke_ms / pause_ms, 4),
        Target("resident after an hour, MB", hour["resident_mb"], 24),
        Target("HTTP median after an hour against the usual one, ratio", hour["median_ms"] / web["median_ms"], 2),
        Target("HTTP median at most M/25, ms", web["median_ms"], saved_ms / 25),
        Target("HTTP 95th percentile at most M/10, ms", web["p95_ms"], saved_ms / 10),
        Target("HTTP median against pause only, ratio", web["median_ms"] / pause_ms, 2),
        Target("keystroke median at most M/15, ms", keystroke_ms, saved_ms / 15),
        Target("keystroke median at most a fifth of criu restore, ms", keystroke_ms, median_ms(samples[CRIU]) / 5),
        Target("first wake at most M/8, ms", median_ms(samples[FIRST]), saved_ms / 8),
        Target("resident with nginx and a login, MB", web["resident_mb"], 40),
        Target("the sink, MB", web["sink_mb"], 8),
    ]
