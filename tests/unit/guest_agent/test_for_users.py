"""`status`, timed inhibitors, the journal's lines and the notice at login."""

import contextlib
import logging
import math
import os
import queue
import select
import socket
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from seamless.guest_agent import login_notice, timed_inhibitors, user_server
from seamless.guest_agent.inhibit import inhibitors
from seamless.guest_agent.main import main
from seamless.guest_agent.park_history import Recorder, read_history
from seamless.guest_agent.status import status
from seamless.guest_agent.times import duration, parse_duration
from seamless.guest_agent.user_requests import SOCKET, Answer, End, Inhibit, Request, ask
from seamless.install.agent_bundle import unit_text
from seamless.protocol import codec
from seamless.protocol.errors import Refused

ANN, BOB = 61001, 61002


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path may be too long for a socket.
        for directory in ("run/seamless-agent", "proc/net"):
            Path(folder, directory).mkdir(parents=True)
        Path(folder, "proc/net/unix").touch()
        yield Path(folder)


class Clocks:
    wall, monotonic = 1_800_000_000.0, 500.0

    def run(self, seconds):
        self.wall += seconds
        self.monotonic += seconds

    def stand_still(self, seconds):
        self.wall += seconds


@pytest.fixture
def clocks(monkeypatch):
    clocks = Clocks()
    monkeypatch.setattr(time, "time", lambda: clocks.wall)
    monkeypatch.setattr(time, "monotonic", lambda: clocks.monotonic)
    monkeypatch.setattr(time, "localtime", time.gmtime)
    return clocks


def tell(root, uid, **request):
    return user_server.answer(codec.pack(Request(**request)), uid, root)


@pytest.mark.parametrize(("text", "seconds"), [("8h", 28800), (" 1h 30m", 5400), ("1.5 Days", 129600), ("90s", 90)])
def test_durations_are_read(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("seconds", "text"), [(-3, "0 s"), (0.26, "0.3 s"), (59.7, "1 min"), (3601, "1 h"), (90061, "1 d 1 h")]
)
def test_durations_are_shown(seconds, text):
    assert duration(seconds) == text


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--for", "8"], "8 has no unit"),
        (["--for", "3M"], "minutes or months"),
        (["--for=-1h"], "is not a duration"),
        (["--for", "1,5h"], "is not a duration"),
        (["--for", "1m1h"], "is not a duration"),
        (["--for", "\x1b[2J"], r"'\x1b[2J' is not a duration"),
        (["--for", "0s"], "between a second and a year"),
        (["--for", "400d"], "between a second and a year"),
        (["--for", "8h", "--", "make"], "--for takes no command"),
        (["--for", "8h", "--end"], "not allowed with"),
        (["--all"], "only with --end"),
        ([], "--for 8h, or a command"),
    ],
)
def test_a_wrong_command_line_is_explained(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["inhibit", *arguments])
    assert complaint in capsys.readouterr().err


def test_a_timed_inhibitor_ends_by_the_wall_clock(root, clocks):
    tell(root, ANN, inhibit=Inhibit(3600, "build"))
    clocks.run(3599)
    assert inhibitors(root) == (f"build (user {ANN}, until 2027-01-15 09:00:00 GMT)",)
    clocks.stand_still(2)
    assert inhibitors(root) == ()


def test_only_the_same_user_and_reason_replace_an_inhibitor(root, clocks):
    for uid, seconds, why in ((ANN, 900, "a"), (ANN, 800, "b"), (BOB, 700, "a"), (ANN, 60, "a")):
        tell(root, uid, inhibit=Inhibit(seconds, why))
    assert sorted(each.until - clocks.wall for each in timed_inhibitors.in_force(root)) == [60, 700, 800]


def test_users_end_their_own_and_root_ends_anyones(root):
    def ended(uid, why=None, of_everyone=False):
        return [(each.uid, each.why) for each in tell(root, uid, end=End(why, of_everyone)).changed]

    for uid, why in ((ANN, "a"), (ANN, "b"), (BOB, "a")):
        tell(root, uid, inhibit=Inhibit(60, why))
    assert "only root" in tell(root, ANN, end=End(None, True)).refusal
    assert ended(0) == []
    assert ended(ANN, "a") == [(ANN, "a")]
    assert ended(ANN) == [(ANN, "b")]
    assert ended(0, of_everyone=True) == [(BOB, "a")]
    assert inhibitors(root) == ()


def test_each_user_has_a_limit(root):
    for number in range(timed_inhibitors.MOST_PER_USER):
        assert tell(root, ANN, inhibit=Inhibit(60, str(number))).changed
    assert "--end" in tell(root, ANN, inhibit=Inhibit(60, "more")).refusal
    assert tell(root, ANN, inhibit=Inhibit(90, "0")).changed
    assert tell(root, BOB, inhibit=Inhibit(60, "more")).changed


@pytest.mark.parametrize("seconds", [0, -1, math.nan, math.inf, 1e300])
def test_the_agent_checks_the_time_itself(root, seconds):
    assert tell(root, ANN, inhibit=Inhibit(seconds, "")).refusal
    assert inhibitors(root) == ()


def test_the_agent_knows_its_caller_and_outlives_bad_ones(root, monkeypatch):
    with pytest.raises(Refused, match="not running"):
        ask(Request(), root)
    monkeypatch.setattr(user_server, "_REQUEST_SECONDS", 0.3)
    user_server.start(root)
    for packed in (None, b"", b"\xff" * 9000, b"[" * 4000, codec.pack(Inhibit(1, "")), codec.pack(7)):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.connect(str(root / SOCKET))
            if packed is not None:
                link.send(packed)
            assert ask(Request(), root) == ()
    assert [each.uid for each in ask(Request(inhibit=Inhibit(60, "")), root)] == [os.getuid()]
    assert status(root)[1]


@pytest.fixture
def connect(root):
    with contextlib.ExitStack() as links:

        def connect():
            link = links.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            link.connect(str(root / SOCKET))
            link.settimeout(20)
            return link

        yield connect


def test_silent_callers_hold_up_nobody_and_crowd_out_only_their_own(root, connect, monkeypatch):
    most = user_server._MOST_WAITING
    uids = iter([ANN, *[BOB] * 2 * most, ANN])
    monkeypatch.setattr(user_server, "_uid_of", lambda _: next(uids))
    monkeypatch.setattr(user_server, "_REQUEST_SECONDS", 3600)
    user_server.start(root)
    slow, silent = connect(), [connect() for _ in range(2 * most)]
    assert [each.uid for each in ask(Request(inhibit=Inhibit(60, "")), root)] == [ANN]
    assert select.select(silent, [], [], 0)[0] == silent[: most + 2]
    slow.send(codec.pack(Request(end=End(None, False))))
    assert [each.uid for each in codec.unpack(Answer, slow.recv(4096)).changed] == [ANN]


def test_a_silent_caller_is_dropped_and_the_agent_then_sleeps_with_no_timer(root, connect, monkeypatch):
    timeouts, real_poll = queue.Queue(), select.poll

    def recording_poll():
        real = real_poll()
        return SimpleNamespace(register=real.register, poll=lambda timeout: timeouts.put(timeout) or real.poll(timeout))

    monkeypatch.setattr(user_server, "select", SimpleNamespace(poll=recording_poll, POLLIN=select.POLLIN))
    monkeypatch.setattr(user_server, "_REQUEST_SECONDS", 0.05)
    user_server.start(root)
    assert connect().recv(1) == b""
    assert [timeouts.get(timeout=20) is None for _ in range(3)] == [True, False, True]


def test_another_users_words_stay_text(root):
    tell(root, ANN, inhibit=Inhibit(60, "a\x1b[2J\nAgent: gone" + "x" * 500))
    (root / "proc/net/unix").write_bytes(b"0: 2 0 0 1 1 9 @seamless-inhibit/7/b\x1b]0;\r\n")
    first, second = status(root)[0].split("\n")[2:]
    assert first.startswith(r"Inhibited by:  a\x1b[2J Agent: gone")
    assert len(first) < 170
    assert second.strip() == r"b\x1b]0;\r (pid 7)"


def test_parks_are_logged_and_counted_in_real_time(root, clocks, caplog):
    caplog.set_level(logging.INFO)
    for seconds in (600, 7200):
        recorder = Recorder(root)  # The agent may be restarted.
        recorder.begin()
        clocks.stand_still(seconds)
        caplog.clear()
        recorder.note_resumed()
        assert not caplog.messages
        clocks.run(30)
        recorder.finish(seconds + 30)
    recorder.begin()
    recorder.note_objection("a hook said\nno")
    recorder.finish(0)
    assert caplog.messages == [
        "This VM was parked at 2027-01-15 08:10:30 GMT",
        "This VM woke at 2027-01-15 10:10:30 GMT, after 2 h parked",
        r"A park was called off, and this VM kept running: a hook said\nno",
    ]
    assert status(root) == (
        "Agent:         not running; start it with `sudo systemctl start seamless-agent`\n"
        "Last park:     2027-01-15 08:10:30 GMT, for 2 h\n"
        "Last wake:     2027-01-15 10:10:30 GMT, 30 s ago\n"
        "Since boot:    2 parks, 2 h 10 min in all; 1 park called off\n"
        "Inhibited by:  nothing",
        False,
    )


def test_files_that_cannot_be_written_stop_neither_a_wake_nor_the_agent(root, caplog):
    (root / "run/seamless-agent/history.new").mkdir()
    (root / "run/seamless-agent/timed-inhibitors.new").mkdir()
    (root / SOCKET).mkdir()
    (root / "run/motd.d").touch()
    Recorder(root).finish(5)
    login_notice.post(root)
    user_server.start(root)
    assert [record.levelname for record in caplog.records].count("WARNING") == 3
    assert read_history(root).parks == 0
    assert "Is a directory" in tell(root, ANN, inhibit=Inhibit(60, "")).refusal


def test_the_service_removes_the_notice_that_the_agent_posts(root):
    login_notice.post(root)
    (stop,) = (line for line in unit_text("seamless-agent.service").splitlines() if line.startswith("ExecStopPost="))
    assert "seamless-agent status" in (root / stop.split()[-1].lstrip("/")).read_text()
