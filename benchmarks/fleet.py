"""A simulated fleet on a real etcd: `python -m benchmarks.fleet`. See docs/reference/performance.md."""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from seamless.config.settings import MIB
from seamless.lab.etcd import Etcd, free_loopback_address
from seamless.linux import procfs
from seamless.orchestrator.fleet.directory import Directory, HostRecord
from seamless.orchestrator.fleet.store import Store
from seamless.protocol.api import FleetHost, FleetVm

_WRITERS = 8
_LOOK_UPS = 1000
_LISTINGS = 5
_WRITES = 5000
_LEASE_SECONDS = 3600  # One process cannot both renew every host's lease on time and measure.


class SimulatedHost:
    def __init__(self, number: int, vm_count: int) -> None:
        name = f"kvm{number:04}"
        self.record = HostRecord(FleetHost(name, f"root@{name}.example", 1 << 38, 1 << 35, takes_vms=True), name)
        self.vms = [
            FleetVm(f"dev-{number * vm_count + index:05}", name, "parked", 4096 * MIB, 90 * MIB, 3000 * MIB, ("alice",))
            for index in range(vm_count)
        ]
        self.lease = 0

    def join(self, directory: Directory) -> None:
        self.lease = directory.join(self.record, {vm.name: vm for vm in self.vms}, _LEASE_SECONDS)

    def wake_one(self, directory: Directory) -> None:
        vm = replace(random.choice(self.vms), state="running")
        directory.publish(vm.host, None, {vm.name: vm}, self.lease)

    def renew(self, directory: Directory) -> None:
        _expect(directory.store.renew(self.lease), "a lease expired")


def _expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise SystemExit(f"the benchmark is void: {otherwise}")


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _side_by_side(
    writers: Sequence[Directory], hosts: Sequence[SimulatedHost], action: Callable[[SimulatedHost, Directory], None]
) -> float:
    def share(index: int) -> None:
        for host in hosts[index :: len(writers)]:
            action(host, writers[index])

    with ThreadPoolExecutor(len(writers)) as pool:
        return _seconds(lambda: list(pool.map(share, range(len(writers)))))


def _measure(etcd: Etcd, host_count: int, vms_per_host: int) -> None:
    writers = [Directory(Store(etcd.settings("benchmark"), timeout_seconds=30), "/seamless") for _ in range(_WRITERS)]
    reader = Directory(Store(etcd.settings("benchmark")), "/seamless")
    hosts, vm_count = [SimulatedHost(number, vms_per_host) for number in range(host_count)], host_count * vms_per_host

    def look_up() -> None:
        wanted = random.choice(random.choice(hosts).vms)
        found = [reader.host(vm.host) for vm in reader.find(wanted.name)]
        _expect([host and host.name for host in found] == [wanted.host], f"{wanted.name} was not found")

    def listing() -> None:
        _expect((len(reader.hosts()), len(list(reader.vms()))) == (host_count, vm_count), "the listing is not whole")

    print(f"{host_count} hosts and {vm_count} VMs")
    seconds = _side_by_side(writers, hosts, SimulatedHost.join)
    print(f"all hosts join: {seconds:.1f} s, {(host_count + vm_count) / seconds:.0f} records/s")
    centiles = statistics.quantiles((_seconds(look_up) for _ in range(_LOOK_UPS)), n=100)
    print(f"look-up: median {centiles[49] * 1000:.1f} ms, 99th percentile {centiles[98] * 1000:.1f} ms")
    print(f"list of hosts: median {statistics.median(_seconds(reader.hosts) for _ in range(_LISTINGS)) * 1000:.0f} ms")
    print(f"fleet listing: median {statistics.median(_seconds(listing) for _ in range(_LISTINGS)):.2f} s")
    for label, action in (("single writes", SimulatedHost.wake_one), ("lease renewals", SimulatedHost.renew)):
        print(f"{label}: {_WRITES / _side_by_side(writers, random.choices(hosts, k=_WRITES), action):.0f}/s")
    if etcd.process:
        print(
            f"etcd's memory: {procfs.size_bytes(procfs.fields(f'/proc/{etcd.process.pid}/status')['VmRSS']) // MIB} MiB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--vms-per-host", type=int, default=50)
    options = parser.parse_args()
    if min(options.hosts, options.vms_per_host) < 1:
        parser.error("--hosts and --vms-per-host must be at least 1")
    random.seed(1)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be in memory, where a sync costs nothing.
        etcd = Etcd(Path(folder), free_loopback_address())
        etcd.start()
        try:
            _measure(etcd, options.hosts, options.vms_per_host)
        finally:
            etcd.stop()


if __name__ == "__main__":
    main()
