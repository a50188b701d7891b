"""Wakes from `disk` and the pause of `upgrade`, against libvirt's managed save of the same guests."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import libvirt

from benchmarks.contenders import Guest, http
from benchmarks.large import FILL
from benchmarks.report import Report, Sample, Target, median_ms, say
from seamless.hypervisor.ties import sync
from seamless.lab import guests, images, layout
from seamless.lab.bring_up import bring_up
from seamless.linux import procfs
from seamless.linux.programs import run
from seamless.sink.image import SUITE

LARGE, SMALL = "8 GiB", "1 GiB"
_IMAGES, _LAYOUTS = layout.STATE / "private/var/lib/libvirt/qemu/save", layout.STATE / "daemon/saved"
_CACHES = ("cold", "warm")
_MOST_ROUNDS = 5  # Each writes some 40 GiB.


def _set_cache(files: Iterable[Path], cache: str) -> None:
    for path in files:
        sync(path)
        with path.open("rb", buffering=0) as file:
            while cache == "warm" and file.read(8 << 20):
                pass


def _managed_save(guest: Guest, cache: str) -> Sample:
    """`park_seconds` are those of the save."""
    domain = libvirt.open(layout.LIBVIRT_URI).lookupByName(guest.station.name)
    started = time.monotonic()
    domain.managedSave()
    saving_seconds = time.monotonic() - started
    _set_cache(_IMAGES.glob("*"), cache)
    started = time.monotonic()
    domain.create()
    return Sample(time.monotonic() - started + http(guest.station)(), park_seconds=saving_seconds)


def _kept_bytes() -> int:
    """The daemon's own memory, and the page cache of the saved files."""
    files = [*_IMAGES.glob("*"), *_LAYOUTS.glob("*/*")]
    cached = run("fincore", "--bytes", "--noheadings", "--output=RES", *files).split() if files else []
    own = procfs.fields(f"/proc/{layout.service_pid('daemon')}/status")["RssAnon"]
    return procfs.size_bytes(own) + sum(map(int, cached))


def _on_demand(guest: Guest, cache: str) -> Sample:
    name, began, before_bytes = guest.station.name, time.time(), _kept_bytes()
    guest.api.park(name, strategy="disk")
    park_seconds = time.time() - began
    guest.await_layout(began)
    kept_bytes = guest.api.status(name).resident_bytes + max(0, _kept_bytes() - before_bytes)
    _set_cache(_LAYOUTS.glob("*/*"), cache)
    seconds = http(guest.station)()
    with guest.api.keep_awake(name):
        wake = guest.api.status(name).last_wake
    return Sample(seconds, kept_bytes, wake.phases if wake else {}, park_seconds)


def measure(rounds: int) -> Report:
    """Managed save goes first, while the guests' RAM is as it was when they booted."""
    bring_up(1, 8192, (), "ovs", say)
    guests.start_guest(layout.VMS[1], images.guest_image((), SUITE, say), 1024, "ovs", say)
    both = {LARGE: Guest(layout.VMS[0]), SMALL: Guest(layout.VMS[1])}
    for guest, pieces in zip(both.values(), (768, 64), strict=True):
        guests.ssh(guest.station.name, FILL.format(pieces), timeout=1800)
    samples: dict[str, list[Sample]] = defaultdict(list)
    rounds = min(rounds, _MOST_ROUNDS)
    for contender, measure_one in (("M", _managed_save), ("disk", _on_demand)):
        for name, guest in both.items():
            if contender == "disk":
                samples[f"{name}, first wake, cold"].append(_on_demand(guest, "cold"))
            for cache in _CACHES * rounds:
                samples[key := f"{name}, {contender}, {cache}"].append(sample := measure_one(guest, cache))
                say(f"{key}: {sample}")
    large = both[LARGE]
    samples["upgrade with a copy"].append(Sample(large.api.upgrade("vm1", prepare=True, copy=True).pause_seconds))
    for _ in range(rounds):
        guests.ssh("vm1", "cat /run/data/ballast > /dev/null", timeout=1800)  # So that QEMU has all of it mapped.
        os.sync()
        samples["upgrade"].append(Sample(large.api.upgrade("vm1").pause_seconds))
    return Report(samples, _targets(samples))


def _targets(samples: dict[str, list[Sample]]) -> list[Target]:
    def ratio(name: str, other: str) -> float:
        return median_ms(samples[name]) / median_ms(samples[other])

    targets = []
    for cache in _CACHES:
        large, small = f"{LARGE}, disk, {cache}", f"{SMALL}, disk, {cache}"
        targets += [
            Target(f"{small}, against M", ratio(small, f"{SMALL}, M, {cache}"), 1 / 2),
            Target(f"{large}, against M", ratio(large, f"{LARGE}, M, {cache}"), 1 / 8),
            Target(f"{large}, against the small guest's", ratio(large, small), 1.5),
        ]
    kept = sorted(each.resident_bytes for name in samples if "disk" in name for each in samples[name])
    round_trip_ms = median_ms(Sample(each.seconds + each.park_seconds) for each in samples[f"{LARGE}, M, warm"])
    return [
        *targets,
        Target("memory kept on disk, MB", kept[len(kept) // 2] / 1e6, 2),
        Target(
            "an upgrade's pause against managed save and restore", median_ms(samples["upgrade"]) / round_trip_ms, 0.1
        ),
    ]
