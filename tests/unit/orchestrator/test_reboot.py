"""`seamless prepare-reboot`."""

import pytest

from seamless.client import Refused
from seamless.linux import systemd
from seamless.orchestrator.vms import reboot
from tests.unit.fake_fleet import eventually
from tests.unit.fake_service import TENANT, TENANT_NAME, call_as


def states(outcomes):
    return {each.name: each.state for each in outcomes}


@pytest.mark.parametrize("is_shutting_down", [True, False])
def test_only_on_a_host_that_is_going_down_does_a_client_wake_nothing(host, monkeypatch, is_shutting_down):
    host.define("web", "parked")
    monkeypatch.setattr(systemd, "is_shutting_down", lambda: is_shutting_down)
    assert (states(host.client.prepare_reboot()), host.domains["web"].state) == ({"web": "parked"}, "saved")
    triggers = host.daemon.registry.get("web").lifecycle.cycle.triggers
    triggers.wake_for("traffic", "a client")
    assert (triggers.first is None) == is_shutting_down
    assert host.client.wake("web").state == "running"


def test_libvirt_does_not_start_it_at_the_boot_and_gets_its_setting_back(host):
    host.define("web", "parked")
    (machine := host.daemon.registry.get("web").vm.machine).set_autostart(True)
    host.client.prepare_reboot()
    assert not machine.autostarts()
    host.client.wake("web")
    eventually(machine.autostarts)


def test_a_shutdown_that_runs_out_of_time_wakes_the_rest(host, monkeypatch):
    host.define("web", "parked")
    monkeypatch.setattr(systemd, "is_shutting_down", lambda: True)
    monkeypatch.setattr(reboot, "_MOST_SECONDS", -1)
    assert states(host.client.prepare_reboot()) == {"web": "running"}


def test_a_vm_that_cannot_be_saved_is_woken(host):
    host.define("web", "parked")
    host.disk_is_full = True
    assert states(host.client.prepare_reboot()) == {"web": "running"}
    assert host.events("park_failed") == ["it cannot stay parked through the reboot: no space left on device"]


@pytest.mark.parametrize("request_", [lambda client: client.prepare_reboot(), lambda client: client.upgrade("web")])
def test_a_tenant_may_do_neither(host, monkeypatch, request_):
    host.define("web", owners=TENANT_NAME)
    call_as(monkeypatch, TENANT)
    with pytest.raises(Refused, match="only the host's operator"):
        request_(host.client)
