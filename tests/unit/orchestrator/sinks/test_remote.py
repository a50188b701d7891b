"""The link to a sink server and its tunnel, over loopback, and what a server that misbehaves can get."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from seamless.network.wires import Tunnel
from seamless.orchestrator.sinks import placing, remote
from seamless.protocol import guest, tracer
from seamless.protocol.caller import NoAnswer
from seamless.protocol.duplex import Duplex
from seamless.protocol.errors import SeamlessError
from seamless.protocol.state import MappedFile, Snapshot, Update
from seamless.sink.container import Sink
from seamless.sink.host import Restoration
from seamless.sink_server import messages


@contextlib.contextmanager
def joined(near_handlers, far_handlers):
    near_end, far_end = socket.socketpair()
    ends = Duplex(near_end, "far", near_handlers, True, 1 << 20), Duplex(far_end, "near", far_handlers, False, 1 << 20)
    with near_end, far_end:
        for end in ends:
            threading.Thread(target=end.run, daemon=True).start()
        yield *ends, far_end
        with contextlib.suppress(OSError):
            far_end.shutdown(socket.SHUT_RDWR)
        assert all(end.ended.wait(10) for end in ends)


def test_a_slow_request_holds_up_no_other_and_a_lost_link_ends_it():
    begun, never = threading.Event(), threading.Event()
    handlers = {guest.WarmUp: lambda _: begun.set() or never.wait(30), guest.Hello: lambda _: guest.Done()}
    with joined({}, handlers) as (near, _, far_end), ThreadPoolExecutor() as pool:
        slow = pool.submit(near.call, guest.WarmUp(), guest.Done, 60)
        assert begun.wait(10)
        assert near.call(guest.Hello(), guest.Done, 10) == guest.Done()
        far_end.shutdown(socket.SHUT_RDWR)
        with pytest.raises(NoAnswer, match="the link to far was lost"):
            slow.result(10)


class FakeLink:
    def __init__(self, server, _log_in, handlers, _pulse, _workers):
        self.handlers, self.connection, self.failure, self.tried = handlers, True, "", threading.Event()
        self.tried.set()

    def silent_seconds(self):
        return 0


@pytest.fixture(autouse=True)
def no_ssh(monkeypatch):
    monkeypatch.setattr(remote, "Link", FakeLink)


def test_a_sink_server_can_read_only_the_file_that_it_is_being_sent():
    site, outcomes = remote.RemoteSite("sink1", None, None, None, None), []

    def take(request):
        for errand, source in ((request.errand, "offered"), (request.errand, "other"), ("guessed", "offered")):
            try:
                outcomes.append(far.call(messages.Pull(errand, source, 0, 4), guest.Chunk, 10).data)
            except SeamlessError as error:
                outcomes.append(str(error))
        return guest.Done()

    with joined(site.link.handlers, {messages.TakeFile: take}) as (near, far, _):
        site.link.connection = SimpleNamespace(duplex=near)
        site.send_file("uuid", MappedFile("key", 4, "offered", ()), lambda source, *_: source.encode())
    assert outcomes == [b"offered", *["the sink server asked for something that it was not offered"] * 2]


def test_a_sink_server_can_have_a_group_frozen_only_once_for_its_draft():
    site, outcomes, update = remote.RemoteSite("sink1", None, None, None, None), [], Update((), (), 1, 2)

    def restore(request):
        for errand in ("guessed", request.errand, request.errand):
            try:
                outcomes.append(far.call(messages.PullUpdate(errand), Update, 10))
            except SeamlessError:
                outcomes.append("refused")
        return guest.Done()

    with joined(site.link.handlers, {messages.Restore: restore}) as (near, far, _):
        site.link.connection = SimpleNamespace(duplex=near)
        site.restore(
            Restoration(Sink("sink", 0, 0), "uuid", "token", Snapshot((), (), 0, 0), (), 0, 10), None, lambda: update
        )
    assert outcomes == ["refused", update, "refused"]


def test_a_sink_server_is_heard_only_about_its_own_copies():
    heard = []
    site = remote.RemoteSite("sink1", None, lambda: messages.Claim((), ("own",)), heard.append, None)
    for token in ("another", "own", "own"):
        site.link.handlers[tracer.Notice](tracer.Notice(token, "wake", "x" * 10_000))
    assert [(notice.token, len(notice.reason)) for notice in heard] == [("own", 500)]


def test_servers_are_tried_by_free_memory_and_the_host_comes_last():
    sites = placing.Sites(SimpleNamespace(server=""), None, list, None, None)
    free = {"small": (1 << 30, 1), "large": (8 << 30, 1), "full": (9 << 30, 0), "starved": (1 << 20, 1)}
    for server, (free_bytes, places) in free.items():
        sites.of(SimpleNamespace(sink_server=server)).standing = messages.Standing(free_bytes, places, "", (), ())
    ranked, passed_over = sites.ranked([*free, "silent"])
    assert [site.server for site in ranked] == ["large", "small", ""]
    assert passed_over == {"full": "it is full", "starved": "it is short of memory", "silent": "it does not answer"}


def test_a_tunnel_speaks_vxlan_and_takes_only_its_own_network():
    with socket.socket(type=socket.SOCK_DGRAM) as peer, contextlib.closing(Tunnel("127.0.0.1", vni=0x123456)) as tunnel:
        peer.bind(("127.0.0.1", 0))
        tunnel.connect(*peer.getsockname())
        tunnel.send(b"frame")
        assert peer.recv(100) == bytes.fromhex("08000000 12345600") + b"frame"
        assert tunnel.unwrap(bytes.fromhex("08000000 12345600") + b"frame") == b"frame"
        assert tunnel.unwrap(bytes.fromhex("08000000 12345700") + b"frame") == b""
