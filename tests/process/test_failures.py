"""Whatever fails, the VM ends up serving and nothing is left behind. The `vm` fixture checks the second part."""

import contextlib
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from seamless.client import RolledBack, SeamlessError, UnknownVm
from seamless.lab import layout
from seamless.linux.programs import run
from seamless.linux.waiting import wait_until
from seamless.protocol.api import STRATEGIES
from seamless.protocol.guest import ABANDONED_SECONDS
from tests.driving import ask, eventually, on_client, read_until, supervisor_stopped
from tests.leaks import assert_nothing_left, leftovers
from tests.process.host import RUN
from tests.process.points import park_points, wake_points
from tests.process.traffic import NumberedTraffic
from tests.victims import container_pid, sink_pid, sinks, tracer_pid

OFTEN = ("-oServerAliveInterval=1", "-oServerAliveCountMax=15")


def cycle_through_fault(host, vm, point, action):
    def passes_it():
        """Traffic may turn a park round before it gets there."""
        for request in (vm.api.park, vm.api.wake):
            with contextlib.suppress(SeamlessError):
                request(vm.name)
        return wait_until(lambda: host.fired(point), 3)  # An undo comes after the wake.

    host.arm(point, action)
    eventually(lambda: host.fired(point) or passes_it(), 60, lambda: point)
    if action == "kill":
        host.process.wait(10)
        host.start()
    vm.wake()


def points_of(strategy):
    """Up to its own first step a deeper park is the same as `ram`."""
    parks, shared = park_points(strategy), park_points("ram") if strategy != "ram" else ()
    return [*itertools.dropwhile(shared.__contains__, parks), *wake_points(strategy)]


@pytest.mark.parametrize(
    ("action", "strategy"),
    [
        pytest.param(action, strategy, marks=[pytest.mark.long] * (action == "kill" and strategy != "ram"))
        for action in ("fail", "kill")
        for strategy in STRATEGIES
    ],
)
def test_a_fault_at_any_point_loses_no_connection(host, vm, bridge_kind, action, strategy):
    vm.policy(strategy=strategy)
    vm.start_gateway("store.py", "epoll", "udp")
    traffic = NumberedTraffic(vm, seed=4, mean_gap_seconds=0.1)
    # A failed export is the loss of the copies, which has a test of its own.
    for point in [each for each in points_of(strategy) if (each, action) != ("wake.export", "fail")]:
        cycle_through_fault(host, vm, point, action)
        assert not vm.is_paused(), point
        assert_nothing_left(bridge_kind, vm.frozen_cgroups)
    traffic.check(datagrams_may_be_lost=action == "kill")
    assert vm.events("connections_lost") == []


@pytest.mark.open_vswitch
def test_recovery_leaves_alone_a_port_whose_name_is_now_another_vms(host, make_vm):
    def ofctl(*arguments):
        return run(*layout.on_host(), "ovs-ofctl", *arguments)

    gone = make_vm()
    gone.park()
    host.kill()
    make_vm.destroy(gone)
    heir = make_vm(station=gone.station)
    assert heir.port == gone.port
    ofctl("mod-port", layout.BRIDGE, heir.port, "no-forward")  # as its own park would
    host.start()
    with heir.api.keep_awake(heir.name):
        assert "NO_FWD" in ofctl("dump-ports-desc", layout.BRIDGE, heir.port)
    ofctl("mod-port", layout.BRIDGE, heir.port, "forward")


@pytest.mark.network
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_vm_stays_parked_across_a_restart_of_the_daemon(host, vm, ending):
    vm.start_sshd()
    login = vm.login(*OFTEN)
    shell = login.run("echo $$")
    vm.park()
    getattr(host, ending)()
    host.start()
    vm.stays_parked(3)
    assert login.run("echo $$") == shell
    vm.woke()


@pytest.mark.parametrize("victim", [tracer_pid, sink_pid, container_pid])
def test_when_the_copies_die_only_connections_that_moved_are_reset(vm, victim):
    vm.start_gateway("store.py", "epoll")
    moved, still = vm.connect(7000), vm.connect(7000)
    assert ask(still, "set colour white") == "stored"
    vm.park()
    assert ask(moved, "set colour black") == "stored"
    os.kill(victim(), signal.SIGKILL)
    vm.woke()
    with pytest.raises(ConnectionResetError):
        moved.recv(1)
    assert len(vm.events("connections_lost")) == 1
    assert ask(still, "get colour") == "white"  # The write that the copy acknowledged is gone.


def test_a_write_is_carried_home_within_seconds_and_outlives_the_next_sink(vm):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    vm.park()
    assert ask(link, "set colour black") == "stored"
    eventually(lambda: len(vm.events("parked")) == 2)
    assert vm.status().last_wake.cause.startswith("a stand-in copy received TCP data from 198.18.0.2")
    os.kill(sink_pid(), signal.SIGKILL)
    eventually(lambda: len(vm.events("woke")) == 2)
    assert ask(link, "get colour") == "black"


def test_when_dockerd_dies_the_vm_wakes_with_its_connections(vm):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    vm.park()
    assert ask(link, "set colour grey") == "stored"
    with supervisor_stopped():
        os.kill(layout.service_pid("dockerd"), signal.SIGKILL)
        assert vm.woke() == "dockerd ended"
        assert ask(link, "get colour") == "grey"
        assert vm.park().sink_bytes == 0
        assert "no stand-in copy can be made: Docker at" in vm.gateway("python3").reason
        assert ask(link, "get colour") == "grey"
    eventually(lambda: vm.api.park(vm.name, dry_run=True).gateways[0].mode == "copy", 60)


def test_an_agent_that_was_killed_while_its_gateways_were_frozen_grafts_them(vm):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    vm.park()
    assert ask(link, "set colour pink") == "stored"
    agent = (vm.root / "run/agent.pid").read_text()
    (vm.root / "run/restart-seconds").write_text("3")
    run("nsenter", f"--target={vm.pid}", "--pid", "sh", "-c", f"kill -9 {agent}")
    vm.wake()
    assert ask(link, "get colour") == "pink"


def test_a_guest_whose_agent_hangs_is_parked_without_it(vm):
    vm.run("kill -STOP $(cat /run/agent.pid)")
    assert vm.park().guest == "none"
    vm.wake()
    vm.run("kill -CONT $(cat /run/agent.pid)")
    assert vm.park().guest == "agent"


def test_an_unknown_vm_is_named_and_repeats_are_harmless(vm):
    with pytest.raises(UnknownVm, match="no VM named 'nonesuch'"):
        vm.api.park("nonesuch")
    vm.wake()
    assert vm.park().parked_at == vm.park().parked_at
    vm.wake()
    vm.wake()
    vm.woke()


def test_a_dry_run_changes_nothing(vm, bridge_kind):
    vm.start_gateway("store.py", "epoll")
    vm.connect(7000)
    status = vm.api.park(vm.name, dry_run=True)
    assert (status.state, [gateway.mode for gateway in status.gateways]) == ("running", ["copy"])
    assert (leftovers(bridge_kind), vm.frozen_cgroups()) == ([], [])


def test_a_failed_restore_makes_a_guard_and_the_client_hears_nothing(host, vm):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    vm.park()
    vm.wake()
    cached = list((host.journal.parent / "files/by-hash").iterdir())
    for path in cached:  # CRIU fails at its very end, when it sets the copy's program.
        path.chmod(0o400)
    try:
        vm.park()
    finally:
        for path in cached:
            path.chmod(0o500)
    assert "criu restore ended with status 1" in vm.gateway("python3").reason
    assert (vm.status().sink_bytes, sinks()) == (0, [])
    assert " 0% packet loss" in on_client("ping", "-c2", "-i0.2", vm.station.ipv4)
    vm.stays_parked()
    assert ask(link, "n 0") == "0"


def test_a_damaged_journal_wakes_the_vm(host, vm):
    vm.start("nginx", 80)
    vm.start_gateway("store.py", "epoll")
    vm.connect(7000)
    vm.park()
    host.kill()
    for path in host.journal.parent.glob("journal.db*"):
        path.write_bytes(b"not a database" * 1000)
    host.start()
    eventually(lambda: not vm.is_paused())
    assert vm.get().startswith("HTTP/1.1 200 OK")
    assert ask(vm.connect(7000), "ping") == "pong"
    assert "the journal was damaged" in host.log.read_text()


def test_what_a_forgotten_park_of_a_vanished_vm_left_is_removed(host, vm, bridge_kind):
    vm.start_gateway("store.py", "epoll")
    vm.connect(7000)
    vm.park()
    host.kill()
    for path in host.journal.parent.glob("journal.db*"):
        path.unlink()
    (vm.folder / "facts.json").rename(vm.folder / "hidden.json")
    run(*layout.on_host(), "sh", "-c", f"mkdir {RUN}/seamless-gone && touch {RUN}/seamless-gone/pages.img")
    try:
        assert leftovers(bridge_kind)
        host.start()
        if bridge_kind == "ovs":  # A VM that has really gone takes its port's settings with it.
            run(*layout.on_host(), "ovs-ofctl", "mod-port", layout.BRIDGE, vm.port, "forward")
        assert_nothing_left(bridge_kind)
    finally:
        (vm.folder / "hidden.json").rename(vm.folder / "facts.json")
    (vm.freezer / "cgroup.freeze").write_text("0")
    vm.park()


def test_a_full_disk_refuses_a_park_and_never_a_wake(host, vm):
    vm.start_gateway("store.py", "epoll")
    link, state = vm.connect(7000), host.journal.parent
    host.stop()
    run(*layout.on_host(), "mount", "-t", "tmpfs", "-o", "size=64M", "small", state)
    try:
        host.start()
        vm.park()
        assert ask(link, "set colour red") == "stored"
        run(*layout.on_host(), "sh", "-c", f"! cat /dev/zero > {state}/filler")
        assert (ask(link, "open"), ask(link, "get colour")) == ("True", "red")
        with pytest.raises(RolledBack, match="check the room on its disk"):
            vm.park()
        assert ask(link, "get colour") == "red"
        run(*layout.on_host(), "rm", state / "filler")
        vm.park()
        vm.wake()
        eventually(lambda: not vm.frozen_cgroups())
    finally:
        host.stop()
        run(*layout.on_host(), "umount", "--lazy", state)


def test_a_client_that_gives_up_during_a_park_is_reported(host, vm):
    vm.start_sshd()
    login = vm.login("-oServerAliveInterval=1", "-oServerAliveCountMax=2")
    vm.policy(hold_deadline="20s")
    host.arm("park.hand-over", 5)
    with pytest.raises(RolledBack, match=r"The VM runs again, but 198\.18\.0\.2 port \d+ hung up after \d s"):
        vm.park()
    assert (login.process.wait(10), len(vm.events("connections_lost"))) == (255, 1)


def test_input_on_another_descriptor_turns_the_park_round(host, vm):
    vm.start_sshd()
    login = vm.login()
    login.type("until [ -e /tmp/go ]; do sleep 0.1; done; echo late''output\n")
    host.arm("park.guard.after", 4)
    with ThreadPoolExecutor() as pool:
        parking = pool.submit(vm.park)
        eventually(lambda: host.fired("park.guard.after"))
        (vm.root / "tmp/go").touch()
        with pytest.raises(RolledBack, match="called off: input for sshd-session"):
            parking.result()
    login.expect(b"lateoutput")


@pytest.mark.long
def test_a_daemon_that_stalls_late_in_a_park_loses_no_write(host, vm):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    link.settimeout(150)
    host.arm("park.guard.before", 3)
    with ThreadPoolExecutor() as pool:
        parking = pool.submit(vm.park)
        eventually(lambda: host.fired("park.guard.before"))
        assert ask(link, "set before yes") == "stored"
        host.process.send_signal(signal.SIGSTOP)
        try:
            link.sendall(b"set meanwhile yes\n")
            time.sleep(ABANDONED_SECONDS + 10)
        finally:
            host.process.send_signal(signal.SIGCONT)
        with pytest.raises(RolledBack, match="the park stalled for so long"):
            parking.result()
    assert read_until(link) == b"stored\n"
    assert [ask(link, f"get {key}") for key in ("before", "meanwhile")] == ["yes", "yes"]


@pytest.mark.long
def test_an_abandoned_guest_aborts_what_it_handed_over_and_thaws(host, vm):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    vm.park()
    assert ask(link, "ping") == "pong"
    host.kill()
    (vm.freezer / "cgroup.freeze").write_text("0")
    time.sleep(ABANDONED_SECONDS - 20)
    assert vm.frozen_cgroups()
    eventually(lambda: not vm.frozen_cgroups(), 90)
    assert not vm.run("ss -Htn state established")
