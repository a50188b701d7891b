"""Park and wake again and again, with random faults, under connections that check their own data.

Our services are killed in the first half only, so that the second shows whether they leak.
"""

import collections
import contextlib
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import pytest

from seamless.client import SeamlessError
from seamless.linux import procfs
from tests.driving import ask, eventually
from tests.leaks import assert_nothing_left
from tests.process.points import park_points, wake_points
from tests.process.traffic import NumberedTraffic
from tests.victims import sink_pid

MOST_GROWTH = 0.05  # of a service's memory


@dataclass(frozen=True)
class Rig:
    faults: Path
    daemon: Callable[[], int]
    tracer: Callable[[], int]
    revive_daemon: Callable[[], None]
    kill_agent: Callable[[], None]
    agent_usage: Callable[[], tuple[int, int]]
    starved_guest: Callable[[], contextlib.AbstractContextManager]


def usage_in_guest(vm, pid):
    """Like `usage`, of a process in the guest. `pid` is a shell's expression."""
    script = f"cd /proc/{pid}; awk '/RssAnon|VmSwap/ {{n += $2}} END {{print n * 1024}}' status; ls fd | wc -l"
    return tuple(map(int, vm.run(script).split()))


@contextlib.contextmanager
def filled(vm, folder, command):
    """A file of zeros that `command` writes to a tmpfs in the guest."""
    vm.run(f"{command} > {folder}/filler || true")
    try:
        yield
    finally:
        vm.run(f"rm {folder}/filler")


def usage(pid):
    """Bytes of its own memory, in RAM or swap, and open descriptors."""
    status = procfs.fields(f"/proc/{pid}/status")
    return sum(procfs.size_bytes(status[name]) for name in ("RssAnon", "VmSwap")), len(os.listdir(f"/proc/{pid}/fd"))


class Soak:
    def __init__(self, vm, rig, strategy, bridge_kind, mean_gap_seconds):
        self.vm, self.rig, self.strategy, self.bridge_kind = vm, rig, strategy, bridge_kind
        self.seed = int(os.environ.get("SEAMLESS_SOAK_SEED", random.randrange(10**6)))
        self.chance, self.counts = random.Random(self.seed), collections.Counter()
        self.points = [*park_points(strategy), *wake_points(strategy)]
        self.traffic = NumberedTraffic(vm, self.seed, mean_gap_seconds)
        self.keeper = vm.connect(7000)
        self.keeper.settimeout(150)
        self.login = vm.login("-oServerAliveInterval=0")  # Silent in the sink, so it must survive every fault.
        self.shell = self.login.run("KEPT=yes; echo $$ $KEPT")
        self.digest = ask(self.keeper, "grow 2")
        started = time.monotonic()
        self.go_round()
        self.round_seconds = time.monotonic() - started

    def run(self, cycles):
        print(f"SEAMLESS_SOAK_SEED={self.seed}")
        started, readings = time.monotonic(), []
        for cycle in range(1, cycles + 1):
            kills = [self.kill_daemon, self.kill_daemon, self.lose_copies, self.kill_agent] * (cycle <= cycles // 2)
            hardships = [self.load_host, self.starve_guest, self.stall_daemon]
            trouble = self.chance.choice([*[self.go_round] * 4, *[self.fail, self.delay] * 3, *hardships, *kills])
            print(cycle, trouble.__name__, flush=True)
            self.counts[trouble.__name__] += 1
            trouble()
            self.settle()
            assert ask(self.keeper, "steps-back") == "0"
            if cycle % 10 == 0:
                assert (ask(self.keeper, "digest"), self.login.run("echo $$ $KEPT")) == (self.digest, self.shell)
            if cycle > cycles * 0.6 and cycle % max(1, cycles // 50) == 0:
                readings.append(self.measure())
        messages = self.traffic.check(datagrams_may_be_lost=True)
        assert len(self.vm.events("connections_lost")) <= self.counts["lose_copies"]
        print(f"{cycles} cycles in {time.monotonic() - started:.0f} s: {dict(self.counts)}")
        print(f"{messages} messages; datagrams sent and answered: {self.traffic.datagrams()}")
        self.assert_flat(readings)

    @staticmethod
    def assert_flat(readings):
        half, growing = len(readings) // 2, []
        for name in readings[0]:
            sizes, descriptors = zip(*(reading[name] for reading in readings), strict=True)
            print(name, "KiB:", *(size >> 10 for size in sizes), "descriptors:", *descriptors)
            if median(sizes[half:]) > median(sizes[:half]) * (1 + MOST_GROWTH):
                growing.append(f"the memory of the {name}")
            if median(descriptors[half:]) > median(descriptors[:half]) + 1:
                growing.append(f"the descriptors of the {name}")
        assert not growing

    def measure(self):
        return {"daemon": usage(self.rig.daemon()), "tracer": usage(self.rig.tracer()), "agent": self.rig.agent_usage()}

    def settle(self):
        self.vm.wake()
        assert not self.vm.is_paused()
        assert_nothing_left(self.bridge_kind)

    def go_round(self):
        with contextlib.suppress(SeamlessError):
            self.vm.api.park(self.vm.name, strategy=self.strategy)
            self.counts["parked"] += 1
            time.sleep(self.chance.uniform(0, 0.3))
        with contextlib.suppress(SeamlessError):
            self.vm.api.wake(self.vm.name)

    def _with_fault(self, point, action):
        print(" ", point, action, flush=True)
        (draft := self.rig.faults.with_name("draft")).write_text(str(action))
        draft.rename(armed := self.rig.faults / point)
        self.go_round()
        deadline = time.monotonic() + 3  # An undo comes after the wake, and a park that turned round skips points.
        while armed.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        try:
            armed.unlink()
        except FileNotFoundError:
            self.counts["faults fired"] += 1
            return True
        return False

    def fail(self):
        # A failed export is the loss of the copies, which `lose_copies` checks.
        self._with_fault(self.chance.choice([each for each in self.points if each != "wake.export"]), "fail")

    def delay(self):
        self._with_fault(self.chance.choice(self.points), round(self.chance.uniform(0.05, 0.5), 2))

    def load_host(self):
        with contextlib.ExitStack() as load:
            for _ in range(2 * os.cpu_count()):
                process = load.enter_context(subprocess.Popen(["timeout", "300", "sha256sum", "/dev/zero"]))
                load.callback(process.terminate)
            self.go_round()

    def starve_guest(self):
        with self.rig.starved_guest():
            self.go_round()

    def stall_daemon(self):
        daemon = self.rig.daemon()
        with ThreadPoolExecutor() as pool:
            after_seconds, seconds = self.chance.uniform(0, self.round_seconds), self.chance.uniform(0.5, 5)
            going = pool.submit(self.go_round)
            time.sleep(after_seconds)
            os.kill(daemon, signal.SIGSTOP)
            try:
                time.sleep(seconds)
            finally:
                os.kill(daemon, signal.SIGCONT)
            going.result()

    def kill_daemon(self):
        daemon = self.rig.daemon()
        if self._with_fault(self.chance.choice(self.points), "kill"):
            self.rig.revive_daemon()
            eventually(lambda: self.rig.daemon() != daemon and self.vm.answers(), 60)

    def kill_agent(self):
        self.rig.kill_agent()

    def lose_copies(self):
        """Only the connection that spoke to its copy may be lost, and it must be reset."""
        with self.traffic.silent():
            moved = self.vm.connect(7000)
            assert ask(moved, "set colour white") == "stored"
            time.sleep(0.3)  # for the last acknowledgements
            self.vm.park(strategy=self.strategy)
            assert ask(moved, "set colour black") == "stored"
            self.vm.stays_parked()
            os.kill(self.chance.choice([self.rig.tracer, sink_pid])(), signal.SIGKILL)
            self.vm.woke()
            with moved, pytest.raises(ConnectionResetError):
                moved.recv(1)
            assert ask(self.keeper, "get colour") == "white"
