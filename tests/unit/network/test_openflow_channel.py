"""The channel between the daemon and the app under ryu-manager."""

import json
import os
import socket
import stat
import struct
import threading
from unittest import mock

import pytest

from ryu_apps import channel
from ryu_apps.channel import ChannelError
from ryu_apps.rules import Diversion
from ryu_apps.switch import SwitchError
from seamless.network import openflow

PORTS = Diversion(1, 2, 3, b"frame")
REQUEST = {"version": 1, "action": "divert", "vm_port": 1, "outer_port": 2, "inner_port": 3, "announcement": "00"}


def spawn(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


@pytest.fixture
def path(tmp_path_factory):
    return str(tmp_path_factory.mktemp("of") / "app")


@pytest.fixture
def bridge():
    """The end that the daemon hands over, and the switch's."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.settimeout(5)
        yield ours, theirs


@pytest.fixture
def app(path):
    perform, listener = mock.Mock(return_value=""), channel.listen(path)
    thread = spawn(channel.serve, listener, perform, spawn)
    yield perform
    listener.shutdown(socket.SHUT_RDWR)
    listener.close()
    thread.join(5)
    assert not thread.is_alive()


def send(path, data, descriptors):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.settimeout(5)
        link.connect(path)
        socket.send_fds(link, [data if isinstance(data, bytes) else json.dumps(data).encode()], descriptors)
        return json.loads(link.recv(channel.MOST_BYTES))


def test_a_request_brings_its_connection_to_the_bridge(path, app, bridge):
    app.side_effect = lambda link, *_: link.sendall(b"hello") or "an obstacle"
    assert channel.call(path, bridge[0], "check", PORTS) == "an obstacle"
    assert app.call_args.args[1:] == ("check", PORTS)
    assert [bridge[1].recv(9), bridge[1].recv(9)] == [b"hello", b""]


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(SwitchError("no room"), SwitchError), (KeyError("no room" + "\U0001f600" * 999), ChannelError)],
)
def test_a_failure_of_the_switch_is_told_from_one_of_the_app(path, app, bridge, raised, seen):
    app.side_effect = raised
    with pytest.raises(seen, match="no room"):
        channel.call(path, bridge[0], "divert", PORTS)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (b"\xff{", "not a JSON object"),
        (b"[]", "not a JSON object"),
        (b"[" * 4000, "not a JSON object"),
        (b" " * 5000, "longer than 4096 bytes"),
        ({**REQUEST, "version": 2}, "version 2, not 1"),
        ({**REQUEST, "action": ["divert"]}, "action must be one of check, steer, divert, release, forget, stir"),
        ({**REQUEST, "vm_port": True}, "vm_port must be a port number"),
        ({**REQUEST, "outer_port": -1}, "outer_port must be a port number"),
        ({**REQUEST, "inner_port": 0xFFFF_FFFB}, "inner_port must be a port number"),
        ({**REQUEST, "announcement": "frame"}, "announcement must be a frame in hexadecimal"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_and_the_next_is_served(path, app, bridge, request_, cause):
    assert cause in send(path, request_, [bridge[0].fileno()])["error"]
    app.assert_not_called()
    assert send(path, {**REQUEST, "newer": 1}, [bridge[0].fileno()]) == {"version": 1, "answer": ""}


@pytest.mark.parametrize("count", [0, 2, 9])
def test_a_request_needs_one_connection_and_none_is_kept(path, app, bridge, count):
    assert "one connection to the bridge" in send(path, REQUEST, [bridge[0].fileno()] * count)["error"]
    bridge[0].close()
    assert bridge[1].recv(1) == b""


def test_a_silent_client_holds_up_nobody(path, app, bridge):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent:
        silent.connect(path)
        assert send(path, REQUEST, [bridge[0].fileno()])["answer"] == ""


def test_both_ends_refuse_another_user(path, app, bridge, monkeypatch):
    user = os.geteuid() + 1
    monkeypatch.setattr(socket.socket, "getsockopt", lambda *_: struct.pack("iII", 1, user, user))
    assert f"runs as user {user}" in send(path, REQUEST, [bridge[0].fileno()])["error"]
    with pytest.raises(ChannelError, match=f"cannot be used: the other end runs as user {user}"):
        channel.call(path, bridge[0], "divert", PORTS)
    app.assert_not_called()


def test_an_app_that_stalls_is_cut_off_from_the_bridge(path, bridge, monkeypatch):
    monkeypatch.setattr(channel, "ANSWER_SECONDS", 0.05)
    with channel.listen(path) as listener:
        with pytest.raises(ChannelError, match=r"did not answer within 0\.05 s"):
            channel.call(path, bridge[0], "divert", PORTS)
        with listener.accept()[0] as link:
            late = socket.socket(fileno=socket.recv_fds(link, 999, 1)[1][0])
    with late, pytest.raises(BrokenPipeError):
        late.send(b"flow")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [(b"", "closed without a message"), (b'{"version": 7}', "version 7"), (b'{"version": 1}', "has no answer")],
)
def test_a_bad_reply_names_its_fault(path, bridge, reply, cause):
    def answer():
        with listener.accept()[0] as link:
            link.recv(channel.MOST_BYTES)
            link.send(reply)

    with channel.listen(path) as listener:
        spawn(answer)
        with pytest.raises(ChannelError, match=cause):
            channel.call(path, bridge[0], "divert", PORTS)


def test_the_socket_is_private_and_only_a_dead_one_is_replaced(path):
    channel.listen(path).close()
    with channel.listen(path):
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
        with pytest.raises(ChannelError, match="another process listens there"):
            channel.listen(path)


def test_a_bad_path_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for path, cause in (
        ("", "must be absolute"),
        (tmp_path / "file", "is not a socket"),
        (tmp_path / "no/app", "No such file"),
        (tmp_path / ("long" * 30), "too long"),
    ):
        with pytest.raises(ChannelError, match=f"cannot listen on .*{cause}"):
            channel.listen(str(path))


@pytest.fixture
def embedded(monkeypatch):
    monkeypatch.setattr(openflow, "connect", lambda _: socket.socket(socket.AF_UNIX))
    monkeypatch.setattr(openflow, "perform", mock.Mock(return_value=""))
    return openflow.perform


def test_the_embedded_app_stands_in_for_a_release_but_not_for_a_check(path, embedded):
    driven = openflow.OpenFlowApp(path)
    with pytest.raises(ChannelError, match="cannot be reached: No such file"):
        driven.obstacle("br0", 1)
    embedded.assert_not_called()
    driven.release("br0", "nic", PORTS)
    assert embedded.call_args.args[1:] == ("release", PORTS)


def test_an_app_that_failed_is_avoided_until_a_check_passes(path, app, embedded):
    driven = openflow.OpenFlowApp(path)
    app.side_effect = [RuntimeError("broken"), "", ""]
    for _ in range(2):
        driven.release("br0", "nic", PORTS)
    assert (app.call_count, embedded.call_count) == (1, 2)
    driven.obstacle("br0", 1)
    driven.release("br0", "nic", PORTS)
    assert (app.call_count, embedded.call_count) == (3, 2)
