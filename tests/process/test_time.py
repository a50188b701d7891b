"""A copy's clock stands still, as its guest's does. A stand-in's own runs on, so tests/vm has the graft's side."""

import time

import pytest

from seamless.client import RolledBack
from tests.driving import ask, eventually, read_until

TICKERS = {
    "python3": "python3 /gateways/ticker.py",
    "ticker": "/usr/local/bin/ticker",
    "java": "java -Xmx32m -XX:+UseSerialGC -XX:-UsePerfData -cp /usr/local/lib Ticker",
}


def start(vm, name, argument=""):
    vm.policy(copy_max="200M", hold_deadline="20s")
    vm.start(f"{TICKERS[name]} {argument}", 7000)
    link = vm.connect(7000)
    reading(link)
    return link


def reading(link):
    while (line := ask(link, "?")) == "beat":
        pass
    clock, ticks = line.split()
    return float(clock), int(ticks)


@pytest.mark.parametrize("name", TICKERS)
def test_the_clock_and_the_timers_stand_still_and_go_on_after_the_wake(vm, name):
    link = start(vm, name)
    for _ in range(4):  # A tick that was just due at the freeze may rightly stop the copy: Go's does 1 time in 40.
        began, awake = time.monotonic(), reading(link)
        vm.park()
        park_seconds = time.monotonic() - began
        vm.stays_parked(2)
        if "with no input to cause it" not in vm.gateway(name).reason:
            break
        vm.wake()
    assert vm.gateway(name).mode == "copy", vm.status().gateways
    second = reading(link)
    assert awake[0] <= second[0] < awake[0] + park_seconds + 0.2
    assert second[1] - awake[1] < (second[0] - awake[0]) / 0.05 + 3  # Nothing of the trial is left.
    vm.wake()
    home = reading(link)
    time.sleep(1)
    assert home[0] >= second[0]
    assert reading(link)[1] > home[1]


@pytest.mark.parametrize("name", TICKERS)
def test_a_gateway_with_heartbeats_of_its_own_keeps_its_vm_awake(vm, name):
    link = start(vm, name, "heartbeats")
    with pytest.raises(RolledBack, match=r"it sends heartbeats of its own.* TCP port 7000\. The VM runs as before"):
        vm.park()
    assert "heartbeats of its own" in vm.gateway(name).reason
    assert ask(link, "?") != "beat"


@pytest.mark.parametrize("gateway", ["two_paces.py", "nudged.py"])
def test_a_thread_that_ticks_fast_or_waits_for_a_nudge_hides_no_heartbeat(vm, gateway):
    vm.policy(hold_deadline="20s")
    vm.start(f"python3 /gateways/{gateway}", 7000)
    assert read_until(vm.connect(7000)) == b"ready\n"
    with pytest.raises(RolledBack, match="it sends heartbeats of its own"):
        vm.park()


def test_node_stays_in_its_guest_and_so_keeps_the_guests_time(vm):
    vm.start("node /gateways/ticker.js", 7000)
    link = vm.connect(7000)
    awake = reading(link)
    vm.park()
    assert (vm.gateway("node").mode, vm.gateway("node").reason) == ("guard", "it uses io_uring")
    home = reading(link)
    vm.woke()
    eventually(lambda: reading(link)[1] > home[1] >= awake[1])


@pytest.mark.parametrize("loop", ["select", "poll", "epoll"])
def test_a_timer_that_is_set_in_the_sink_fires_after_the_wake(vm, loop):
    vm.start_gateway("store.py", loop)
    link = vm.connect(7000)
    vm.park()
    assert ask(link, "later 1") == "set"
    vm.stays_parked(2)
    assert ask(link, "ping") == "pong"
    vm.wake()
    assert read_until(link) == b"timer\n"


def test_a_request_that_sleeps_before_its_answer_wakes_the_vm(vm):
    vm.start_gateway("store.py", "threads")
    link = vm.connect(7000)
    vm.park()
    assert ask(link, "sleep 0.05") == "slept"
    assert "waited for a timer before answering" in vm.woke()


def test_the_wall_clock_runs_on_and_cpu_time_is_left_to_the_guest(vm):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    used = float(ask(link, f"clock {time.CLOCK_PROCESS_CPUTIME_ID}"))
    vm.park()
    boot = float(ask(link, f"clock {time.CLOCK_BOOTTIME}"))
    vm.stays_parked(1)
    assert time.time() <= float(ask(link, f"clock {time.CLOCK_REALTIME}")) <= time.time()
    assert 0 <= float(ask(link, f"clock {time.CLOCK_BOOTTIME}")) - boot < 0.2
    assert float(ask(link, f"clock {time.CLOCK_PROCESS_CPUTIME_ID}")) >= used
    assert "called clock_gettime" in vm.woke()


def test_input_that_is_left_to_a_polling_thread_wakes_the_vm(vm):
    vm.start_gateway("worker.py", "ticks")
    link = vm.connect(7000)
    assert ask(link, "one") == "one"
    vm.park()
    assert ask(link, "two") == "two"
    assert "waited for a timer before answering" in vm.woke()


def test_the_trial_uses_up_no_edge(vm):
    vm.start_gateway("worker.py", "edge")
    link = vm.connect(7000)
    assert ask(link, "one") == "one"
    # The request must lie in the socket, unread, when the process is checkpointed.
    frozen = "/sys/fs/cgroup/seamless-$(pgrep -f '[w]orker.py')"
    vm.run(f"mkdir {frozen}; pgrep -f '[w]orker.py' > {frozen}/cgroup.procs; echo 1 > {frozen}/cgroup.freeze")
    link.sendall(b"two\n")
    vm.park()
    assert read_until(link) == b"two\n"
    vm.stays_parked()


def test_a_bad_pointer_for_the_time_is_left_to_the_guest(vm):
    vm.start_gateway("store.py", "epoll")
    link = vm.connect(7000)
    vm.park()
    assert ask(link, "bad-clock") == "-1"
    assert "called clock_gettime" in vm.woke()
