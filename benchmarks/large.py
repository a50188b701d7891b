"""A guest of 8 GiB with 6 GiB in use, in turn with one of 1 GiB."""

import contextlib
from collections import defaultdict

from benchmarks.contenders import Guest, http
from benchmarks.report import Report, Sample, Target, median_ms, say, summarise
from seamless.lab import guests, images, layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import KEEPALIVES, Login
from seamless.sink.image import SUITE

LARGE, SMALL = "8 GiB, 6 in use", "1 GiB"
# Not zeros, which a kernel may keep without writing them to swap. It takes the number of pieces of 8 MiB.
FILL = (
    "mount --mkdir -t tmpfs -o size=7G tmpfs /run/data; head -c 8M /dev/urandom > /run/data/seed; "
    "cat $(yes /run/data/seed | head -{}) > /run/data/ballast"
)


def measure(rounds: int) -> Report:
    bring_up(1, 8192, (), "ovs", say)
    guests.start_guest(layout.VMS[1], images.guest_image((), SUITE, say), 1024, "ovs", say)
    guests.ssh(layout.VMS[0].name, FILL.format(768), timeout=1800)
    both = {LARGE: Guest(layout.VMS[0]), SMALL: Guest(layout.VMS[1])}
    samples: dict[str, list[Sample]] = defaultdict(list)
    with contextlib.ExitStack() as opened:
        first = {}
        for name, guest in both.items():
            opened.enter_context(contextlib.closing(Login(guest.station.name, *KEEPALIVES)))
            http(guest.station)()
            first[f"{name}, first park and wake"] = [guest.seamless(http(guest.station))]
        for number in range(rounds):
            say(f"Round {number + 1} of {rounds}")
            for name, guest in both.items():
                samples[name].append(guest.seamless(http(guest.station)))
    targets = [
        Target("resident, MB", summarise(samples[LARGE])["resident_mb"], 96),
        Target("wake against the 1 GiB guest's, ratio", median_ms(samples[LARGE]) / median_ms(samples[SMALL]), 1.5),
    ]
    return Report(samples | first, targets, {"MiB of the large guest in swap": both[LARGE].swapped_bytes() >> 20})
