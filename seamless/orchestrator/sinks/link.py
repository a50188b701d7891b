"""The daemon's persistent SSH connection to one sink server. It connects again by itself."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paramiko

from seamless.protocol.duplex import Duplex
from seamless.protocol.errors import Refused, SeamlessError
from seamless.service.workers import Workers
from seamless.sink_server import messages

log = logging.getLogger(__name__)
_PULSE_SECONDS = 1.0
# The VM is resumed long before this. Its gateways stay frozen until then, in case their deltas still come.
DEAD_SECONDS = 8.0
_GREETING_SECONDS = 20
_MOST_PAUSE_SECONDS = 5.0
# Since 9.8 sshd gives an address a penalty of 5 s for each failed login, and shuts it out once it owes 15 s.
_REFUSED_PAUSE_SECONDS = 15.0


@dataclass(frozen=True)
class Connection:
    duplex: Duplex
    greeting: messages.Greeting
    own_address: str
    server_address: str


class Link:
    def __init__(
        self,
        server: str,
        log_in: Callable[[str], paramiko.SSHClient],
        handlers: dict[type, Callable[[Any], object]],
        pulse: Callable[[Duplex], None],
        workers: Workers,
    ) -> None:
        self._workers = workers
        self._server, self._log_in, self._handlers, self._pulse = server, log_in, handlers, pulse
        self._connection: Connection | None = None
        self._heard_at = time.monotonic()
        self.failure = ""  # of the last attempt
        self.tried = threading.Event()
        workers.start(f"link to {server}", self._keep_connected)

    @property
    def connection(self) -> Connection | None:
        connection = self._connection
        return connection if connection and not connection.duplex.ended.is_set() else None

    def silent_seconds(self) -> float:
        connection = self._connection
        return time.monotonic() - (connection.duplex.heard_at if connection else self._heard_at)

    def _keep_connected(self) -> None:
        pause = 0.1
        while True:
            try:
                with self._log_in(self._server) as client:
                    self._converse(client)
            except Exception as error:
                failure = str(error) or type(error).__name__
                if failure != self.failure:
                    log.warning("the sink server %s: %s", self._server, failure)
                self.failure = failure
                if (
                    isinstance(error, Refused) and self.silent_seconds() > DEAD_SECONDS
                ):  # Until then VMs may depend on it.
                    pause = _REFUSED_PAUSE_SECONDS
            if connection := self._connection:
                self._heard_at, self._connection, pause = connection.duplex.heard_at, None, 0.1
            self.tried.set()
            time.sleep(pause)
            pause = min(pause * 2, _MOST_PAUSE_SECONDS)

    def _converse(self, client: paramiko.SSHClient) -> None:
        transport = client.get_transport()
        stream = transport.sock if transport else None
        if not transport or not isinstance(stream, socket.socket):
            raise SeamlessError("it hung up")
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel = transport.open_session(timeout=_GREETING_SECONDS)
        channel.exec_command("seamless sink-proxy")
        duplex = Duplex(channel, f"the sink server {self._server}", self._handlers, True, messages.LIMIT_BYTES)
        self._workers.start(f"link to {self._server}", duplex.run)
        try:
            greeting = duplex.call(messages.Hello(), messages.Greeting, _GREETING_SECONDS)
        except SeamlessError as error:
            said = channel.recv_stderr(500).decode(errors="replace").strip() if channel.recv_stderr_ready() else ""
            raise SeamlessError(said or str(error)) from error
        if greeting.protocol != messages.SINK_SERVER_PROTOCOL:
            raise Refused(f"it speaks protocol {greeting.protocol}, not {messages.SINK_SERVER_PROTOCOL}; upgrade it")
        self._pulse(duplex)
        self._connection = Connection(duplex, greeting, stream.getsockname()[0], stream.getpeername()[0])
        self.failure = ""
        self.tried.set()
        try:
            while not duplex.ended.wait(_PULSE_SECONDS):
                self._pulse(duplex)
            raise SeamlessError("it hung up")
        finally:
            with contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)  # paramiko would first wait to say goodbye.
