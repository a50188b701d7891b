"""Wakes and parks of one VM under today's code and under the last release's, in turns."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from benchmarks import worst_moment
from benchmarks.contenders import Guest, http
from benchmarks.report import Report, Sample, Target, median_ms, say, summarise
from seamless.lab import layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import KEEPALIVES, Login
from tests import released

TODAY, RELEASE = "today", "release"
TURNS = (RELEASE, TODAY, TODAY, RELEASE)  # A steady drift of the machine then favours neither.


@contextlib.contextmanager
def under(turn: str, guest: Guest) -> Iterator[None]:
    """That code's agent, daemon and tracer."""
    say(f"A turn of {turn}")
    released.install_agent(guest.station.name, released=turn == RELEASE)
    with released.daemon(own_tracer=True) if turn == RELEASE else released.todays_daemon():
        yield


def measure(rounds: int) -> Report:
    bring_up(1, 1024, (), "ovs", say)
    guest = Guest(layout.VMS[0])
    samples: dict[str, list[Sample]] = defaultdict(list)
    delays: dict[str, dict[str, int]] = {}
    with contextlib.closing(Login(guest.station.name, *KEEPALIVES)) as login:
        requests = {"HTTP": http(guest.station), "keystroke": login.keystroke_seconds}

        def interrupt_parks(kind: str) -> None:
            for name, request in requests.items():
                delays[f"{kind}: {name}"] = worst_moment.delays_ms(guest, request)

        for count, turn in enumerate(TURNS):
            with under(turn, guest):
                if count == 1:  # Until real wakes have taught it, today's code rehearses as the release always does.
                    guest.park()
                    guest.settle()
                    interrupt_parks(f"{turn}, rehearsing")
                for number in range(-2, -(-rounds // 2)):  # A new daemon first has to learn the VM's pages.
                    for name, request in requests.items():
                        sample = guest.seamless(request)
                        samples[f"{turn}: {name}"] += [sample] if number >= 0 else []
                if count > 1:
                    interrupt_parks(turn)
    ratios = {
        name: median_ms(samples[f"{TODAY}: {name}"]) / median_ms(samples[f"{RELEASE}: {name}"]) for name in requests
    }
    parks = {turn: summarise([each for name in requests for each in samples[f"{turn}: {name}"]]) for turn in TURNS}
    worst = {turn: max(max(delays[f"{turn}: {name}"].values()) for name in requests) for turn in TURNS}
    targets = [
        *(Target(f"{name} median against the release, ratio", ratios[name], 1) for name in requests),
        Target("a repeated park against the release, ratio", parks[TODAY]["park_s"] / parks[RELEASE]["park_s"], 1 / 4),
        Target("the worst delay in mid park against the release, ratio", worst[TODAY] / worst[RELEASE], 1 / 4),
    ]
    return Report(samples, targets, {f"ms at moments of a park, {name}": each for name, each in delays.items()})
