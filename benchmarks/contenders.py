"""The ways to put a VM to sleep that the benchmark compares. Each returns what its client measured."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import libvirt

from benchmarks import restore_in_guest
from benchmarks.report import Sample
from seamless.client import Client
from seamless.config.settings import VmSettings
from seamless.lab import guests, layout
from seamless.lab.clients import Login, http_get
from seamless.lab.layout import Station
from seamless.linux import cgroups, procfs
from seamless.linux.waiting import wait_until
from seamless.orchestrator.cycle.steps.trim import LONG_SHARE
from seamless.protocol.errors import SeamlessError
from seamless.swap_suspend.cap import Cap
from tests import released

Request = Callable[[], float]  # returns the seconds from its first packet to the first byte of the reply
_ASLEEP_SECONDS = 1.0


def http(station: Station, port: int = 80, path: str = "/") -> Request:
    def request() -> float:
        exchange = http_get(station.ipv4, path, port)
        if " 200 " not in exchange.reply[:15]:
            raise SeamlessError(f"{station.name} replied {exchange.reply[:60]!r}")
        return exchange.seconds

    return request


class Guest:
    def __init__(self, station: Station) -> None:
        self.station = station
        self.api = Client(socket=layout.SOCKET)
        self._domain = libvirt.open(layout.LIBVIRT_URI).lookupByName(station.name)

    def _pid(self) -> int:
        return int((layout.RUN / f"libvirt/qemu/{self.station.name}.pid").read_text())

    def charged_bytes(self) -> int:
        return cgroups.charged_bytes(cgroups.memory_cgroup(self._pid()))

    def swapped_bytes(self) -> int:
        return procfs.size_bytes(procfs.fields(f"/proc/{self._pid()}/status")["VmSwap"])

    def major_faults(self) -> int:
        return int(procfs.text(f"/proc/{self._pid()}/stat").rpartition(")")[2].split()[9])

    def awake(self, request: Request) -> Sample:
        request()
        time.sleep(_ASLEEP_SECONDS)
        return Sample(request(), self.charged_bytes())

    def _resumed(self, request: Request) -> Sample:
        """Nothing here notices the request, so it is resumed at the moment that the request is sent."""
        resident_bytes = self.charged_bytes()
        time.sleep(_ASLEEP_SECONDS)
        with ThreadPoolExecutor(1) as client:
            reply = client.submit(request)
            self._domain.resume()
            return Sample(reply.result(), resident_bytes)

    def pause_only(self, request: Request) -> Sample:
        request()
        self._domain.suspend()
        return self._resumed(request)

    def swap_unrehearsed(self, request: Request) -> Sample:
        self._domain.suspend()
        Cap.of(self._pid()).squeeze(12 << 20, lambda: None)
        return self._resumed(request)

    def managed_save(self, request: Request) -> Sample:
        """The request is sent once the VM is back, so no retransmission adds to the time."""
        self._domain.managedSave()
        time.sleep(_ASLEEP_SECONDS)
        started = time.monotonic()
        self._domain.create()
        return Sample(time.monotonic() - started + request(), 0)

    def checkpoint(self, login: Login) -> None:
        """Of the process that a park would copy for this login."""
        released.install_agent(self.station.name, released=True)
        script, pid = Path(restore_in_guest.__file__).read_bytes(), login.run("echo $PPID")
        guests.ssh(self.station.name, f"PYTHONPATH=$(command -v seamless-agent) python3 - {pid}", script, 300)

    def criu_restore(self, login: Login) -> Sample:
        """Timed in the guest. Each restore follows an untimed one, which brings CRIU back from the host's swap."""
        printed = login.run(
            f"{restore_in_guest.RESTORE} 2>/dev/null && {restore_in_guest.RESTORE} && echo restored"
        ).split()
        if printed[-1] != "restored":
            raise SeamlessError(f"criu restore failed in the guest: {' '.join(printed)}")
        return Sample(float(printed[-2]), self.charged_bytes())

    def own_bytes(self) -> int:
        return cgroups.own_bytes(cgroups.memory_cgroup(self._pid()))

    def squeezed(self, request: Request, rounds: int) -> list[Sample]:
        """One squeeze serves for all, as a request does not end it."""
        park_seconds, samples = self.park("squeeze"), []
        for _ in range(rounds):
            time.sleep(_ASLEEP_SECONDS)
            resident_bytes = self.charged_bytes()
            samples.append(Sample(request(), resident_bytes, park_seconds=park_seconds))
        self.settle()
        return samples

    def await_layout(self, began: float) -> None:
        name = self.station.name
        if not wait_until(lambda: any(e.kind == "laid_out" and e.at > began for e in self.api.events(name)), 600, 0.5):
            raise SeamlessError(f"{name} was not laid out: {list(self.api.events(name))[-1]}")

    def on_disk(self, request: Request) -> Sample:
        name, began = self.station.name, time.time()
        park_seconds = self.park("disk")
        self.await_layout(began)
        resident_bytes = self.api.status(name).resident_bytes
        sample = Sample(request(), resident_bytes, park_seconds=park_seconds)
        self.settle()
        return sample

    def after_an_hour(self, request: Request) -> Sample:
        """With no wait: its target is set to the share that the daemon would by then have trimmed it to."""
        target_bytes = int(VmSettings().resident_target_bytes * LONG_SHARE)
        self.api.policy(self.station.name, {"resident_target": f"{target_bytes >> 10} KiB"})
        sample = self.seamless(request)
        self.api.policy(self.station.name, {"resident_target": None})
        return sample

    def park(self, strategy: str | None = None) -> float:
        started = time.monotonic()
        self.api.park(self.station.name, strategy=strategy)
        return time.monotonic() - started

    def seamless(self, request: Request) -> Sample:
        name, park_seconds = self.station.name, self.park()
        time.sleep(_ASLEEP_SECONDS)
        parked = self.api.status(name)
        if parked.state != "parked":
            raise SeamlessError(f"{name} woke before its request: {parked.last_wake}")
        faults = self.major_faults()
        seconds, faults = request(), self.major_faults() - faults
        self.settle()
        wake = self.api.status(name).last_wake
        phases = wake.phases if wake else {}
        return Sample(seconds, parked.resident_bytes, phases, park_seconds, parked.sink_bytes, faults)

    def settle(self) -> None:
        """Until the daemon has tidied up after the wake."""
        self.api.wake(self.station.name)
        wait_until(lambda: "seamless:parked" not in self._domain.XMLDesc(), 10)
        time.sleep(1.5)
