"""Three real guests of the default size and image, and a browser. All of these tests are long."""

import contextlib

import pytest

from seamless.lab import layout
from tests.browser import browser, installed, log_in  # noqa: F401
from tests.vm.real_vm import RealVm, checked, lab


@pytest.fixture(scope="package")
def api_socket(bridge_kind):
    with lab(bridge_kind, vms=3):
        yield layout.SOCKET


@pytest.fixture
def vms(api_socket, bridge_kind):
    with contextlib.ExitStack() as opened:
        vms = [opened.enter_context(checked(RealVm(station), bridge_kind)) for station in layout.VMS[:3]]
        for vm in vms:
            opened.callback(vm.api.wake, vm.name)  # All are awake before the first is checked for what it has left.
            vm.run("systemctl stop '*.timer' 'apt-daily*' cron")  # They have days to make up for in a restored guest.
        yield vms
