"""The daemon's log, and the text of guests in it."""

import json
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamless.protocol.text import printable
from seamless.service.logs import configure_logging
from tests.unit.fake_service import GUEST_TEXT, GUEST_TEXT_SHOWN

log = logging.getLogger("seamless.test")


@pytest.fixture(autouse=True)
def _own_logging(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    levels = {logger: logger.level for logger in map(logging.getLogger, (None, "seamless", "ryu_apps"))}
    yield
    for logger, level in levels.items():
        logger.setLevel(level)


@settings(deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=())))
def test_any_text_becomes_printable_and_then_stays_as_it_is(text):
    shown = printable(text)
    assert shown.encode().decode().isprintable()
    assert printable(shown) == shown


def test_ordinary_text_is_kept():
    assert printable("/srv/café 日本語\\x") == "/srv/café 日本語\\x"


def test_a_guest_cannot_forge_a_text_entry(capsys):
    configure_logging("info", "text")
    log.debug("hidden")
    log.error("guarded %s", GUEST_TEXT, extra={"vm": "vm1"}, exc_info=ValueError(GUEST_TEXT))
    first, *rest = capsys.readouterr().err.splitlines()
    assert first.endswith(f"error   vm1: guarded {GUEST_TEXT_SHOWN}")
    assert [line.startswith("  | ") and line.isprintable() for line in rest] == [True, True]


def test_json_lines_after_a_reload(capsys):
    configure_logging("info", "text")
    configure_logging("debug", "json")
    log.debug("guarded %s", GUEST_TEXT, extra={"vm": "vm1"})
    entry = json.loads(capsys.readouterr().err)
    assert (entry["level"], entry["vm"], entry["message"]) == ("debug", "vm1", f"guarded {GUEST_TEXT_SHOWN}")
