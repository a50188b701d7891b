"""What the daemon does about a tracer of another protocol, or one that is slow to start."""

import signal
import socket
import subprocess
import threading
from types import SimpleNamespace

import pytest

from seamless.protocol import framing
from seamless.protocol.errors import Refused
from seamless.protocol.release import INSTALLED
from seamless.protocol.tracer import TRACER_PROTOCOL, About, Notice
from seamless.sink import tracer_link
from seamless.sink.tracer_link import TracerLink

COPY = Notice("token", "running")


@pytest.fixture
def process():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


def answer(link, about):
    with link:
        (request,) = framing.Reader(1000).feed(link.recv(1000))
        link.sendall(framing.encode(request.serial, about))


@pytest.mark.parametrize("protocol", [TRACER_PROTOCOL, TRACER_PROTOCOL + 1])
def test_one_with_copies_is_left_alone_and_stops_the_start(tmp_path, process, protocol):
    link = TracerLink(tmp_path / "s", print, print)
    with socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX) as listener:
        about = About(protocol, process.pid, (COPY,), "9.0")
        threading.Thread(target=lambda: answer(listener.accept()[0], about), daemon=True).start()
        if protocol == TRACER_PROTOCOL:
            link.check_protocol()
        else:
            with pytest.raises(Refused, match=rf"speaks protocol 2, not 1; .* release \(9\.0\).* `kill {process.pid}`"):
                link.check_protocol()
    assert process.poll() is None


def test_one_without_copies_is_ended_and_never_used(tmp_path, process):
    connected, (near, far) = [], socket.socketpair()
    about = About(TRACER_PROTOCOL + 1, process.pid, (), INSTALLED)
    threading.Thread(target=answer, args=(far, about), daemon=True).start()
    with near:
        TracerLink(tmp_path / "s", print, connected.append)._listen(near)
    assert (connected, process.wait(30)) == ([], -signal.SIGTERM)


@pytest.mark.parametrize(("is_at_work", "expected"), [(True, 1), (False, 30)])
def test_another_is_started_only_when_the_last_has_stopped_working(tmp_path, monkeypatch, is_at_work, expected):
    link, spawned, seconds = TracerLink(tmp_path / "s", print, print), [], [0]

    def sleep(_):
        seconds[0] += 1
        if seconds[0] == 60:
            raise KeyboardInterrupt

    monkeypatch.setattr(tracer_link, "time", SimpleNamespace(monotonic=lambda: seconds[0], sleep=sleep))
    monkeypatch.setattr(tracer_link.procfs, "is_at_work", lambda _: is_at_work and bool(spawned))
    monkeypatch.setattr(link, "_spawn", lambda: spawned.append(seconds[0]))
    with pytest.raises(KeyboardInterrupt):
        link._follow()
    assert len(spawned) == expected
