"""What a VM's owners may change, for how long, and the trace that it leaves."""

import time
from types import SimpleNamespace

import pytest

from seamless.client import Refused
from seamless.orchestrator.cycle.cycle import Cycle
from seamless.orchestrator.vms import policies
from seamless.protocol.idle import IgnoreRules, Usage
from tests.unit.fake_fleet import eventually
from tests.unit.fake_service import TENANT, TENANT_NAME, call_as
from tests.unit.world import PlainGuest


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
    host.daemon.operations.policy("web", {"locked": "idle_after, max_park, strategy"})
    with pytest.raises(Refused, match="has locked strategy"):
        host.client.park("web", strategy="ram")
    with pytest.raises(Refused, match="has locked max_park"):
        host.client.policy("web", {"max_park": None})
    expire(host)
    assert host.stored_policy("web").keys() == {"owners", "max_park", "locked"}
    assert host.events("policy_changed")[-1] == "an owner's change of idle_after has ended, as the key is locked"


def test_an_owners_override_runs_out_even_across_a_restart_and_the_operators_does_not(host, web, monkeypatch):
    host.daemon.operations.policy("web", {"owner_overrides_last": "8h"})
    host.client.policy("web", {"idle_after": "off", "max_park": None})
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


def test_an_owner_cannot_end_the_operators_hold_or_hold_on_past_the_bound(host, web):
    operations = host.daemon.operations
    operations.policy("web", {"owner_overrides_last": "1s"})
    operations.keep_awake_for("web", 3600, "maintenance", policies.OPERATOR)
    host.client.keep_awake_for("web", 0)
    with host.client.keep_awake("web", "a job"):
        eventually(lambda: len(host.daemon.registry.get("web").lifecycle.holds()) == 1)
    with pytest.raises(Refused, match="kept awake for maintenance"):
        host.client.park("web")
    assert host.events("kept_awake")[1:] == [f"{TENANT_NAME} keeps it awake for a job"]


HOUR = 3600


@pytest.fixture
def guest(host, web, monkeypatch):
    """What it reports, and how far the clock of the policies is ahead."""
    guest = SimpleNamespace(usage=Usage(0, 0), hours=0)
    monkeypatch.setattr(PlainGuest, "usage", lambda *_: guest.usage)
    monkeypatch.setattr(policies, "time", SimpleNamespace(time=lambda: time.time() + guest.hours * HOUR))
    host.daemon.operations.policy("web", {"idle_after": "1h", "owner_overrides_last": "2h", "update_window": "off"})
    return guest


def is_inhibited(host, guest, hours, *inhibitors):
    guest.hours, guest.usage = hours, Usage(0, 0, inhibitors, overdue_inhibitor="the guest's own word")
    usage = host.daemon.parker._host.usage("web", IgnoreRules())
    assert usage.overdue_inhibitor in ("", *(f"the inhibitor {each}" for each in inhibitors))
    return bool(usage.inhibitors)


def test_neither_a_new_name_a_short_break_nor_a_restart_renews_an_inhibitor(host, guest):
    assert is_inhibited(host, guest, 0, "a") and is_inhibited(host, guest, 1, "b")
    assert not is_inhibited(host, guest, 1.5)
    assert is_inhibited(host, guest, 1.9, "c")
    host.stop()
    host.start()
    assert not is_inhibited(host, guest, 2.1, "d")
    host.stop()
    host.start()
    assert not is_inhibited(host, guest, 2.2, "e")
    assert host.events("kept_awake") == [
        "the guest keeps it awake with the inhibitor a, for up to 2h",
        "the guest has inhibited parking for longer than the 2h that the host's operator allows, so the VM may be "
        "squeezed when it is idle, though not paused (the inhibitor d)",
    ]


def test_each_nights_backup_has_the_whole_bound(host, guest):
    assert [is_inhibited(host, guest, hours, "backup") for hours in (0, 1.5, 3, 24)] == [True, True, False, True]
    assert not is_inhibited(host, guest, 25.1)
    assert is_inhibited(host, guest, 25.2, "backup") and is_inhibited(host, guest, 26.5, "backup")


def test_without_a_bound_an_inhibitor_lasts_and_the_operators_hold_always_does(host, guest):
    operations = host.daemon.operations
    assert [is_inhibited(host, guest, hours, "a") for hours in (0, 1.5, 3)] == [True, True, False]
    with operations.keep_awake("web", "maintenance"):
        assert is_inhibited(host, guest, 3, "a")
    operations.policy("web", {"owner_overrides_last": None})
    assert all(is_inhibited(host, guest, hours, "a") for hours in range(3, 30))
    assert (len(host.events("kept_awake")), "operator" in host.client.why("web").reason) == (2, False)


@pytest.mark.parametrize("jobs", [None, ()])
def test_past_the_bound_an_idle_vm_is_squeezed_but_not_paused_and_why_says_so(host, guest, monkeypatch, jobs):
    monkeypatch.setattr(Cycle, "squeezer", SimpleNamespace(squeeze=lambda *_: None, look=lambda *_: ""))
    operations, daemon = host.daemon.operations, host.daemon
    operations.policy("web", {"idle_after": "1s", "owner_overrides_last": "30m"})
    guest.usage = Usage(0, 0, ("backup",), park_requested=True, jobs=jobs)
    daemon.parker._interval = lambda: 0.01
    daemon.parker.start()
    eventually(lambda: host.client.why("web").reason == "the guest inhibits parking: backup")
    guest.hours = 0.6
    eventually(lambda: host.client.status("web").is_squeezed)
    reason = host.client.why("web").reason
    assert "must keep running for the inhibitor backup; the guest has inhibited parking for longer than" in reason
    assert (host.domains["web"].state, host.events("parked"), host.events("park_failed")) == ("running", [], [])
    guest.usage = Usage(0, 0, jobs=())
    eventually(lambda: host.domains["web"].state == "paused")
