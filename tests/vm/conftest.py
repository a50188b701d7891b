"""The VM tier: the whole lab, with a real guest under libvirt."""

import pytest

from seamless.lab import layout
from tests.vm.real_vm import RealVm, checked, lab


@pytest.fixture(scope="package")
def shared_lab(bridge_kind):
    with lab(bridge_kind):
        yield


@pytest.fixture
def vm(shared_lab, bridge_kind):
    with checked(RealVm(layout.VMS[0]), bridge_kind) as vm:
        yield vm
