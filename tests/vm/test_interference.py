"""What other tools, and the loss of our own services, do to a parked VM."""

import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from seamless.client import Client
from seamless.lab import guests, images, layout
from seamless.linux import procfs
from seamless.linux.programs import ProgramFailed
from seamless.sink.image import SUITE
from seamless.swap_suspend.cpu_weight import CpuWeight
from tests.driving import ask, eventually, on_client, supervisor_stopped
from tests.leaks import assert_nothing_left
from tests.vm.real_vm import PATIENT, seamless, short_of_memory, virsh

BOOT = "cat /proc/sys/kernel/random/boot_id"


def test_virsh_resume_wakes_the_vm_properly(vm):
    login = vm.login(*PATIENT)
    vm.park()
    vm.stays_parked(3)
    virsh("resume", vm.name)
    assert vm.woke() == "somebody else resumed it"
    assert login.run("echo fine") == "fine"


@pytest.mark.parametrize("service", ["libvirtd", "daemon"])
def test_a_parked_vm_survives_a_killed_service(vm, service):
    login = vm.login(*PATIENT)
    vm.park()
    os.kill(layout.service_pid(service), signal.SIGKILL)
    time.sleep(1)
    eventually(vm.answers)
    eventually(vm.libvirt_answers)
    vm.stays_parked(3)
    assert login.run("echo fine") == "fine"


def test_a_vm_goes_first_until_it_has_answered_even_if_the_daemon_dies_meanwhile(vm):
    weight, libvirtd = Path(CpuWeight.of(vm.qemu()).path), layout.service_pid("libvirtd")
    usual = int(weight.read_text())
    vm.park(strategy="ram")
    vm.stays_parked(3)  # The daemon asks libvirt once more, just after the park.
    with ThreadPoolExecutor(1) as client:
        os.kill(libvirtd, signal.SIGSTOP)
        try:
            request = client.submit(vm.get)
            eventually(lambda: int(weight.read_text()) > usual)
            os.kill(layout.service_pid("daemon"), signal.SIGKILL)
        finally:
            os.kill(libvirtd, signal.SIGCONT)
        assert " 200 " in request.result()
    eventually(lambda: int(weight.read_text()) == usual)
    eventually(vm.answers)


def test_the_rescue_wakes_a_vm_with_no_daemon(vm, bridge_kind):
    login = vm.login(*PATIENT)
    vm.park(strategy="ram")
    vm.stays_parked(3)
    on_host = (*layout.on_host(), sys.executable, "-m", "seamless")
    assert "another daemon is using" in seamless("wake", "--all", "--rescue", program=on_host).stderr
    with supervisor_stopped():
        os.kill(layout.service_pid("daemon"), signal.SIGKILL)
        assert "--rescue" in seamless("wake", "--all").stderr
        rescued = seamless("wake", "--all", "--rescue", program=on_host)
        assert (rescued.returncode, "vm1 is running" in rescued.stdout) == (0, True), rescued.stderr
        assert login.run("echo fine") == "fine"
        assert_nothing_left(bridge_kind)
    eventually(vm.answers)


@pytest.mark.long
def test_wake_all_refuses_what_does_not_fit_or_saves_it(vm):
    login = vm.login(*PATIENT)
    vm.park()
    with short_of_memory():
        assert "short" in seamless("status").stdout
        refusal = seamless("wake", "--all")
        assert (refusal.returncode, "short of memory" in refusal.stderr) == (1, True)
        vm.stays_parked()
        saved = seamless("wake", "--all", "--save")
        assert (saved.returncode, virsh("domstate", vm.name)) == (0, "shut off"), saved.stderr
    virsh("start", vm.name)
    assert login.run("echo fine") == "fine"


def test_a_vm_that_was_saved_while_parked_runs_again_when_it_is_restored(vm):
    login = vm.login(*PATIENT)
    vm.park(strategy="ram")
    vm.stays_parked(3)
    virsh("save", vm.name, saved := layout.STATE / "saved")
    assert login.process.wait(30) == 255
    assert vm.events("connections_lost")
    virsh("restore", saved, "--paused")
    saved.unlink()
    eventually(lambda: "seamless:parked" not in virsh("dumpxml", vm.name) and not vm.is_paused(), 60)
    assert abs(int(vm.run("! find /sys/fs/cgroup -name 'seamless-[0-9]*' | grep .; date +%s")) - time.time()) < 30


@pytest.mark.long
def test_a_reverted_snapshot_never_receives_a_delta(vm):
    vm.start_unit("store", "epoll", port=7000)
    link = vm.connect(7000)
    assert ask(link, "set colour white") == "stored"
    vm.park(strategy="ram")
    virsh("snapshot-create-as", vm.name, "parked")  # The originals in it wait for this very park's deltas.
    vm.opened.callback(virsh, "snapshot-delete", vm.name, "parked")
    assert ask(link, "set colour black") == "stored"
    for _during_the_park_and_after_it in range(2):
        virsh("snapshot-revert", vm.name, "parked")
        eventually(lambda: "seamless:parked" not in virsh("dumpxml", vm.name) and not vm.is_paused(), 60)
        assert ask(vm.connect(7000), "get colour") == "white"
        assert vm.run("ss -Htn state established sport = :7000").count(f":{link.getsockname()[1]}") == 0
    with pytest.raises(ConnectionResetError):
        link.recv(1)


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("command", "cause"), [("reboot", "shut down or reboot"), ("reset", "reset it")])
def test_virsh_reboot_and_reset_take_effect_at_once(vm, command, cause):
    login = vm.login(*PATIENT)
    boot = login.run(f"sync; {BOOT}")
    vm.park()
    vm.stays_parked(3)
    virsh(command, vm.name)
    assert cause in vm.woke()
    assert login.process.wait(120) == 255
    assert command != "reset" or vm.events("connections_lost")
    guests.await_boot(vm.station)
    assert vm.run(BOOT) != boot
    eventually(lambda: vm.api.examine(vm.name)[0].level == "ok", 120)


def test_a_vm_whose_restore_fails_is_failed_and_comes_back_with_its_login_once_that_is_mended(vm):
    login, disk = vm.login(*PATIENT), layout.STATE / f"{vm.name}.qcow2"
    shell = login.run("echo $$")
    vm.park(strategy="disk")
    disk.rename(aside := disk.with_suffix(".aside"))
    try:
        failed = seamless("wake", vm.name)
        assert (failed.returncode, disk.name in failed.stderr) == (1, True), failed.stderr
        assert (vm.status().state, vm.events("woke")) == ("failed", [])
        assert "`seamless wake vm1`" in vm.status().problem
    finally:
        aside.rename(disk)
    vm.wake()
    assert login.run("echo $$") == shell


def test_a_policy_follows_a_renamed_vm_and_not_its_name(shared_lab, tmp_path):
    def define(name):
        (tmp_path / "vm.xml").write_text(
            f"<domain type='qemu'><name>{name}</name><memory>65536</memory><os><type>hvm</type></os></domain>"
        )
        virsh("define", tmp_path / "vm.xml")

    api = Client(socket=layout.SOCKET)
    define("web")
    api.policy("web", {"idle_after": "1h"})
    virsh("domrename", "web", "shop")
    define("web")
    expected = {"shop": 3600, "web": None, "vm1": None}
    eventually(lambda: {each.name: each.idle_after_seconds for each in api.statuses()} == expected, 10, api.statuses)
    for name in ("web", "shop"):
        virsh("undefine", name)
    eventually(lambda: api.names() == ["vm1"], 10)


def test_a_vm_whose_link_is_set_down_stops_answering_also_in_its_next_park(vm):
    def set_link(state):
        virsh("domif-setlink", vm.name, vm.station.mac, state)
        assert "the state of a link" in vm.woke()

    vm.park(strategy="ram")
    vm.opened.callback(virsh, "domif-setlink", vm.name, vm.station.mac, "up")
    set_link("down")
    vm.park(strategy="ram")
    with pytest.raises(ProgramFailed):
        on_client("ping", "-c2", "-W1", vm.name)
    set_link("up")
    assert " 200 " in vm.get()


def test_a_vm_that_a_snapshot_has_read_back_is_trimmed_again(vm):
    parked_bytes = vm.park().resident_bytes
    virsh("snapshot-create-as", vm.name, "nightly")
    vm.opened.callback(virsh, "snapshot-delete", vm.name, "nightly")
    eventually(lambda: vm.events("trimmed"), 60)
    assert vm.status().resident_bytes < parked_bytes + (32 << 20)
    vm.stays_parked()


@pytest.mark.long
def test_a_parked_vm_is_suspended_for_good_through_keep_awake(vm):
    vm.park(strategy="ram")
    virsh("suspend", vm.name)  # libvirt tells nobody of this.
    vm.stays_parked(4)
    assert seamless("keep-awake", vm.name, "--", "virsh", "suspend", vm.name).returncode == 0
    try:
        with pytest.raises(OSError, match=r"timed out|No route to host"):
            vm.get()
        assert (vm.status().state, seamless("wake", vm.name).returncode) == ("paused", 1)
    finally:
        virsh("resume", vm.name)


@pytest.mark.long
def test_a_parked_vm_is_shut_down_by_our_command_as_libvirt_refuses_it(vm, bridge_kind):
    vm.park()
    with pytest.raises(ProgramFailed, match="not running"):
        virsh("shutdown", vm.name)
    assert seamless("shutdown", vm.name).returncode == 0
    vm.await_state("stopped", 180)
    assert "shutdown" in virsh("domstate", "--reason", vm.name)
    assert seamless("wake", vm.name).returncode == 1
    guests.start_guest(vm.station, images.guest_image((), SUITE, print), 1024, bridge_kind, print)


def test_no_park_starts_during_a_libvirt_job(vm):
    target = layout.STATE / "copy.qcow2"
    virsh("blockcopy", vm.name, "vda", target, "--transient-job", "--shallow", "--bandwidth=1")
    try:
        assert re.search("a block job is under way", seamless("park", vm.name).stderr)
    finally:
        virsh("blockjob", vm.name, "vda", "--abort")
        target.unlink()


def test_virsh_destroy_of_a_parked_vm_resets_its_connections_and_leaves_nothing(vm, bridge_kind):
    login = vm.login(*PATIENT)
    vm.park()
    vm.stays_parked(3)
    qemu = vm.qemu()
    virsh("destroy", vm.name)
    vm.await_state("stopped")
    assert (login.process.wait(30), procfs.start_time(qemu)) == (255, 0)
    assert vm.events("connections_lost")
    assert "it is stopped; start it with `virsh start`" in seamless("park", vm.name).stderr
    guests.start_guest(vm.station, images.guest_image((), SUITE, print), 1024, bridge_kind, print)
