"""The real lifecycle, steps, gate and journal, around a simulated VM, under concurrent requests, traffic and faults."""

import contextlib
import itertools
import os
import random
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from seamless.linux import procfs
from seamless.network.frames import SYN, parse
from seamless.orchestrator import copies, faults, park, parking, wake
from seamless.orchestrator.admission import Admission
from seamless.orchestrator.events import Events
from seamless.orchestrator.journal import Journal
from seamless.orchestrator.lifecycle import Lifecycle
from seamless.orchestrator.settings import MIB, DaemonSettings, VmSettings
from seamless.orchestrator.sink_news import SinkNews
from seamless.protocol import guest, tracer
from seamless.protocol.caller import NoAnswer
from seamless.protocol.errors import Refused, RolledBack, SeamlessError
from seamless.protocol.idle import GetSchedule, Schedule
from seamless.protocol.inventory import Firewall, Interface, Inventory, Process
from seamless.protocol.nic import Nic
from seamless.protocol.state import Delta, Snapshot, SocketDelta
from seamless.swap_suspend import balloon, working_set
from seamless.swap_suspend.cap import Cap
from seamless.swap_suspend.machine import Hardware
from tests.unit.samples import VM, VM_MAC, connection, listener, tcp

PATIENCE_SECONDS = 60
MEMORY_BYTES = 1024 * MIB
STRATEGIES = ("swap", "ram", "disk")
NIC = Nic(VM_MAC.hex(":"), "vnet0", "br0", False)
COPIED = {10: connection(22, (10,)), 11: connection(6379, (11,))}
INVENTORY = Inventory(
    (Interface("eth0", 2, NIC.mac, 1500, (f"{VM}/24",), (), True),),
    (*COPIED.values(), listener(80, (12,))),
    tuple(Process(pid, f"gateway{pid}", "", MIB, ()) for pid in (10, 11, 12)),
    Firewall(),
    (),
    "",
    (),
)


class Part:
    def __init__(self, world):
        self.world = world


class Machine(Part):
    now, left_bytes, marked = "running", MEMORY_BYTES, False

    def _change(self, allowed, state):
        self.world.expect(self.now in allowed, f"a VM that was {self.now} was to become {state}")
        self.world.point(f"libvirt.{state}")
        self.now = state

    def state(self):
        return self.now

    def busy_with(self):
        return ""

    def hardware(self):
        return Hardware("uuid", os.getpid(), MEMORY_BYTES, (NIC,), "channel", True)

    def pause(self):
        self._change(("running",), "paused")

    def resume(self):
        self._change(("running", "paused"), "running")

    def save(self):
        self._change(("paused",), "saved")

    def restore_paused(self):
        self.now = "paused"

    def balloon_bytes(self):
        return self.left_bytes

    def set_balloon(self, left_bytes):
        self.left_bytes = left_bytes
        self.world.point("libvirt.balloon")

    def mark(self, parked):
        self.marked = parked


class Agent(Part):
    def __init__(self, world):
        super().__init__(world)
        self.frozen, self.hooks_ran = {}, False

    def use(self, *_):
        pass

    def greet(self):
        pass

    def ask(self, request, _reply=None, _timeout_seconds=0):
        self.world.expect(self.world.machine.now == "running", f"{request} was sent to a VM that did not run")
        reply = self._answer(request)
        self.world.point(f"agent.{type(request).__name__}", NoAnswer)
        return reply

    def tell(self, request, _timeout_seconds=0):
        self.ask(request)

    def _answer(self, request):
        match request:
            case guest.BeforePark():
                self.hooks_ran = True
            case guest.Checkpoint():
                self.frozen[request.token] = COPIED[request.pids[0]].local.port
                return Snapshot((), tuple(SimpleNamespace(inode=inode) for inode in request.inodes), 0, 0)
            case guest.Graft() if request.token in self.frozen:
                copy = self.world.tracer.copies.get(request.token)
                self.world.expect(copy != "exported" or request.delta.sockets, "an original thawed without its delta")
                del self.frozen[request.token]
            case guest.Finish():
                self.hooks_ran = False
        return {
            guest.Discover: INVENTORY,
            GetSchedule: Schedule(()),
            guest.GetMemory: guest.Memory(MEMORY_BYTES, MEMORY_BYTES // 2),
            guest.PrepareRehearsal: Delta(),
            guest.Confirm: guest.Confirmation(""),
        }.get(type(request))


class Tracer(Part):
    def __init__(self, world):
        super().__init__(world)
        self.copies = {}

    def call(self, request, _reply):
        if isinstance(request, tracer.Discard):
            return self.copies.pop(request.token, None)
        self.world.expect(request.token in self.world.agent.frozen, f"{request} while the original ran")
        self.world.point(f"tracer.{type(request).__name__}")
        states = {tracer.Adopt: "stopped", tracer.Start: "running", tracer.Export: "exported"}
        self.copies[request.token] = states[type(request)]
        return tracer.Exported(Delta(sockets=(SocketDelta(1, timestamp=1),)), ())


class Sink:
    network = "namespace"

    def is_alive(self):
        return True

    def resident_bytes(self):
        return 0


class Containers(Part):
    def __init__(self, world):
        super().__init__(world)
        self.running = set()

    def check(self):
        pass

    def is_listening(self):
        return True

    def start(self, name, _memory_bytes):
        self.running.add(name)
        self.world.point("docker.start")
        return Sink()

    def remove(self, name):
        self.running.discard(name)


class Diversion(Part):
    nic, mac, outer, inner, diverted = NIC, VM_MAC, -1, -1, False

    def check(self, tap_will_vanish):
        pass

    def open(self):
        self.outer = self.inner = 0

    def close(self):
        self.world.expect(not self.diverted, "the gate was closed while traffic still went to it")
        self.outer = self.inner = -1

    def divert(self):
        with self.world.wire:
            self.diverted = True
        self.world.point("switch.divert")

    def release(self):
        self.world.point("switch.release")
        with self.world.wire:
            self.diverted = False

    def outlive_tap(self):
        pass

    def follow(self, _nic):
        pass

    def to_network(self, _frame):
        pass

    def to_vm(self, frame):
        packet = parse(frame)
        self.world.expect(packet.destination_port not in self.world.agent.frozen.values(), "a frozen port got data")
        if packet.seq:
            self.world.delivered.append(packet.seq)


class World:
    def __init__(self, folder, monkeypatch):
        self.violations, self.delivered, self.sent, self.wire = [], [], [], threading.Lock()
        self.on_point, self.points = lambda _: False, []
        self.machine, self.agent, self.tracer = Machine(self), Agent(self), Tracer(self)
        self.containers, self.nic, self.journal = Containers(self), Diversion(self), Journal(folder / "journal.db")
        self.folder, self.capped = folder, False
        self._simulate_kernel(monkeypatch)
        settings = DaemonSettings(run_dir=folder)
        host = SimpleNamespace(
            settings=settings,
            journal=self.journal,
            events=Events(self.journal),
            containers=self.containers,
            tracer=self.tracer,
            admission=Admission(lambda: settings, lambda: 1 << 40, list, print),
            diversions=lambda _: [self.nic],
            **dict.fromkeys(("on_parked", "on_woke", "on_failure"), lambda *_: None),
        )
        self.lifecycle = Lifecycle(host, parking.Vm("vm", self.machine, self.agent, working_set.WorkingSet()))

    def _simulate_kernel(self, monkeypatch):
        def nothing(*_, **__):
            pass

        def squeeze(_cap, _target_bytes, proceed):
            self.capped = True
            self.point("cap.squeeze")
            proceed()
            self.capped = False

        def to_sink(_gate, held):
            self.delivered.append(held.packet.seq)

        hurried = SimpleNamespace(**vars(time) | {"sleep": lambda _: time.sleep(0)})
        restorer = SimpleNamespace(restore=lambda *_: contextlib.nullcontext(((), ())))
        for owner, name, value in (
            (faults, "point", self.point),
            (wake, "time", hurried),
            (copies, "time", hurried),
            (park, "Restorer", lambda *_: restorer),
            (parking, "Pump", lambda _: SimpleNamespace(add=nothing, drain=nothing, close=nothing)),
            (parking, "open_sink_tap", lambda *_: os.open(os.devnull, os.O_WRONLY)),
            (parking.Gate, "_to_sink", to_sink),
            (parking.Parking, "guest_is_there", lambda _: self.machine.now != "saved"),
            (procfs, "meminfo_bytes", lambda _: 1 << 40),
            (balloon, "worthwhile_bytes", lambda *_: 256 * MIB),
            (working_set, "mapped_pages", lambda _: []),
            (working_set, "prefetch", nothing),
            (Cap, "of", lambda _: Cap(str(self.folder), {})),
            (Cap, "squeeze", squeeze),
            (Cap, "lift", lambda _: setattr(self, "capped", False)),
        ):
            monkeypatch.setattr(owner, name, value)

    def expect(self, condition, otherwise):
        """An assertion would be swallowed by a wake, which survives everything."""
        if not condition:
            self.violations.append(otherwise)

    def point(self, name, error=SeamlessError):
        self.points.append(name)
        if self.on_point(name):
            raise error(f"{name} failed")

    def park(self, strategy):
        self.lifecycle.park(VmSettings(strategy=strategy), "a test", lambda _: None)

    def send(self, port):
        with self.wire:
            self.sent.append(number := len(self.sent) + 1)
            frame = tcp(port, flags=SYN, seq=number) if port == 80 else tcp(port, b"x", seq=number)
            if self.nic.diverted:
                self.lifecycle.cycle.parking.gate.from_network(self.nic, frame)
            else:
                self.nic.to_vm(frame)

    def copy_needs_the_vm(self):
        if cycle := self.lifecycle.cycle:
            for group in cycle.parking.record.groups:
                SinkNews(lambda: [cycle.parking]).on_notice(tracer.Notice(group.token, "wake", "a call"))

    def assert_all_is_undone(self):
        cycle = self.lifecycle.cycle
        assert not cycle or cycle.ended.wait(PATIENCE_SECONDS)
        assert self.violations == []
        assert (self.machine.now, self.machine.left_bytes, self.machine.marked) == ("running", MEMORY_BYTES, False)
        assert (self.agent.frozen, self.agent.hooks_ran, self.capped) == ({}, False, False)
        assert (self.tracer.copies, self.containers.running) == ({}, set())
        assert (self.nic.diverted, self.nic.outer) == (False, -1)
        assert sorted(self.delivered) == self.sent
        with contextlib.closing(Journal(self.folder / "journal.db")) as reopened:
            assert (reopened.damage, reopened.parks_at_start) == ("", {})


@pytest.fixture
def world(tmp_path, monkeypatch, caplog):
    world = World(tmp_path, monkeypatch)
    with contextlib.closing(world.journal):
        yield world
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_keepalive_goes_to_the_copy_and_a_new_connection_wakes_the_vm(world, strategy):
    world.park(strategy)
    world.send(22)
    assert world.machine.now == ("saved" if strategy == "disk" else "paused")
    assert (list(world.tracer.copies.values()), world.delivered) == (["running"] * 2, [1])
    world.send(80)
    world.assert_all_is_undone()
    assert (world.lifecycle.history.wakes, world.lifecycle.history.last_wake.kind) == (1, "traffic")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("trouble", ["failure", "traffic"])
def test_trouble_at_each_point_of_a_cycle_leaves_nothing_behind(world, strategy, trouble):
    def go_round():
        with contextlib.suppress(Refused, RolledBack):
            world.park(strategy)
        world.lifecycle.wake("a test")
        world.assert_all_is_undone()

    go_round()
    for troubled in range(len(world.points)):
        passed = itertools.count()

        def on_point(_name, passed=passed, troubled=troubled):
            if next(passed) == troubled:
                world.send(22)
                if trouble == "failure":
                    return True
                world.send(80)
            return False

        world.on_point = on_point
        go_round()


def test_a_vm_that_is_kept_awake_is_woken_and_not_parked(world):
    world.park("swap")
    with world.lifecycle.keep_awake("a backup"), pytest.raises(Refused, match="kept awake for a backup"):
        world.park("swap")
    world.assert_all_is_undone()


@pytest.mark.parametrize("seed", range(12))
def test_concurrent_parks_wakes_traffic_and_faults_end_with_the_vm_running(world, seed):
    """The seed fixes what each thread does and which passes of each point fail, but not how the threads interleave."""
    passes, errors = Counter(), []

    def on_point(name):
        passes[name] += 1
        time.sleep(0)
        # Never at three passes in a row, as an undo is only tried so often.
        return passes[name] % 3 and random.Random(f"{seed} {name} {passes[name]}").random() < 0.03 * (seed % 3)

    def keep_awake():
        with world.lifecycle.keep_awake("a backup"):
            world.expect(world.machine.now == "running", "a VM that was kept awake did not run")

    parks = [lambda strategy=strategy: world.park(strategy) for strategy in STRATEGIES]
    traffic = [lambda port=port: world.send(port) for port in (22, 22, 6379, 6379, 80)]
    wakes = [lambda: world.lifecycle.wake("a test"), keep_awake, world.copy_needs_the_vm]

    def act(number, actions):
        chance = random.Random(f"{seed} {number}")
        for _ in range(15):
            time.sleep(chance.random() * 0.02)
            try:
                chance.choice(actions)()
            except (Refused, RolledBack):
                pass
            except Exception as error:
                errors.append(error)

    world.on_point = on_point
    roles = enumerate((parks, parks + wakes, traffic, traffic + wakes))
    threads = [threading.Thread(target=act, args=role, daemon=True) for role in roles]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE_SECONDS)
        assert not thread.is_alive()
    world.lifecycle.wake("the end")
    assert errors == []
    world.assert_all_is_undone()
