"""A simulated VM, sink and switch around the real lifecycle, steps, gate and journal."""

import contextlib
import dataclasses
import os
import threading
import time
from types import SimpleNamespace

from seamless.config.settings import MIB, DaemonSettings, VmSettings
from seamless.hypervisor.machine import Hardware
from seamless.linux import procfs
from seamless.network.frames import SYN, parse
from seamless.network.wires import TapWire
from seamless.orchestrator.capacity.admission import Admission
from seamless.orchestrator.cycle import go_round, resume, tidy_up, traffic, wake
from seamless.orchestrator.cycle.cycle import Vm
from seamless.orchestrator.cycle.lifecycle import Lifecycle
from seamless.orchestrator.cycle.state import State
from seamless.orchestrator.cycle.steps import rehearse
from seamless.orchestrator.guest.guest import Guest
from seamless.orchestrator.sinks import copies
from seamless.orchestrator.sinks.placing import Sites
from seamless.orchestrator.store.events import Events
from seamless.orchestrator.store.journal import Journal
from seamless.orchestrator.vms.sink_news import SinkNews
from seamless.protocol import guest, tracer
from seamless.protocol.caller import NoAnswer
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.idle import GetSchedule, GetUsage, Schedule, Usage
from seamless.protocol.inventory import Firewall, Interface, Inventory, Process
from seamless.protocol.nic import Nic
from seamless.protocol.state import Delta, Snapshot, SocketDelta, Update
from seamless.service import faults
from seamless.service.workers import Workers
from seamless.sink.container import Sink
from seamless.swap_suspend import balloon, working_set
from seamless.swap_suspend import squeeze as squeezing
from seamless.swap_suspend.cap import Cap
from seamless.swap_suspend.cpu_weight import CpuWeight
from tests.shelf import Shelved
from tests.unit.samples import VM, VM_MAC, connection, listener, tcp

PATIENCE_SECONDS = 60
PAUSING = ("swap", "ram", "disk")
MEMORY_BYTES = 1024 * MIB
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
    makes_drafts=True,
)


class Part:
    def __init__(self, world):
        self.world = world


class Machine(Part, Shelved):
    now, left_bytes, marked = "running", MEMORY_BYTES, False

    def _change(self, allowed, state):
        self.world.expect(self.now in allowed, f"a VM that was {self.now} was to become {state}")
        self.world.point(f"libvirt.{state}")
        self.now = state

    def state(self):
        return self.now

    def revision(self):
        return 0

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
        self.world.point("libvirt.restore")
        self.now = "paused"

    def balloon_bytes(self):
        return self.left_bytes

    def set_balloon(self, left_bytes):
        self.left_bytes = left_bytes
        self.world.point("libvirt.balloon")

    def viewers(self):
        return 0

    def leases(self):
        return []

    def mark(self, parked):
        self.marked = parked

    def is_marked(self):
        return self.marked


class Agent(Part):
    outdates_drafts = False

    def __init__(self, world):
        super().__init__(world)
        self.frozen, self.hooks_ran = {}, False

    def use(self, *_):
        pass

    def is_missing(self, *_):
        return False

    def greet(self, _works):
        pass

    def ask(self, request, _reply=None, _timeout_seconds=0, _works=None):
        waits = isinstance(request, guest.SetClock) and self.world.machine.now == "paused"
        self.world.expect(waits or self.world.machine.now == "running", f"{request} was sent to a VM that did not run")
        reply = self._answer(request)
        self.world.point(f"agent.{type(request).__name__}", NoAnswer)
        return reply

    def _answer(self, request):
        match request:
            case guest.BeforePark():
                self.hooks_ran = True
            case guest.Checkpoint():
                self.asked = request
                sockets = tuple(SimpleNamespace(inode=inode, tcp=None) for inode in request.inodes)
                if isinstance(request, guest.Draft):
                    return Snapshot((), (), 0, 0, sockets)
                self.frozen[request.token] = COPIED[request.pids[0]].local.port
                return Snapshot((), sockets, 0, 0)
            case guest.CatchUp() if self.outdates_drafts:
                raise Refused("it has changed")
            case guest.CatchUp():
                return Update((), self._answer(guest.Checkpoint(**vars(self.asked))).sockets, 0, 0)
            case guest.Graft() if request.token in self.frozen:
                copy = self.world.tracer.copies.get(request.token)
                self.world.expect(copy != "exported" or request.delta.sockets, "an original thawed without its delta")
                del self.frozen[request.token]
            case guest.Finish():
                self.hooks_ran = False
        return {
            guest.Discover: INVENTORY,
            GetSchedule: Schedule(()),
            GetUsage: Usage(0, 0),
            guest.GetMemory: guest.Memory(MEMORY_BYTES, MEMORY_BYTES // 2),
            guest.PrepareRehearsal: Delta(),
            guest.Confirm: guest.Confirmation(""),
        }.get(type(request))


class PlainGuest(Guest):
    """It can do nothing beyond what every guest must."""

    kind = "plain"

    def inventory(self):
        return dataclasses.replace(INVENTORY, copy_obstacle="it has no agent")

    def usage(self, ignore):
        return Usage(0, 0)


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


class Site(Part):
    server = ""

    def __init__(self, world):
        super().__init__(world)
        self.running, self.ask_tracer = set(), world.tracer.call

    def check(self):
        pass

    def cpu_flags(self):
        return ()

    def start(self, name, _memory_bytes):
        self.running.add(name)
        self.world.point("docker.start")
        return Sink(name, 0, 0)

    def wire(self, *_):
        return TapWire(os.open(os.devnull, os.O_WRONLY))

    def takes_drafts(self):
        return True

    def restore(self, job, _read, catch_up):
        if job.snapshot.blanks:
            catch_up()
        self.ask_tracer(tracer.Adopt(job.token, (), (), ()), None)

    def trouble(self, _sink):
        return ""

    def resident_bytes(self, _sink):
        return 0

    def remove(self, name):
        self.running.discard(name)


class Diversion(Part):
    nic, mac, outer, inner, diverted, is_filtered = NIC, VM_MAC, -1, -1, False, False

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

    confirm_release = release

    def outlive_tap(self, _proceed):
        pass

    def follow(self, _nic):
        pass

    def set_filter(self, program):
        self.is_filtered = bool(program)

    def to_network(self, _frame):
        pass

    def to_vm(self, frame):
        packet = parse(frame)
        self.world.expect(not self.is_filtered, "a VM that ran was kept from its broadcasts")
        self.world.expect(packet.destination_port not in self.world.agent.frozen.values(), "a frozen port got data")
        if packet.seq:
            self.world.delivered.append(packet.seq)


class World:
    def __init__(self, folder, monkeypatch):
        self.violations, self.delivered, self.sent, self.wire = [], [], [], threading.Lock()
        self.on_point, self.points = lambda _: False, []
        self.machine, self.agent, self.tracer = Machine(self), Agent(self), Tracer(self)
        self.site, self.nic, self.journal = Site(self), Diversion(self), Journal(folder / "journal.db")
        self.folder, self.capped, self.settings = folder, False, VmSettings()
        self.weight = folder / "cpu.weight"
        self.weight.write_text("100")
        self._simulate_kernel(monkeypatch)
        settings = DaemonSettings(run_dir=folder)
        self.available_bytes, self.displaced, workers = 1 << 40, [], Workers()
        host = SimpleNamespace(
            settings=settings,
            journal=self.journal,
            events=Events(self.journal),
            sites=Sites(self.site, None, None, None, workers),
            admission=Admission(
                lambda: settings,
                lambda: self.available_bytes,
                lambda: ["idle"],
                lambda *park: self.displaced.append(park),
                workers,
            ),
            workers=workers,
            saved_folder=folder,
            vm_settings=lambda _: self.settings,
            diversions=lambda _: [self.nic],
            **dict.fromkeys(("on_change", "on_parked", "on_woke", "on_failure"), lambda *_: None),
        )
        self.lifecycle = Lifecycle(host, Vm("uuid", "vm", self.machine, self.agent, working_set.WorkingSet()))

    @property
    def history(self):
        return self.journal.history("uuid")

    def events(self, kind):
        return [event.message for _, event in self.journal.events_after(0) if event.kind == kind]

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
            return True

        hurried = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: time.sleep(seconds / 1000)})
        for owner, name, value in (
            (faults, "point", self.point),
            *((module, "time", hurried) for module in (go_round, resume, tidy_up)),
            (copies, "time", hurried),
            (traffic, "Pump", lambda _: SimpleNamespace(add=nothing, drain=nothing, close=nothing)),
            (traffic.Gate, "_to_sink", to_sink),
            (Hardware, "is_alive", lambda _: self.machine.now in ("running", "paused")),
            (procfs, "meminfo_bytes", lambda _: 1 << 40),
            (balloon, "worthwhile_bytes", lambda *_: 256 * MIB),
            *((module, "mapped_pages", lambda _: []) for module in (working_set, rehearse, wake)),
            (working_set, "shared_pages", lambda _: set()),
            (working_set, "read_back", nothing),
            (working_set, "page_out_together", nothing),
            (
                Cap,
                "squeeze_to_pages",
                lambda cap, _pid, _kept, floor_bytes, proceed: squeeze(cap, floor_bytes, proceed),
            ),
            (squeezing, "LOOK_SECONDS", 0.001),
            (CpuWeight, "of", lambda _: CpuWeight(str(self.weight), 100)),
            (Cap, "of", lambda _: Cap(str(self.folder), {})),
            (Cap, "squeeze", squeeze),
            (Cap, "past_zswap", lambda _: contextlib.nullcontext()),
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
        self.lifecycle.park(VmSettings(strategy=strategy), "a test", lambda *_: None)

    def send(self, port):
        with self.wire:
            self.sent.append(number := len(self.sent) + 1)
            frame = tcp(port, b"x", SYN, seq=number) if port == 80 else tcp(port, b"x", seq=number)
            if self.nic.diverted:
                self.lifecycle.cycle.traffic.gate.from_network(self.nic, frame)
            else:
                self.nic.to_vm(frame)

    def copy_needs_the_vm(self):
        if cycle := self.lifecycle.cycle:
            for group in cycle.log.record.groups:
                SinkNews(lambda: [cycle]).on_notice(tracer.Notice(group.token, "wake", "a call"))

    def assert_all_is_undone(self):
        cycle = self.lifecycle.cycle
        if cycle:
            cycle.course.wait(lambda: cycle.course.state is State.ENDED, PATIENCE_SECONDS)
        assert self.violations == []
        assert (self.machine.now, self.machine.left_bytes, self.machine.marked) == ("running", MEMORY_BYTES, False)
        assert (self.agent.frozen, self.agent.hooks_ran, self.capped) == ({}, False, False)
        assert (self.tracer.copies, self.site.running) == ({}, set())
        assert (self.nic.diverted, self.nic.outer) == (False, -1)
        assert self.weight.read_text() == "100"
        assert sorted(self.delivered) == self.sent
        with contextlib.closing(Journal(self.folder / "journal.db")) as reopened:
            assert (reopened.damage, reopened.parks_at_start) == ("", {})
