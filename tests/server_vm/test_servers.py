"""The servers of the process tier again, from their own systemd units in a real VM."""

import pytest

from seamless.lab import layout
from tests.servers import PACKAGES, SERVERS, park_with_and_without_a_connection, start_in_vm, stop_all
from tests.vm.real_vm import RealVm, checked, lab

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def server_lab(bridge_kind):
    with lab(bridge_kind, packages=PACKAGES):
        stop_all(RealVm(layout.VMS[0]))
        yield


@pytest.mark.parametrize("name", sorted(SERVERS, key=lambda name: name == "Tomcat"))
def test_a_server_works_with_and_without_an_open_connection(server_lab, bridge_kind, name):
    with checked(RealVm(layout.VMS[0]), bridge_kind) as vm:
        start_in_vm(vm, name)
        print(*park_with_and_without_a_connection(vm, SERVERS[name]), sep="\n")
