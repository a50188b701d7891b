"""Twenty small VMs that are woken at the same moment."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import libvirt

from benchmarks.contenders import Guest, http
from benchmarks.cpu import percent_of_a_core
from benchmarks.report import Report, Sample, Target, median_ms, say
from seamless.lab import guests, images, layout
from seamless.lab.bring_up import add_swap, bring_up
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError
from seamless.sink.image import SUITE

_MEMORY_MIB = 256
_TEMPLATE, *_STATIONS = layout.VMS[9:30]  # Their names are of one length, so one can be written over another.
_SINGLES = 5


def _clone(station: layout.Station, image: Path, saved: Path) -> None:
    """Booting each would take half an hour under emulation. It comes up as the template, and is then renamed."""
    memory = Path(shutil.copy(saved / "memory", layout.STATE / "memory"))
    with memory.open("r+b") as file:
        header = file.read(1 << 16)
        for form in ("<name>{0.name}<", "-8000-{0.number:012x}<", "{0.mac}"):
            header = header.replace(form.format(_TEMPLATE).encode(), form.format(station).encode(), 1)
        file.seek(0)
        file.write(header)
    shutil.copy(saved / "disk.qcow2", layout.STATE / f"{station.name}.qcow2")
    connection = libvirt.open(layout.LIBVIRT_URI)
    domain = connection.defineXML(guests.domain_xml(station, image, _MEMORY_MIB, "ovs"))
    connection.restoreFlags(str(memory), domain.XMLDesc(), libvirt.VIR_DOMAIN_SAVE_RUNNING)
    memory.unlink()
    rename = f"sleep 0.3; ip link set eth0 down; ip link set eth0 address {station.mac} up; networkctl reconfigure eth0"
    guests.ssh(_TEMPLATE.name, f"setsid --fork sh -c '{rename}' >/dev/null 2>&1")
    if not wait_until(lambda: _serves(station), 120, 0.2):
        raise SeamlessError(f"{station.name} did not take its address")


def _serves(station: layout.Station) -> bool:
    try:
        return http(station)() > 0
    except OSError:
        return False


def _all_at_once(crowd: list[Guest]) -> list[Sample]:
    start = threading.Barrier(len(crowd))

    def wake(guest: Guest) -> Sample:
        start.wait()
        return Sample(http(guest.station)())

    for guest in crowd:
        guest.park()
    time.sleep(1)
    with ThreadPoolExecutor(len(crowd)) as pool:
        samples = list(pool.map(wake, crowd))
        list(pool.map(Guest.settle, crowd))
    return samples


def _watching_percent(crowd: list[Guest]) -> float:
    for guest in crowd:
        guest.api.policy(guest.station.name, {"idle_after": "1h"})
    time.sleep(10)
    percent = percent_of_a_core({"daemon": [layout.service_pid("daemon")]})["daemon"]
    for guest in crowd:
        guest.api.policy(guest.station.name, {"idle_after": None})
    return percent


def measure(_rounds: int) -> Report:
    """A request that fails ends the suite."""
    bring_up(0, 0, (), "ovs", say)
    add_swap(len(_STATIONS) * _MEMORY_MIB * 2)
    image = images.guest_image((), SUITE, say)
    guests.start_guest(_TEMPLATE, image, _MEMORY_MIB, "ovs", say)
    template = libvirt.open(layout.LIBVIRT_URI).lookupByName(_TEMPLATE.name)
    http(_TEMPLATE)()
    (saved := layout.STATE / "template").mkdir()
    template.save(str(saved / "memory"))
    (layout.STATE / f"{_TEMPLATE.name}.qcow2").rename(saved / "disk.qcow2")
    for station in _STATIONS:
        say(f"Cloning {station.name}")
        _clone(station, image, saved)
    crowd = [Guest(station) for station in _STATIONS]
    watching = _watching_percent(crowd)
    samples = {"at once, first wakes ever": _all_at_once(crowd)}
    samples["alone, with nothing learned"] = [guest.seamless(http(guest.station)) for guest in crowd]
    samples["alone"] = [guest.seamless(http(guest.station)) for guest in crowd[:_SINGLES]]
    samples["at once"] = _all_at_once(crowd)
    last_ms = max(sample.seconds for sample in samples["at once"]) * 1000
    target = Target("the last reply against a single wake, ratio", last_ms / median_ms(samples["alone"]), 12)
    facts: dict[str, object] = {"ms until the last reply": round(last_ms), "% of a core to watch them awake": watching}
    return Report(samples, [target], facts)
