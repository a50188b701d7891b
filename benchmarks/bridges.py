"""The slowest wakes on each kind of bridge, on a quiet host and on one whose cores are all taken twice over."""

import contextlib
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.contenders import Guest, http
from benchmarks.report import Report, Sample, say
from seamless.lab import layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import KEEPALIVES, Login
from seamless.lab.take_down import take_down

_TEACHING_ROUNDS = 2


@contextlib.contextmanager
def _busy(loops: int) -> Iterator[None]:
    with contextlib.ExitStack() as running:
        for _ in range(loops):
            running.callback(running.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def measure(rounds: int) -> Report:
    samples: dict[str, list[Sample]] = defaultdict(list)
    for network in ("ovs", "bridge"):
        bring_up(1, 1024, (), network, say)
        guest = Guest(layout.VMS[0])
        with contextlib.closing(Login(guest.station.name, *KEEPALIVES)) as login:
            requests = {"HTTP": http(guest.station), "keystroke": login.keystroke_seconds}
            for request in [*requests.values()] * _TEACHING_ROUNDS:
                guest.seamless(request)
            for load, loops in (("quiet", 0), ("busy", 2 * (os.cpu_count() or 1))):
                say(f"{network}, {load}")
                with _busy(loops):
                    for name, request in [*requests.items()] * rounds:
                        samples[f"{network}, {load}: {name}"].append(guest.seamless(request))
        take_down()
    slowest = {name: round(max(each.seconds for each in found) * 1000) for name, found in samples.items()}
    return Report(samples, [], {"the slowest wake, ms": slowest})
