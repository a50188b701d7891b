"""Guests with what people install, on a network with DHCP. All of these tests are long."""

import pytest

from seamless.lab import layout
from tests.vm.real_vm import RealVm, checked, lab

PACKAGES = (
    *("anacron", "at", "isc-dhcp-client", "mosquitto-clients", "network-manager", "redis-tools", "tmux"),
    "unattended-upgrades",
)


@pytest.fixture(scope="module")
def ordinary_lab(bridge_kind, request):
    with lab(bridge_kind, packages=PACKAGES, lease_seconds=getattr(request.module, "LEASE_SECONDS", 3600)):
        yield


@pytest.fixture
def vm(ordinary_lab, bridge_kind):
    with checked(RealVm(layout.VMS[0]), bridge_kind) as vm:
        yield vm
