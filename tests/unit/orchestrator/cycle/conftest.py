import contextlib

import pytest

from tests.unit.world import World


@pytest.fixture
def world(tmp_path, monkeypatch, caplog):
    world = World(tmp_path, monkeypatch)
    with contextlib.closing(world.journal):
        yield world
    assert not [record for record in caplog.get_records("call") if record.exc_info]
