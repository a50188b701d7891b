"""Three hosts: a real VM on host1, sink servers on all of them, and the client behind host3's switch."""

import pytest

from seamless.lab import layout
from tests.vm.real_vm import RealVm, checked, lab


@pytest.fixture(scope="package")
def fleet_lab(bridge_kind):
    with lab(bridge_kind, host_count=3):
        yield


@pytest.fixture
def vm(fleet_lab, bridge_kind):
    with checked(RealVm(layout.VMS[0]), bridge_kind) as vm:
        vm.policy(strategy="ram")  # Where the VM's memory goes makes no difference here, and this is quicker.
        yield vm
