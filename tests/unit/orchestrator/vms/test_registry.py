"""What the daemon knows of its VMs, and which of them a name means."""

from dataclasses import replace

import pytest

from seamless.client import UnknownVm
from tests.unit.fake_fleet import GIB, eventually
from tests.unit.fake_service import TENANT, TENANT_NAME, call_as


def used(host, name, **policy):
    host.define(name, "parked", uuid="first", **policy)
    with host.daemon.operations.keep_awake(name, "a test"):
        return host.client.status(name)


def test_status_and_metrics_ask_the_hypervisor_only_after_a_change(host):
    def calls_for_a_look():
        host.libvirt_calls = 0
        assert len(host.client.statuses()) == 50
        assert host.client.status("vm3").name == "vm3"
        assert host.daemon.metrics.registry.get_sample_value("seamless_vm_memory_bytes", {"vm": "vm4"}) == GIB
        return host.libvirt_calls

    for number in range(50):
        host.define(f"vm{number}")
    calls_for_a_look()
    assert calls_for_a_look() == 0
    host.domains["vm7"].state, host.domains["vm7"].memory_bytes = "stopped", 2 * GIB
    host.on_change("vm7")
    assert calls_for_a_look() == 2
    assert (host.client.status("vm7").state, host.client.status("vm7").memory_bytes) == ("stopped", 2 * GIB)


def test_changes_whose_events_were_lost_are_found_by_the_next_look(host):
    host.define("web", "parked")
    host.define("db")
    host.client.statuses()
    host.domains["web"].state, host.domains["db"].memory_bytes = "running", 2 * GIB
    host.daemon.registry.look_again()
    eventually(lambda: host.client.status("web").state == "running")
    assert host.client.status("web").last_wake.cause == "somebody else resumed it"
    assert host.client.status("db").memory_bytes == 2 * GIB


@pytest.mark.parametrize("daemon", ["running", "stopped"])
def test_policy_history_owners_and_events_follow_a_rename(host, monkeypatch, daemon):
    used(host, "web", idle_after="1h", owners=TENANT_NAME)
    host.domains["shop"] = host.domains.pop("web")
    if daemon == "stopped":
        host.stop()
        host.start()
    else:
        host.on_change("first")
    call_as(monkeypatch, TENANT)
    (status,) = host.client.statuses()
    assert (status.name, status.wakes, status.idle_after_seconds) == ("shop", 1, 3600)
    assert [(event.vm, event.kind) for event in host.client.events()] == [
        ("shop", kind) for kind in ("policy_changed", "parked", "woke")
    ]


def test_a_new_vm_inherits_nothing_with_an_old_name(host, monkeypatch):
    used(host, "web", idle_after="1h", owners=TENANT_NAME)
    first = host.domains["web"]
    host.define("web", uuid="second")
    assert (host.client.policy("web").overrides, host.client.status("web").wakes) == ({}, 0)
    assert (list(host.client.events("web")), len(list(host.client.events()))) == ([], 3)
    with monkeypatch.context() as tenant:
        call_as(tenant, TENANT)
        with pytest.raises(UnknownVm):
            host.client.park("web")
    host.client.policy("web", {"max_park": "8h"})
    host.stop()
    host.domains["back"] = first
    host.start()
    assert host.client.policy("back").overrides == {"idle_after": "1h", "owners": TENANT_NAME}
    assert host.client.policy("web").overrides == {"max_park": "8h"}


@pytest.mark.parametrize("stored", [{"deepen_after": "1d"}, {"strategy": "hibernate"}])
def test_a_stored_setting_of_another_release_is_passed_over_and_kept(host, caplog, stored):
    host.define("web", "parked")
    host.daemon.host.journal.store_policy("web", "web", {"idle_after": "1h", **stored})
    host.stop()
    host.start()
    assert (host.client.wake("web").idle_after_seconds, host.client.park("web").strategy) == (3600, "swap")
    assert f"a stored setting is passed over: {min(stored)}" in caplog.text
    assert host.client.policy("web", {"idle_after": None}).overrides == stored
    assert host.client.policy("web", dict.fromkeys(stored)).overrides == {}


def test_a_former_owner_cannot_act_while_the_news_of_a_namesake_is_on_its_way(host, monkeypatch):
    used(host, "web", owners=TENANT_NAME)
    host.client.statuses()
    host.domains["web"] = replace(host.domains["web"], uuid="second")
    call_as(monkeypatch, TENANT)
    with pytest.raises(UnknownVm):
        host.client.park("web")


def test_a_park_ends_in_the_journal_although_its_vm_was_renamed(host):
    host.define("web", "parked", uuid="first")
    host.stop()
    host.domains["shop"] = host.domains.pop("web")
    host.start()
    with host.client.keep_awake("shop"):
        host.stop()
    host.start()
    assert host.daemon.host.journal.parks_at_start == {}
