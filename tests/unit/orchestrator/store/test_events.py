"""Reading the stored events."""

import sqlite3
import tracemalloc
from contextlib import closing

import pytest

from seamless.orchestrator.store.events import Events
from seamless.orchestrator.store.journal import Journal

COUNT, MESSAGE_BYTES = 400, 1000


@pytest.fixture
def events(tmp_path):
    with closing(Journal(tmp_path / "journal.db")) as journal:
        events = Events(journal)
        for number in range(COUNT):
            events.add("web", "woke", str(number).zfill(MESSAGE_BYTES))
        yield events


def test_a_burst_of_readers_does_not_hold_all_the_events_once_for_each(events):
    readers = [events.read(follow=True) for _ in range(20)]
    tracemalloc.start()
    try:
        assert [int(next(each).message) for each in readers] == [0] * len(readers)
        held_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held_bytes < len(readers) * COUNT * MESSAGE_BYTES / 5


def test_a_reader_gets_them_all_in_order_even_beyond_many_that_are_damaged(events, tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.db")) as database, database:
        database.execute("UPDATE events SET value = '[]' WHERE id BETWEEN 101 AND 200")
    assert [int(each.message) for each in events.read(follow=False)] == [*range(100), *range(200, COUNT)]
