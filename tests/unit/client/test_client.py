"""The public client, on a local socket."""

import pytest

from seamless.client import Client, Refused, RolledBack, SeamlessError, UnknownVm, Unreachable
from tests.unit.fake_service import PATIENCE_SECONDS, TENANT, FakeService, call_as, serving


@pytest.fixture
def service():
    return FakeService()


@pytest.fixture
def client(service):
    with serving(service) as path, Client(socket=path) as client:
        yield client


def test_each_call_returns_what_the_service_did(client, service):
    steps = []
    assert client.park("vm1", progress=steps.append) == service.vms["vm1"]
    assert [step.message for step in steps] == ["checking"]
    assert client.statuses() == list(service.vms.values())
    assert client.wake("vm1") == client.status("vm1") == service.vms["vm1"]
    assert client.why("vm1") == service.why("vm1")
    assert client.examine("vm1") == service.examine("vm1")
    assert client.policy("vm1", {"idle_after": "20s"}).overrides == {"idle_after": "20s"}
    assert list(client.events()) == service.stored
    assert list(client.events("vm2")) == service.stored[1:]


@pytest.mark.parametrize("kind", [SeamlessError, Refused, RolledBack, UnknownVm])
def test_errors_keep_their_type_and_words(client, service, kind):
    def fail(_progress):
        raise kind("the cause; the cure")

    service.during_park = fail
    with pytest.raises(SeamlessError, match="the cause; the cure") as caught:
        client.park("vm1")
    assert type(caught.value) is kind


def test_keep_awake_ends_with_its_block(client, service):
    with client.keep_awake("vm1", "a backup"):
        assert service.held == [("vm1", "a backup")]
        assert not service.released.is_set()
    assert service.released.wait(PATIENCE_SECONDS)


def test_a_daemon_that_stops_is_not_the_end_of_the_events(service):
    with serving(service) as path:
        events = Client(socket=path).events(follow=True)
        next(events)
    with pytest.raises(Unreachable, match="hung up"):
        list(events)


def test_a_client_that_is_turned_away_learns_why(service, monkeypatch):
    call_as(monkeypatch, TENANT)
    with serving(service, connections_per_tenant=0) as path, pytest.raises(Refused, match="limit"):
        Client(socket=path).names()
