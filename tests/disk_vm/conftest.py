"""A real guest on its way to disk and between QEMUs. It has a lab of its own, as these tests change its definition."""

from pathlib import Path

import pytest

from seamless.lab import layout
from tests.disk_vm.qemus import InstalledQemu
from tests.vm.real_vm import RealVm, checked, lab

SAVED = layout.STATE / "daemon/saved"
IMAGE = layout.STATE / "private/var/lib/libvirt/qemu/save/vm1.save"


def ram_files():
    return Path(f"/proc/{layout.SUPERVISOR_PID.read_text()}/root/var/lib/libvirt/qemu/ram")


@pytest.fixture(scope="package")
def disk_lab(bridge_kind):
    with lab(bridge_kind):
        yield


@pytest.fixture
def vm(disk_lab, bridge_kind):
    with checked(RealVm(layout.VMS[0]), bridge_kind) as vm:
        yield vm
    assert [*SAVED.glob("*/*"), *ram_files().glob("seamless/*")] == []


@pytest.fixture
def qemu(vm):
    """The VM has been moved to it, with RAM that can be handed on."""
    installed = InstalledQemu()
    installed.install_own()
    installed.define_for(vm.name)
    vm.api.upgrade(vm.name, prepare=True, copy=True)
    return installed
