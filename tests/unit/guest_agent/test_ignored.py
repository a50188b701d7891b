"""What the agent leaves out of its counters, on a simulated /proc and cgroup tree."""

import os
import shutil
import socket
import time
from collections import Counter

import pytest

from seamless.config.settings import MIB, VmSettings
from seamless.guest_agent import socket_table
from seamless.guest_agent.ignored_sockets import IgnoredSockets
from seamless.guest_agent.usage import UsageMeter
from seamless.orchestrator.idle.activity import Activity, Sample, observe
from seamless.orchestrator.idle.backoff import Backoff
from seamless.orchestrator.idle.policy import Agenda, decide
from seamless.orchestrator.idle.process_rules import ignore_rules
from seamless.protocol.inventory import Socket
from seamless.protocol.state import Endpoint
from tests.unit.guest_agent.test_usage import write
from tests.unit.orchestrator.idle.test_policy import NOON

SETTINGS = VmSettings(idle_after_seconds=20)
DOCKERD, PROXY, SHIM, SERVER, CHRONYD, APT = range(5_000_001, 5_000_007)  # beyond any real PID


class Guest:
    def __init__(self, root):
        self.root, self.meter, self.now = root, UsageMeter(root), 0
        self.cpu, self.disk, self.reaped = Counter(), Counter(), Counter()
        self.processes = {
            DOCKERD: ("dockerd", "docker.service", 1),
            PROXY: ("docker-proxy", "docker.service", DOCKERD),
            SHIM: ("containerd-shim", "containerd.service", 1),
            SERVER: ("a (web) server", "docker-0123.scope", SHIM),
            CHRONYD: ("chronyd", "rc-local.service", 1),
        }
        write(root / "proc/net/unix", "Num RefCount Protocol Flags Type St Inode Path\n")
        for directory in ("run/seamless-agent", "sys/block/vda/device", "sys/dev/block/8:0/device"):
            (root / directory).mkdir(parents=True)

    def work(self, pid, cpu_seconds, disk_bytes=0, by_a_child=False):
        for account in ("all", self.processes[pid][1], *([] if by_a_child else [pid])):
            self.cpu[account] += cpu_seconds
            self.disk[account] += disk_bytes

    def measure(self):
        write(self.root / "proc/stat", f"cpu  {self.cpu['all'] * 100:.0f} 0 0 0 0 0 0\n")
        write(self.root / "proc/diskstats", f"8 0 vda 1 0 {self.disk['all'] // 512} 0 1 0 0\n")
        for pid, (name, unit, parent) in self.processes.items():
            stat = f"{pid} ({name}) S {parent} 0 0 0 0 0 0 {self.reaped[pid]} 0 0 {self.cpu[pid] * 100:.0f}{' 0' * 8}"
            write(self.root / f"proc/{pid}/stat", stat)
            write(self.root / f"proc/{pid}/io", f"read_bytes: {self.disk[pid]}\nwrite_bytes: 0\n")
            write(self.root / f"proc/{pid}/cgroup", f"0::/system.slice/{unit}\n")
            cgroup = self.root / "sys/fs/cgroup/system.slice" / unit
            write(cgroup / "cpu.stat", f"usage_usec {self.cpu[unit] * 1e6:.0f}\n")
            write(cgroup / "io.stat", "".join(f"{n}:0 rbytes={self.disk[unit]} wbytes=0 rios=9\n" for n in (8, 253)))
        return self.meter.measure(ignore_rules(SETTINGS))

    def reasons(self, each_interval):
        activity = Activity(0, Sample(0, self.measure()))
        for self.now in range(5, 121, 5):
            each_interval()
            activity = observe(activity, Sample(self.now, self.measure()), SETTINGS)
            yield decide(activity, Agenda(), Backoff(), SETTINGS, NOON).reason

    def check_health(self):
        """Every 30 s, across two samples."""
        if self.now % 30 in (10, 15):
            self.work(DOCKERD, 0.3, MIB)
            self.work(SHIM, 0.4, 5 * MIB, by_a_child=True)
            self.work(SERVER, 1.0, 2 * MIB, by_a_child=True)
            self.reaped[SHIM] += 100


@pytest.fixture
def guest(tmp_path, monkeypatch):
    guest = None
    monkeypatch.setattr(os, "times", lambda: os.times_result((0, 0, 0, 0, 0)))
    monkeypatch.setattr(time, "monotonic", lambda: guest.now if guest else 0)
    guest = Guest(tmp_path)
    return guest


def test_health_checks_are_no_use(guest):
    assert list(guest.reasons(guest.check_health))[-1] == "idle for 2m"


@pytest.mark.parametrize("cpu_seconds", [1, 5])
def test_a_container_that_computes_between_its_health_checks_never_parks(guest, cpu_seconds):
    reasons = list(guest.reasons(lambda: (guest.check_health(), guest.work(SERVER, cpu_seconds))))
    assert not [reason for reason in reasons if reason.startswith("idle")]
    assert reasons[-1] == f"last used just now, by CPU load of {cpu_seconds * 20}%; it parks after 20s without use"


def test_units_and_lone_processes_are_left_out_but_an_exception_within_a_unit_is_not(guest):
    guest.measure()
    guest.work(DOCKERD, 8, 8 * MIB, by_a_child=True)
    guest.work(CHRONYD, 4, 4 * MIB)
    guest.work(PROXY, 2, 2 * MIB)
    guest.work(SERVER, 1, MIB)
    usage = guest.measure()
    assert (usage.cpu_busy_seconds, usage.disk_bytes) == (3, 3 * MIB)


def test_a_package_unit_is_named_and_left_out_from_its_start_to_its_end(guest):
    guest.measure()
    guest.processes[APT] = ("apt-get", "apt-daily.service", 1)
    guest.work(APT, 4)
    usage = guest.measure()
    assert (usage.cpu_busy_seconds, usage.package_units) == (0, ("apt-daily.service",))
    guest.work(APT, 3)
    del guest.processes[APT]
    shutil.rmtree(guest.root / f"proc/{APT}")
    usage = guest.measure()
    assert (usage.cpu_busy_seconds, usage.package_units) == (0, ())


def test_only_the_sockets_of_ignored_processes_are_reported(monkeypatch):
    with socket.socket() as held:
        own, other = (
            Socket(inode, "tcp", "established", Endpoint("192.0.2.10", 40000), Endpoint("192.0.2.7", 514))
            for inode in (os.fstat(held.fileno()).st_ino, 1)
        )
        monkeypatch.setattr(socket_table, "outward_sockets", lambda: [own, other])
        assert IgnoredSockets().read({os.getpid()}) == (own,)
