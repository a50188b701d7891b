"""Three like guests in turn: with our agent, with qemu-guest-agent alone, and with neither."""

import contextlib
from collections import defaultdict

from benchmarks.contenders import Guest, http
from benchmarks.report import Report, Sample, Target, median_ms, say, summarise
from seamless.lab import layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import KEEPALIVES, Login
from tests.vm.real_vm import add_qemu_agent, remove_agent

AGENT, OTHERS = "our agent", ("qemu-guest-agent", "neither")


def measure(rounds: int) -> Report:
    bring_up(3, 1024, ("qemu-guest-agent",), "ovs", say)
    contenders = dict(zip((AGENT, *OTHERS), map(Guest, layout.VMS), strict=False))
    for station in layout.VMS[1:3]:
        remove_agent(station.name)
    add_qemu_agent(layout.VMS[1].name)
    samples: dict[str, list[Sample]] = defaultdict(list)
    with contextlib.ExitStack() as opened:
        for guest in contenders.values():
            opened.enter_context(contextlib.closing(Login(guest.station.name, *KEEPALIVES)))
        for number in range(-2, rounds):  # The daemon first has to learn the VMs' pages.
            for name, guest in contenders.items():
                sample = guest.seamless(http(guest.station))
                samples[name] += [sample] if number >= 0 else []
    kept = {name: summarise(each)["resident_mb"] for name, each in samples.items()}
    targets = [Target(f"{name}: kept against {AGENT}, ratio", kept[name] / kept[AGENT], 1) for name in OTHERS]
    for name in OTHERS:
        ratio = median_ms(samples[name]) / median_ms(samples[AGENT])
        targets.append(Target(f"{name}: HTTP wake against {AGENT}, ratio", ratio, 1.5))
    return Report(samples, targets)
