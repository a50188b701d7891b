"""What a VM's owners may change, for how long, and the trace that it leaves."""

import time
from types import SimpleNamespace

import pytest

from seamless.client import Refused
from seamless.orchestrator.vms import policies
from tests.unit.fake_service import TENANT, TENANT_NAME, call_as


@pytest.fixture
def web(host, monkeypatch):
    host.define("web", owners=TENANT_NAME, max_park="1d")
    call_as(monkeypatch, TENANT)
    return host.daemon.registry.get("web").vm


def expire(host):
    host.daemon.operations.policies.expire(host.daemon.registry.get("web").vm)


def test_each_change_names_who_made_it(host, web):
    host.client.policy("web", {"idle_after": "off", "max_park": None})
    assert host.events("policy_changed") == [
        f"the operator set owners={TENANT_NAME}, set max_park=1d",
        f"{TENANT_NAME} set idle_after=off, unset max_park",
    ]


def test_a_locked_key_is_refused_and_its_override_ends(host, web):
    host.client.policy("web", {"idle_after": "off"})
    host.daemon.operations.policy("web", {"locked": "idle_after, max_park"})
    with pytest.raises(Refused, match="has locked max_park"):
        host.client.policy("web", {"max_park": None})
    expire(host)
    assert host.stored_policy("web").keys() == {"owners", "max_park", "locked"}
    assert host.events("policy_changed")[-1] == "an owner's override of idle_after has ended, as the key is locked"


def test_an_owners_override_runs_out_even_across_a_restart_and_the_operators_does_not(host, web, monkeypatch):
    host.daemon.operations.policy("web", {"owner_overrides_last": "8h"})
    host.client.policy("web", {"idle_after": "off"})
    host.stop()
    host.start()
    expire(host)
    assert "idle_after" in host.stored_policy("web")
    monkeypatch.setattr(policies, "time", SimpleNamespace(time=lambda: time.time() + 8 * 3600 + 1))
    expire(host)
    assert host.stored_policy("web").keys() == {"owners", "max_park", "owner_overrides_last"}


def test_a_vm_is_kept_awake_for_a_while_within_the_operators_bound(host, web):
    host.daemon.operations.policy("web", {"owner_overrides_last": "8h"})
    host.client.park("web")
    with pytest.raises(Refused, match="for 8h at a time"):
        host.client.keep_awake_for("web", 9 * 3600)
    host.client.keep_awake_for("web", 3600, "a demo")
    assert host.client.status("web").state == "running"
    host.stop()
    host.start()
    with pytest.raises(Refused, match="kept awake for a demo, until "):
        host.client.park("web")
    host.client.keep_awake_for("web", 0)
    assert (host.client.park("web").state, len(host.events("kept_awake"))) == ("parked", 2)
