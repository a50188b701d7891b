"""How many VMs serve the same visits in one budget of memory: with nothing, overcommitted, squeezed and parked."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from benchmarks import budget, visits
from benchmarks.clones import Template, enlarge_swap
from benchmarks.contenders import Guest, http
from benchmarks.density_report import NOTHING, OVERCOMMIT, PARKING, SQUEEZE, Step, judge
from benchmarks.report import Report, say
from seamless.client import Client
from seamless.lab import guests, layout
from seamless.lab.bring_up import bring_up
from seamless.linux import cgroups, procfs
from seamless.linux.waiting import wait_until
from seamless.swap_suspend.cap import Cap
from tests import released

_MEMORY_MIB, _SWAP_MIB_EACH = 1024, 1200
_FITTING, _HEADROOM = 3, 1.05  # The budget is this many awake guests, which need a little room to grow.
_COUNTS = (15, 30, 36)
_TEMPLATE, *_STATIONS = layout.VMS[: 1 + _COUNTS[-1]]
_PIECES = 6144  # of 64 KiB, so 384 MiB. They are text, for the client's sake.
_FILL = (
    "set -e; mount --mkdir -t tmpfs -o size=500M tmpfs /var/www/html/data; cd /var/www/html/data; "
    "head -c 6M /dev/urandom | base64 -w0 > seed; "
    f"cat $(yes seed | head -{_PIECES // 128}) | split -b 64K -d -a 4 - ''; rm seed"
)
_ROUNDS_PER_PERIOD = 30
_IDLE_POLICY = {"idle_after": "5s", "backoff_max": "0"}  # Backing off would keep awake a VM that is visited so often.
_SETTLE_SECONDS = 7  # longer than the daemon takes between two looks at a VM
_FIRST_SLEEP_SECONDS = 8  # for each newcomer, at most
_LOOK_SECONDS = 3
_EMPTY_BYTES = 4 << 20


@dataclass(frozen=True)
class Contender:
    name: str
    strategy: str | None = None
    services_bytes: Callable[[], int] = int


# Parking is first, so whatever the guests gain from having run for longer goes to its rivals.
_CONTENDERS = (
    Contender(PARKING, "swap", budget.parking_bytes),
    Contender(SQUEEZE, "squeeze", budget.daemon_bytes),
    Contender(OVERCOMMIT),
)


def _request(visit: visits.Visit) -> float:
    return http(visit.station, path=f"/data/{visit.piece:04}")()


class Vm:
    def __init__(self, template: Template, station: layout.Station) -> None:
        self.station, self.domain = station, template.clone(station)
        self.cap = Cap.of(int((layout.RUN / f"libvirt/qemu/{station.name}.pid").read_text()))
        _request(visits.Visit(0, station, 0))

    def put_aside(self) -> None:
        """Paused and wholly in swap, which is how every contender but `nothing` gets it."""
        self.domain.suspend()
        self.cap.squeeze(_EMPTY_BYTES, lambda: None)


class Trial:
    """One contender's steps. It takes its VMs from those that were put aside, whose memory is not held against it."""

    def __init__(self, contender: Contender, vms: list[Vm], budget_bytes: int, periods: int) -> None:
        self._contender, self._vms, self._budget_bytes, self._periods = contender, vms, budget_bytes, periods
        self._api, self._cgroup = Client(socket=layout.SOCKET), budget.partition()
        self._policy = {"strategy": contender.strategy, **_IDLE_POLICY} if contender.strategy else {}
        self._count = self._services_bytes = 0

    def steps(self, counts: tuple[int, ...]) -> Iterator[Step]:
        for count in counts:
            self._grow(count)
            step = self._visit()
            say(f"{step.name}: {step}")
            yield step
            if not step.passed:
                break
        budget.lift(self._cgroup)
        self._end_parks()

    def _enforce(self) -> int:
        """Takes the most that the services have needed off the budget, and returns how much of it is in use."""
        self._services_bytes = max(self._services_bytes, self._contender.services_bytes())
        outside_bytes = self._services_bytes - sum(vm.cap.charged_bytes() for vm in self._vms[self._count :])
        budget.limit(self._cgroup, self._budget_bytes - outside_bytes, may_swap=self._contender.name != NOTHING)
        return cgroups.charged_bytes(self._cgroup) + outside_bytes

    def _asleep(self) -> int:
        return sum(status.state == "parked" for status in self._api.statuses()) if self._policy else 0

    def _grow(self, count: int) -> None:
        """Each newcomer gets a visit that is not timed, and then time to fall asleep."""
        newcomers, self._count = self._vms[self._count : count], count
        self._enforce()
        for vm in newcomers:
            if self._contender.name != NOTHING:
                vm.domain.resume()
            visits.attempt(_request, visits.Visit(0, vm.station, 0))
            if self._policy:
                self._api.policy(vm.station.name, self._policy)
        time.sleep(_SETTLE_SECONDS)
        if self._policy and not wait_until(lambda: self._asleep() == count, _FIRST_SLEEP_SECONDS * len(newcomers), 1):
            for status in self._api.statuses():
                if status.state in ("running", "parking"):
                    say(f"{status.name} is not asleep: {self._api.why(status.name).reason}")

    def _visit(self) -> Step:
        stations = [vm.station for vm in self._vms[: self._count]]
        plan = visits.schedule(stations, self._periods, _PIECES, step=self._count)
        looks, started = [(self._enforce(), self._asleep())], time.monotonic()
        cpu_seconds = {pid: procfs.cpu_seconds(pid) for pid in budget.lab_processes()}
        with ThreadPoolExecutor(1) as client:
            replies = client.submit(visits.pay, plan, _request)
            while not replies.done() or time.monotonic() < started + self._periods * visits.PERIOD_SECONDS:
                time.sleep(_LOOK_SECONDS)
                looks.append((self._enforce(), self._asleep()))
        used_seconds = sum(max(0, procfs.cpu_seconds(pid) - cpu_seconds.get(pid, 0)) for pid in budget.lab_processes())
        return Step(
            self._contender.name,
            self._count,
            replies.result(),
            asleep=statistics.mean(asleep for _, asleep in looks),
            peak_bytes=max(used_bytes for used_bytes, _ in looks),
            services_bytes=self._services_bytes,
            cores=used_seconds / (time.monotonic() - started),
        )

    def _end_parks(self) -> None:
        if self._policy:
            for vm in self._vms[: self._count]:
                self._api.policy(vm.station.name, dict.fromkeys(self._policy))
            time.sleep(_SETTLE_SECONDS)
            with ThreadPoolExecutor(8) as pool:
                alive = [Guest(vm.station) for vm in self._vms[: self._count] if vm.domain.isActive()]
                list(pool.map(Guest.settle, alive))


def _put_all_aside(template: Template, vms: list[Vm]) -> list[Vm]:
    """Clones those that are missing, or that the kernel has killed for want of memory."""
    alive = {vm.station: vm for vm in vms if vm.domain.isActive()}
    with ThreadPoolExecutor(2) as pool:
        jobs: list[Future[None]] = [pool.submit(vm.put_aside) for vm in alive.values()]
        for station in _STATIONS:
            if station not in alive:
                wait(jobs[:-2])  # The host has no room for many that are still in RAM.
                alive[station] = Vm(template, station)
                jobs.append(pool.submit(alive[station].put_aside))
    for job in jobs:
        job.result()
    return [alive[station] for station in _STATIONS]


def measure(rounds: int) -> Report:
    """Each step has one period of visits for every 30 rounds."""
    periods = -(-rounds // _ROUNDS_PER_PERIOD)
    bring_up(1, _MEMORY_MIB, (), "ovs", say)
    enlarge_swap(len(_STATIONS) * _SWAP_MIB_EACH)
    guests.ssh(_TEMPLATE.name, _FILL, timeout=600)
    template = Template(_TEMPLATE, _MEMORY_MIB)
    vms = [Vm(template, station) for station in _STATIONS[:_FITTING]]
    time.sleep(_SETTLE_SECONDS)
    guest_bytes = max(vm.cap.own_bytes() for vm in vms)
    budget_bytes = int(_FITTING * guest_bytes * _HEADROOM)
    say(f"An awake guest takes {guest_bytes >> 20} MiB, and the budget is {budget_bytes >> 20} MiB")
    steps = list(Trial(Contender(NOTHING), vms, budget_bytes, periods).steps((_FITTING,)))
    for contender in _CONTENDERS:
        vms = _put_all_aside(template, vms)
        with released.todays_daemon():  # What the daemon has learned, and how it has grown, is not handed on.
            steps += Trial(contender, vms, budget_bytes, periods).steps(_COUNTS)
    return judge(steps, budget_bytes, guest_bytes)
