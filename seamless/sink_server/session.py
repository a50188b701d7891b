"""One daemon's link to a sink server. Its tunnels end with it, which silences its sinks."""

import contextlib
import functools
import re
import socket
import threading
from collections.abc import Callable
from typing import Any

from seamless.linux import procfs
from seamless.network.pump import Pump
from seamless.network.taps import open_sink_tap
from seamless.network.wires import TapWire, Tunnel, Wire
from seamless.protocol import guest, tracer
from seamless.protocol.duplex import Duplex
from seamless.protocol.errors import BadMessage, SeamlessError
from seamless.protocol.guest import done
from seamless.protocol.state import Update
from seamless.sink.file_cache import Reader
from seamless.sink_server import messages
from seamless.sink_server.leases import Leases

_PULL_SECONDS = 60
_SILENT_SECONDS = 30


class Relay:
    """Joins one of a sink's taps to its tunnel."""

    def __init__(self, request: messages.OpenTunnel, vxlan_port: int) -> None:
        if not request.sink.is_alive():
            raise SeamlessError("the container for its copies ended")
        with contextlib.ExitStack() as opened:
            tunnel = Tunnel(request.server_address, vxlan_port, request.vni, echoing=True)
            opened.callback(tunnel.close)
            tunnel.connect(request.gate_address, request.gate_port)
            tap = TapWire(open_sink_tap(request.sink.network, request.interface))
            opened.callback(tap.close)
            pump = Pump(request.sink.name)
            opened.callback(pump.close)
            pump.add(tunnel.fileno(), _passing(tunnel, tap))
            pump.add(tap.fileno(), _passing(tap, tunnel))
            self.close = opened.pop_all().close


def _passing(source: Wire, target: Wire) -> Callable[[bytes], None]:
    def pass_on(data: bytes) -> None:
        if frame := source.unwrap(data):
            target.send(frame)

    return pass_on


class Relays:
    """Of all sessions: a daemon that was restarted takes its taps over before its old link has timed out."""

    def __init__(self, vxlan_port: int) -> None:
        self.vxlan_port = vxlan_port
        self._open: dict[tuple[str, str], tuple[object, Relay]] = {}
        self._lock = threading.Lock()

    def open(self, owner: object, request: messages.OpenTunnel) -> None:
        with self._lock:
            if old := self._open.pop(key := (request.sink.name, request.interface.mac), None):
                old[1].close()
            self._open[key] = owner, Relay(request, self.vxlan_port)

    def close(self, owner: object = None, sink_name: str = "") -> None:
        with self._lock:
            for key in [key for key, (its, _) in self._open.items() if its is owner or key[0] == sink_name]:
                self._open.pop(key)[1].close()

    def __len__(self) -> int:
        return len(self._open)


class Session:
    def __init__(self, link: socket.socket, leases: Leases, relays: Relays) -> None:
        self._link, self._leases, self._relays = link, leases, relays
        self._tokens: set[str] = set()
        self._duplex = Duplex(link, "a daemon", self._handlers(), leads=False, limit_bytes=messages.LIMIT_BYTES)

    def run(self) -> None:
        with self._link:
            self._link.settimeout(_SILENT_SECONDS)
            self._duplex.run()
        self._relays.close(owner=self)

    def offer(self, notice: tracer.Notice) -> None:
        if notice.token in self._tokens:
            self._duplex.tell(notice)

    def _handlers(self) -> dict[type, Callable[[Any], object]]:
        leases, host = self._leases, self._leases.sink_host
        return {
            tracer.Export: lambda request: host.tracer.call(request, tracer.Exported),
            messages.Claim: self._claim,
            messages.Hello: lambda _: messages.Greeting(
                messages.SINK_SERVER_PROTOCOL, self._relays.vxlan_port, tuple(procfs.cpu_flags()), takes_drafts=True
            ),
            messages.StartSink: lambda request: leases.start(_plain(request.name), request.memory_bytes),
            messages.OpenTunnel: done(lambda request: self._relays.open(self, request)),
            messages.TakeFile: done(
                lambda request: host.files.obtain(_plain(request.vm_uuid), request.file, self._reader(request.errand))
            ),
            messages.Restore: done(self._restore),
            tracer.Start: lambda request: host.tracer.call(request, guest.Done),
            tracer.Discard: done(self._discard),
            messages.RemoveSink: done(self._remove),
        }

    def _claim(self, claim: messages.Claim) -> messages.Standing:
        standing = self._leases.renew(claim)
        self._tokens.update(set(claim.tokens) - set(standing.gone))
        return standing

    def _reader(self, errand: str) -> Reader:
        def read(source: str, offset: int, length: int) -> bytes:
            return self._duplex.call(messages.Pull(errand, source, offset, length), guest.Chunk, _PULL_SECONDS).data

        return read

    def _restore(self, request: messages.Restore) -> None:
        _plain(request.job.vm_uuid), _plain(request.job.sink.name)
        self._tokens.add(request.job.token)
        self._leases.add_group(request.job.token)
        catch_up = functools.partial(self._duplex.call, messages.PullUpdate(request.errand), Update, _PULL_SECONDS)
        self._leases.sink_host.restore(request.job, self._reader(request.errand), catch_up)

    def _discard(self, request: tracer.Discard) -> None:
        self._leases.discard(request.token)
        self._tokens.discard(request.token)

    def _remove(self, request: messages.RemoveSink) -> None:
        self._relays.close(sink_name=request.name)
        self._leases.remove(_plain(request.name))


def _plain(name: str) -> str:
    """These become the names of folders."""
    if not re.fullmatch(r"\w[\w-]{0,99}", name, re.ASCII):
        raise BadMessage(f"{name[:100]!r} is not the name of a sink or a VM")
    return name
