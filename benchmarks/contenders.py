"""The ways to put a VM to sleep that the benchmark compares. Each returns what its client measured."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import libvirt

from seamless.client import Client
from seamless.lab import layout
from seamless.lab.clients import http_get
from seamless.lab.layout import Station
from seamless.linux import cgroups, procfs
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError
from seamless.swap_suspend.cap import Cap

Request = Callable[[], float]  # returns the seconds from its first packet to the first byte of the reply
_ASLEEP_SECONDS = 1.0


@dataclass(frozen=True)
class Sample:
    seconds: float
    resident_bytes: int
    phases: dict[str, float] = field(default_factory=dict)
    park_seconds: float = 0.0
    sink_bytes: int = 0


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

    def park(self) -> float:
        started = time.monotonic()
        self.api.park(self.station.name)
        return time.monotonic() - started

    def seamless(self, request: Request) -> Sample:
        name, park_seconds = self.station.name, self.park()
        time.sleep(_ASLEEP_SECONDS)
        parked = self.api.status(name)
        if parked.state != "parked":
            raise SeamlessError(f"{name} woke before its request: {parked.last_wake}")
        seconds = request()
        self.settle()
        wake = self.api.status(name).last_wake
        return Sample(seconds, parked.resident_bytes, wake.phases if wake else {}, park_seconds, parked.sink_bytes)

    def settle(self) -> None:
        """Until the daemon has tidied up after the wake."""
        self.api.wake(self.station.name)
        wait_until(lambda: "seamless:parked" not in self._domain.XMLDesc(), 10)
        time.sleep(1.5)
