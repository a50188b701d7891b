"""Wakes and parks of one VM under today's code and under the last release's, in turns."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.contenders import Guest, http
from benchmarks.report import Report, Sample, Target, median_ms, say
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
    with contextlib.closing(Login(guest.station.name, *KEEPALIVES)) as login:
        requests = {"HTTP": http(guest.station), "keystroke": login.keystroke_seconds}
        for turn in TURNS:
            with under(turn, guest):
                for number in range(-2, -(-rounds // 2)):  # A new daemon first has to learn the VM's pages.
                    for name, request in requests.items():
                        sample = guest.seamless(request)
                        samples[f"{turn}: {name}"] += [sample] if number >= 0 else []
    ratios = {
        name: median_ms(samples[f"{TODAY}: {name}"]) / median_ms(samples[f"{RELEASE}: {name}"]) for name in requests
    }
    return Report(samples, [Target(f"{name} median against the release, ratio", ratios[name], 1) for name in requests])
