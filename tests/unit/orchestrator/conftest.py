import pytest

from tests.unit.fake_fleet import fleet_world


@pytest.fixture
def host(monkeypatch):
    """A daemon that is in no fleet."""
    with fleet_world(monkeypatch) as world:
        yield world.host("a", fleet=None)
