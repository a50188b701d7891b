"""The daemon drives the OpenFlow app under real Ryu 4.34."""

import pytest

from seamless.lab import layout
from seamless.protocol.errors import Refused
from tests.driving import eventually
from tests.leaks import assert_nothing_left
from tests.process.host import FOLDER
from tests.process.test_ssh import OFTEN, WHO
from tests.ryu.manager import RyuManager

pytestmark = [pytest.mark.long, pytest.mark.open_vswitch]


@pytest.fixture
def ryu(host):
    def restart(daemon=""):
        host.stop()
        host.configure(daemon)
        host.start()

    manager = RyuManager(FOLDER, layout.on_host())
    try:
        manager.start()
        restart(f'openflow_socket = "{manager.socket}"')
        yield manager
        assert "Traceback" not in manager.log()
    finally:
        manager.kill()
        restart()


def parked_login(vm):
    vm.start_sshd()
    login = vm.login(*OFTEN)
    before = login.run(f"KEPT=yes; {WHO}")
    vm.park()
    assert vm.gateway("sshd-session").mode == "copy", vm.status().gateways
    return login, before


def test_a_login_survives_a_park_and_wake_under_ryu(ryu, vm):
    login, before = parked_login(vm)
    assert {"check", "divert"} == set(ryu.actions())
    vm.stays_parked(5)
    assert login.run(WHO) == before
    assert "sshd-session needs the VM for a keystroke" in vm.woke()
    eventually(lambda: "release" in ryu.actions(), explain=ryu.log)
    assert login.run(WHO) == before


def test_a_vm_wakes_without_ryu_and_parks_again_only_with_it(ryu, vm):
    login, before = parked_login(vm)
    ryu.kill()
    vm.stays_parked(3)
    assert login.run(WHO) == before
    vm.woke()
    assert_nothing_left("ovs")
    with pytest.raises(Refused, match="cannot be reached: Connection refused; run ryu-manager"):
        vm.park()
    ryu.start()
    vm.park()
    assert "divert" in ryu.actions()
    assert login.run(WHO) == before
