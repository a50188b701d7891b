"""Twenty small VMs that are woken at the same moment, under the last release and then under today's code."""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.clones import Template, enlarge_swap
from benchmarks.contenders import Guest, http
from benchmarks.cpu import percent_of_a_core
from benchmarks.release import RELEASE, TODAY, under
from benchmarks.report import Report, Sample, Target, median_ms, say
from seamless.lab import guests, images, layout
from seamless.lab.bring_up import bring_up
from seamless.sink.image import SUITE

_MEMORY_MIB = 256
_TEMPLATE = layout.VMS[0]
_STATIONS = {RELEASE: layout.VMS[1:21], TODAY: layout.VMS[21:41]}  # Neither finds the other's history in the journal.
_REPEATS, _SINGLES = 3, 5
_PARKS_AT_ONCE = 2  # They are not timed, and take most of the run.
_APART_SECONDS = 1.0  # The daemon learns nothing from wakes that overlap.


def _park(crowd: list[Guest]) -> None:
    with ThreadPoolExecutor(_PARKS_AT_ONCE) as pool:
        list(pool.map(Guest.park, crowd))
    time.sleep(1)


def _settle(crowd: list[Guest]) -> None:
    with ThreadPoolExecutor(len(crowd)) as pool:
        list(pool.map(Guest.settle, crowd))


def _one_by_one(crowd: list[Guest]) -> list[Sample]:
    _park(crowd)
    samples = []
    for guest in crowd:
        samples.append(Sample(http(guest.station)()))
        time.sleep(_APART_SECONDS)
    _settle(crowd)
    return samples


def _all_at_once(crowd: list[Guest]) -> list[Sample]:
    start = threading.Barrier(len(crowd))

    def wake(guest: Guest) -> Sample:
        start.wait()
        return Sample(http(guest.station)())

    _park(crowd)
    with ThreadPoolExecutor(len(crowd)) as pool:
        samples = list(pool.map(wake, crowd))
    say(f"The last reply came after {_last_ms(samples):.0f} ms")
    _settle(crowd)
    return samples


def _last_ms(samples: list[Sample]) -> float:
    return max(sample.seconds for sample in samples) * 1000


def _watching_percent(crowd: list[Guest]) -> float:
    for guest in crowd:
        guest.api.policy(guest.station.name, {"idle_after": "1h"})
    time.sleep(10)
    return percent_of_a_core({"daemon": [layout.service_pid("daemon")]})["daemon"]


def targets(repeats: dict[str, list[list[Sample]]], alone: list[Sample]) -> list[Target]:
    last_ms = {turn: statistics.median(map(_last_ms, each)) for turn, each in repeats.items()}
    return [
        Target("the last reply against the release's, ratio", last_ms[TODAY] / last_ms[RELEASE], 0.5),
        Target("the last reply against a single wake, ratio", last_ms[TODAY] / median_ms(alone), 12),
    ]


def measure(_rounds: int) -> Report:
    """A request that fails ends the suite."""
    bring_up(1, _MEMORY_MIB, (), "ovs", say)
    enlarge_swap(len(_STATIONS[TODAY]) * _MEMORY_MIB * 2)
    setting = f"[daemon]\nmax_concurrent_parks = {_PARKS_AT_ONCE}\n"
    layout.CONFIG.write_text(layout.CONFIG.read_text().replace("[daemon]\n", setting))
    samples: dict[str, list[Sample]] = {}
    repeats: dict[str, list[list[Sample]]] = {}
    facts: dict[str, object] = {}
    for turn, stations in _STATIONS.items():
        if repeats:  # The last turn has used up the template.
            guests.start_guest(_TEMPLATE, images.guest_image((), SUITE, say), _MEMORY_MIB, "ovs", say)
        with under(turn, Guest(_TEMPLATE)):
            domains = list(map(Template(_TEMPLATE, _MEMORY_MIB).clone, stations))
            crowd = [Guest(station) for station in stations]
            samples[f"{turn}: alone, first wakes ever"] = _one_by_one(crowd)
            repeats[turn] = [_all_at_once(crowd) for _ in range(_REPEATS)]
            samples[f"{turn}: at once"] = [sample for each in repeats[turn] for sample in each]
            facts[f"{turn}: ms until the last reply"] = [round(_last_ms(each)) for each in repeats[turn]]
            if turn == TODAY:
                samples[f"{turn}: alone"] = [guest.seamless(http(guest.station)) for guest in crowd[:_SINGLES]]
                facts["% of a core to watch them awake"] = _watching_percent(crowd)
            for domain in domains:
                domain.destroy()
    return Report(samples, targets(repeats, samples[f"{TODAY}: alone"]), facts)
