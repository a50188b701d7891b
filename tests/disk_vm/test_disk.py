import os
import shutil
import stat

import pytest

from seamless.client import RolledBack
from seamless.lab import layout
from seamless.linux import procfs
from seamless.linux.programs import run
from tests.disk_vm.conftest import IMAGE, SAVED
from tests.disk_vm.memory import Witness, arm, mapping, park_on_disk, settle
from tests.driving import eventually, on_client
from tests.vm.real_vm import seamless, virsh

DISK = layout.STATE / "vm1.qcow2"


def test_it_runs_before_its_ram_has_been_read_and_virsh_still_starts_it(vm):
    witness = Witness(vm, 100)
    for _ in range(2):
        park_on_disk(vm)
        (ram,) = SAVED.glob("*/ram")
        facts = ram.stat()
        assert (facts.st_uid, stat.S_IMODE(facts.st_mode), stat.S_IMODE(SAVED.stat().st_mode)) == (0, 0o600, 0o700)
        assert vm.get().startswith("HTTP/1.1 200")
        status = procfs.fields(f"/proc/{vm.qemu()}/status")
        assert (mapping(vm).inode, IMAGE.exists()) == (facts.st_ino, False)
        assert procfs.size_bytes(status["RssAnon"]) < facts.st_blocks * 512 / 2
        assert witness.is_whole()
        settle(vm)
        assert not ram.exists()
    assert next(SAVED.glob("*.pages")).stat().st_size

    park_on_disk(vm)
    virsh("start", vm.name)
    assert (witness.is_whole(), mapping(vm).inode) == (True, 0)


@pytest.mark.parametrize("damage", ["ram is missing", "ram is stale", "rest is cut short"])
def test_ram_that_is_in_doubt_is_not_used(vm, damage):
    witness = Witness(vm)
    park_on_disk(vm)
    (file,) = SAVED.glob(f"*/{damage.split()[0]}")
    size_bytes = file.stat().st_size
    if "missing" in damage:
        file.unlink()
    else:
        os.truncate(file, size_bytes // 2 if "short" in damage else 0)
        os.truncate(file, size_bytes // 2 if "short" in damage else size_bytes)
    assert (witness.is_whole(), mapping(vm).inode) == (True, 0)


def test_it_does_not_run_on_a_disk_that_has_changed(vm, tmp_path):
    witness = Witness(vm)
    park_on_disk(vm)
    shutil.copy2(DISK, tmp_path / "backup")
    run("qemu-io", "-c", "write 1G 4k", DISK)
    refusal = seamless("wake", vm.name).stderr
    assert f"{DISK} has changed since the VM was saved" in " ".join(refusal.split())
    assert (vm.status().state, virsh("domstate", vm.name)) == ("failed", "shut off")
    shutil.copy2(tmp_path / "backup", DISK)
    vm.wake()
    assert witness.is_whole()


def test_a_full_disk_undoes_the_park(vm):
    witness = Witness(vm)
    folder = "/var/lib/libvirt/qemu/save"
    run(*layout.on_host(), "mount", "-t", "tmpfs", "-o", "size=300M", "small", folder)
    try:
        with pytest.raises(RolledBack, match=f"{folder} has 300 MiB free"):
            vm.park(strategy="disk")
    finally:
        run(*layout.on_host(), "umount", folder)
    assert witness.is_whole()


@pytest.mark.parametrize("point", ["disk.restored", "wake.restored"])
def test_a_daemon_that_is_killed_in_the_wake_finishes_it(vm, point):
    witness = Witness(vm)
    park_on_disk(vm)
    arm(point, "kill")
    assert witness.is_whole()
    settle(vm)
    assert (IMAGE.exists(), (layout.FAULTS / point).exists()) == (False, False)


def test_a_long_park_goes_to_disk_with_no_wake_and_frees_its_swap(vm):
    witness = Witness(vm)
    vm.park()
    qemu = vm.qemu()
    assert procfs.swapped_bytes(qemu) > 100 << 20
    vm.policy(disk_after="2s")
    eventually(lambda: vm.events("laid_out"), 120, lambda: vm.events("not_deepened"))
    assert " 0% packet loss" in on_client("ping", "-c2", "-i0.2", vm.name)
    assert (vm.status().strategy, vm.events("woke"), procfs.start_time(qemu)) == ("disk", [], 0)
    assert vm.gateway("sshd-session").mode == "copy"
    assert witness.is_whole()


def test_a_client_calls_a_deepening_off(vm):
    vm.park()
    qemu = vm.qemu()
    vm.policy(disk_after="1s")
    eventually(lambda: IMAGE.exists() and IMAGE.stat().st_size > 8 << 20)
    assert vm.get().startswith("HTTP/1.1 200")
    assert (vm.qemu(), IMAGE.exists(), vm.events("deepened")) == (qemu, False, [])
