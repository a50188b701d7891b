"""Reading timers from managers that answer well, badly or not at all."""

import contextlib
import math
import os
import pwd
import struct
from collections.abc import Iterator
from pathlib import Path

import pytest

from seamless.guest_agent import timers
from seamless.guest_agent.timers import Countdown, Timer
from seamless.linux import dbus
from seamless.protocol.errors import SeamlessError
from seamless.protocol.patience import Patience
from tests.unit.fake_systemd import ERROR, NEVER, RETURN, SIGNAL, FakeSystemd, FakeTimer, message

USER = pwd.getpwuid(os.geteuid())
USERS_FOLDER = f"run/user/{USER.pw_uid}/systemd"


@pytest.fixture
def system(tmp_path: Path) -> Iterator[FakeSystemd]:
    with FakeSystemd(tmp_path / "run/systemd/private") as manager:
        manager.timers = [FakeTimer("a.timer")]
        yield manager


@pytest.fixture
def users(tmp_path: Path, system: FakeSystemd) -> Iterator[FakeSystemd]:
    with FakeSystemd(tmp_path / USERS_FOLDER / "private") as manager:
        manager.timers = [FakeTimer("hers.timer")]
        (tmp_path / USERS_FOLDER / "transient").mkdir()
        (tmp_path / USERS_FOLDER / "transient/hers.timer").touch()
        yield manager


def names(root: Path) -> list[str]:
    return [timer.full_name for timer in timers.active_timers(root)]


def test_microseconds_become_seconds(system: FakeSystemd, tmp_path: Path) -> None:
    triggers = (("OnBootUSec", 10**6, 10**6), ("OnActiveUSec", NEVER, NEVER), ("OnUnitActiveUSec", 500_000, 2_500_000))
    system.timers = [FakeTimer("a.timer", "waiting", 9_900_000, 2_750_000, 2_000_000, triggers)]
    assert timers.active_timers(tmp_path) == [Timer("a.timer", "a.service", 9, 2.75, (Countdown(2, 0.5, True),), True)]


@pytest.mark.parametrize("count", [0, 300])
def test_any_number_of_timers_with_names_of_any_length(system: FakeSystemd, tmp_path: Path, count: int) -> None:
    system.timers = [FakeTimer(f"{'a' * (number % 9)}{number}.timer", monotonic=10**6) for number in range(count)]
    found = [(timer.name, timer.monotonic_at) for timer in timers.active_timers(tmp_path)]
    assert found == [(timer.name, 1) for timer in system.timers]


@pytest.mark.parametrize(
    ("listed", "then", "expected"), [("waiting", "running", (math.inf, 1)), ("running", "waiting", (5, None))]
)
def test_a_timer_that_changes_after_the_list(system: FakeSystemd, tmp_path: Path, listed, then, expected) -> None:
    system.timers, later = [FakeTimer("a.timer", listed)], FakeTimer("a.timer", then, 0, 5 * 10**6, 10**6)
    system.timer_reply = lambda serial, _: message(RETURN, serial, ["sv"], later.properties())
    assert [(timer.monotonic_at, timer.running_since) for timer in timers.active_timers(tmp_path)] == [expected]


def with_unit(serial: int, properties: list, kind: str, value: object) -> bytes:
    return message(RETURN, serial, ["sv"], [("Unit", (kind, value)), *properties[1:]])


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (lambda *_: None, "closed the connection"),
        (lambda *_: b"", "no answer within"),
        (lambda serial, _: message(SIGNAL, serial, "s", "news") * 1000, "no answer within"),
        (lambda serial, values: message(RETURN, serial, ["sv"], values)[:-1], "no answer within"),
        (lambda serial, _: message(ERROR, serial, "s", "Access denied"), "Access denied"),
        (lambda serial, values: message(RETURN, serial + 1, ["sv"], values), "another message"),
        (lambda serial, _: message(RETURN, serial, "s", "text"), "another message"),
        (lambda serial, values: message(RETURN, serial, ["sv"], values[:-1]), "no property LastTriggerUSecMonotonic"),
        (lambda serial, values: with_unit(serial, values, "t", 1), "no property Unit"),
        (lambda serial, values: with_unit(serial, values, "s", "a\0b"), "no unit's name"),
        (lambda serial, values: with_unit(serial, values, "s", "a" * 256), "no unit's name"),
        (lambda *_: struct.pack("=cBBBIII", b"l", RETURN, 0, 1, 2**31, 1, 0), "too much"),
        (lambda *_: b"HTTP/1.1 400 Bad Request\r\n", "no D-Bus message"),
    ],
)
def test_there_is_no_partial_schedule(system: FakeSystemd, tmp_path: Path, monkeypatch, reply, complaint) -> None:
    if complaint == "no answer within":
        monkeypatch.setattr(timers, "_SYSTEM_SECONDS", 0.1)
    system.timer_reply = reply
    with pytest.raises(SeamlessError, match=complaint):
        names(tmp_path)


def test_the_replies_are_bounded_together(system: FakeSystemd, tmp_path: Path) -> None:
    padding = ("Result", ("s", "a" * (dbus.MOST_BYTES // 2)))
    system.timer_reply = lambda serial, values: message(RETURN, serial, ["sv"], [*values, padding])
    assert names(tmp_path) == ["a.timer"]
    system.timers.append(FakeTimer("b.timer"))
    with pytest.raises(SeamlessError, match="too much"):
        names(tmp_path)


def test_a_damaged_reply_raises_no_other_error(system: FakeSystemd, tmp_path: Path) -> None:
    system.timers = [FakeTimer("a.timer", triggers=(("OnBootUSec", 1, 1),))]
    whole, body_at = system.timer_reply, 40
    for at in range(body_at, len(whole(1, system.timers[0].properties()))):
        system.timer_reply = lambda *asked, at=at: whole(*asked)[:at] + b"\xff" + whole(*asked)[at + 1 :]
        with contextlib.suppress(SeamlessError):
            assert names(tmp_path) == ["a.timer"]


def test_a_list_that_is_cut_short(system: FakeSystemd, tmp_path: Path) -> None:
    whole, body_at = system.list_reply, 48
    system.list_reply = lambda *asked: whole(*asked)[:body_at] + struct.pack("I", 8) + whole(*asked)[body_at + 4 :]
    with pytest.raises(SeamlessError, match="size that it states"):
        names(tmp_path)


def test_a_manager_that_refuses_or_is_away(tmp_path: Path) -> None:
    with pytest.raises(SeamlessError, match="No such file"):
        names(tmp_path)
    with FakeSystemd(tmp_path / "run/systemd/private") as manager:
        manager.greeting = b"REJECTED\r\n"
        with pytest.raises(SeamlessError, match="did not accept"):
            names(tmp_path)
    with pytest.raises(SeamlessError, match="refused"):
        names(tmp_path)


def test_a_user_is_asked_who_has_a_timer_s_file(users: FakeSystemd, tmp_path: Path) -> None:
    assert names(tmp_path) == ["a.timer", f"{USER.pw_name}/hers.timer"]
    (tmp_path / USERS_FOLDER / "transient/hers.timer").unlink()
    assert (names(tmp_path), users.connections) == (["a.timer"], 1)


def test_a_user_s_trouble_is_only_logged(users: FakeSystemd, tmp_path: Path, caplog) -> None:
    users.timer_reply = lambda *_: None
    assert names(tmp_path) == ["a.timer"]
    assert f"the timers of {USER.pw_name} cannot be read" in caplog.text


@pytest.mark.parametrize("linked", [USERS_FOLDER, f"{USERS_FOLDER}/private"])
def test_a_link_is_not_followed(users: FakeSystemd, tmp_path: Path, caplog, linked: str) -> None:
    (tmp_path / linked).symlink_to((tmp_path / linked).rename(tmp_path / "elsewhere"))
    assert (names(tmp_path), users.connections) == (["a.timer"], 0)
    assert "cannot be read" in caplog.text


def test_another_user_s_socket_is_not_connected_to(system: FakeSystemd, tmp_path: Path) -> None:
    connecting = dbus.connect(tmp_path / "run/systemd/private", USER.pw_uid + 1, Patience(20))
    with pytest.raises(SeamlessError, match="no socket of user"), connecting:
        pass
    assert (names(tmp_path), system.connections) == (["a.timer"], 1)
