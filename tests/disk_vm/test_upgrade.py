import re
import subprocess

import pytest

from seamless.client import Refused, RolledBack
from seamless.lab import guests, layout, network
from seamless.linux import procfs
from tests.disk_vm.conftest import ram_files
from tests.disk_vm.memory import Witness, arm, mapping, settle
from tests.disk_vm.qemus import OWN
from tests.driving import eventually, supervisor_stopped
from tests.vm.real_vm import seamless, virsh


def download_across(vm, tmp_path, change):
    """It is slow enough to outlast the change, and would fail rather than connect again."""
    wanted = vm.run("cd /var/www/html; head -c 24M /dev/urandom > big; sha256sum < big")
    command = ("curl", "-sSf", "--limit-rate", "1M", "-m", "300", "-o", file := tmp_path / "big", f"{vm.name}/big")
    with subprocess.Popen([*network.on_client(), *command]) as curl:
        eventually(lambda: file.exists() and file.stat().st_size)
        change()
        assert curl.poll() is None
    assert (curl.returncode, subprocess.getoutput(f"sha256sum < {file}")) == (0, wanted)


def test_ram_that_would_be_copied_needs_leave(vm):
    with pytest.raises(Refused, match="allow that with --copy"):
        vm.api.upgrade(vm.name)
    assert any("upgrade vm1 --prepare" in each.detail for each in vm.api.examine(vm.name))


def test_a_download_goes_on_under_the_installed_qemu_on_the_same_ram(vm, qemu, tmp_path):
    witness, before, ram = Witness(vm), vm.qemu(), mapping(vm).inode
    assert next(ram_files().glob("*/pc.ram")).stat().st_blocks * 512 < vm.status().memory_bytes
    assert "No VM runs on an outdated QEMU" in seamless("upgrade", "--all").stdout
    qemu.install_own()
    assert "On an outdated QEMU, until `seamless upgrade`: vm1" in seamless("status").stdout
    download_across(vm, tmp_path, lambda: seamless("upgrade", "--all", check=True))
    assert (vm.qemu() != before, mapping(vm).inode, vm.status().outdated) == (True, ram, False)
    assert (witness.is_whole(), vm.events("woke")) == (True, [])


def test_a_parked_vm_stays_parked_with_its_copies(vm, qemu):
    witness, ram = Witness(vm), mapping(vm).inode
    vm.park()
    qemu.install_own()
    assert vm.status().outdated
    assert vm.api.upgrade(vm.name).moved
    vm.stays_parked(3)
    assert (mapping(vm).inode, vm.status().outdated, vm.gateway("sshd-session").mode) == (ram, False, "copy")
    assert witness.is_whole()


def test_a_park_writes_out_the_ram_that_an_upgrade_has_brought_along(vm, qemu):
    witness = Witness(vm, 100)
    vm.api.upgrade(vm.name)
    vm.park()
    ram = re.search(r"(?s)/pc\.ram\n.*?\nSwap: +(\d+)", procfs.text(f"/proc/{vm.qemu()}/smaps"))
    assert int(ram[1]) << 10 > 200 << 20
    assert witness.is_whole()


def test_a_qemu_that_cannot_take_it_leaves_it_under_the_old_one(vm, qemu):
    witness = Witness(vm)
    qemu.install_script("exit 1")
    with pytest.raises(Refused, match="cannot take it"):
        vm.api.upgrade(vm.name)
    qemu.install_script(f'case "$*" in *-incoming*) echo no such device >&2; exit 1;; esac; exec {OWN} "$@"')
    for _ in range(2):
        with pytest.raises(RolledBack, match=r"(?s)goes on under its old QEMU.*no such device"):
            vm.api.upgrade(vm.name)
        assert (witness.is_whole(), vm.status().outdated) == (True, True)
    assert qemu.path.read_bytes().startswith(b"#!")


@pytest.mark.parametrize("point", ["park.unplug.before", "park.unplug.after", "upgrade.restored", "wake.restored"])
def test_a_daemon_that_is_killed_in_an_upgrade_loses_nothing(vm, qemu, point):
    witness, ram = Witness(vm), mapping(vm).inode
    arm(point, "kill")
    assert seamless("upgrade", vm.name).returncode
    settle(vm)
    assert (witness.is_whole(), mapping(vm).inode, (layout.FAULTS / point).exists()) == (True, ram, False)


@pytest.mark.long
def test_a_vm_that_has_run_since_it_was_stopped_for_its_upgrade_does_not_get_its_old_ram(vm, qemu):
    arm("park.unplug.after", "kill")
    with supervisor_stopped():
        assert seamless("upgrade", vm.name).returncode
        virsh("start", vm.name)
        virsh("destroy", vm.name)
    eventually(lambda: vm.answers() and "it has been started" in vm.status().problem, 60)
    assert virsh("domstate", vm.name) == "shut off"
    virsh("start", vm.name)
    guests.await_boot(vm.station)


@pytest.mark.long
def test_a_download_goes_from_debian_12s_qemu_to_debian_13s(vm, qemu, tmp_path):
    def version():
        return virsh("qemu-monitor-command", vm.name, "--hmp", "info version").split(".")[0]

    witness, ram, before = Witness(vm), mapping(vm).inode, version()
    qemu.install_debian_13s()
    download_across(vm, tmp_path, lambda: print(vm.api.upgrade(vm.name)))
    assert (before, version(), mapping(vm).inode, witness.is_whole()) == ("7", "10", ram, True)
