"""Programs that must not stop: their VM gives its memory back, and they miss nothing."""

import contextlib
import subprocess
import time

import pytest

from seamless.lab import layout, network
from tests.driving import eventually, on_client
from tests.vm.real_vm import virsh

pytestmark = pytest.mark.long
HOST = layout.CLIENT.ipv4
WORKERS = {
    # Each poll is a new connection, and ends empty after 10 s.
    "redis": (
        f"while :; do redis-cli -h {HOST} --raw blpop jobs 10 | sed 1d >> /run/got; done",
        ("redis-cli", "rpush", "jobs"),
    ),
    # The broker drops a client that misses its ping, and keeps no message for it.
    "mqtt": (f"mosquitto_sub -h {HOST} -k 5 -t jobs >> /run/got", ("mosquitto_pub", "-t", "jobs", "-m")),
}


@pytest.fixture(scope="module")
def brokers(ordinary_lab, tmp_path_factory):
    run_setup = ("scripts/setup", "mosquitto", "mosquitto-clients", "redis-server")
    subprocess.run(run_setup, check=True)
    (settings := tmp_path_factory.mktemp("brokers") / "mosquitto.conf").write_text(
        "listener 1883\nallow_anonymous true\n"
    )
    with contextlib.ExitStack() as started:
        for command in (("mosquitto", "-c", settings), ("redis-server", "--protected-mode", "no", "--save", "")):
            process = started.enter_context(subprocess.Popen([*network.on_client(), *command]))
            started.callback(process.terminate)
        yield


@pytest.mark.parametrize("kind", WORKERS)
def test_a_worker_gets_every_job_from_a_squeezed_vm(vm, brokers, kind):
    worker, send = WORKERS[kind]
    vm.run("systemctl stop '*.timer' 'apt-daily*' anacron")  # They have days to make up for in a restored guest.
    vm.run("head -c 400M /dev/zero | tr '\\0' x > /dev/shm/data; : > /run/got")
    vm.run(f"systemd-run -q -u worker sh -c '{worker}'")
    vm.opened.callback(vm.run, "systemctl stop worker")
    awake_bytes = vm.status().resident_bytes
    vm.policy(idle_after="20s")
    vm.await_state("parked", 200)
    assert "but it must keep running for" in vm.api.why(vm.name).reason
    for job in range(5):
        on_client(*send, str(job))
        time.sleep(12)
    status = vm.status()
    print(f"{kind}: {awake_bytes >> 20} MiB awake, {status.resident_bytes >> 20} MiB squeezed; {vm.events('woke')}")
    assert (status.is_squeezed, virsh("domstate", vm.name), vm.events("parked")) == (True, "running", [])
    assert status.resident_bytes < awake_bytes / 3
    eventually(lambda: vm.run("cat /run/got").split() == [str(job) for job in range(5)])
