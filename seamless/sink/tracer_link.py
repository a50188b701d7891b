"""The daemon's side of the tracer: starts it when there is none, asks it, and passes on what it reports."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from seamless.linux import procfs
from seamless.linux.systemd import environment_for_children
from seamless.protocol import codec, framing
from seamless.protocol.caller import Caller, NoAnswer
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.patience import Patience
from seamless.protocol.release import INSTALLED
from seamless.protocol.tracer import TRACER_PROTOCOL, About, Notice, Subscribe

log = logging.getLogger(__name__)
T = TypeVar("T")
_REPLY_LIMIT_BYTES = 2**32 - 1
_ANSWER_SECONDS = 20


class TracerLink:
    def __init__(
        self, path: Path, on_notice: Callable[[Notice], None], on_connect: Callable[[tuple[Notice, ...]], None]
    ) -> None:
        """`on_connect` gets every group that the tracer has. Any other that was running has been lost."""
        self._path = path
        self._on_notice = on_notice
        self._on_connect = on_connect
        self._caller = Caller(str(path), "the supervisor of the copies", _REPLY_LIMIT_BYTES)
        self._connected = threading.Event()
        self._pid, self._spawned_pid, self._lets_clocks_run = 0, 0, False

    def check_protocol(self) -> None:
        """Raises `Refused` if a running tracer has copies that this release cannot bring home."""
        about = self._about()
        if about and about.protocol != TRACER_PROTOCOL and about.notices:
            raise Refused(
                f"the running supervisor of the copies speaks protocol {about.protocol}, not {TRACER_PROTOCOL}; wake "
                f"the VMs under its release ({about.release}), or give their connections up with `kill {about.pid}`"
            )

    def renew(self) -> None:
        """Before a restore. The first release's tracer lets a copy's clock run, so it is given no more of them."""
        if self._lets_clocks_run and (about := self._about()) and not about.stops_clocks:
            if about.notices:
                raise SeamlessError("VMs that the previous release parked still have copies; wake them first")
            self._connected.clear()
            self._caller.close()
            os.kill(about.pid, signal.SIGTERM)

    def _about(self) -> About | None:
        caller = Caller(str(self._path), "the supervisor of the copies", _REPLY_LIMIT_BYTES)
        with contextlib.closing(caller), contextlib.suppress(NoAnswer):
            return caller.call(Subscribe(), About, _ANSWER_SECONDS)
        return None

    def start(self) -> None:
        threading.Thread(target=self._follow, name="tracer", daemon=True).start()

    def call(self, request: object, reply: type[T]) -> T:
        starting = Patience(3, lambda: procfs.is_at_work([self._spawned_pid]))
        while not self._connected.wait(seconds := starting.next_wait_seconds()):
            if not seconds:
                raise SeamlessError("the supervisor of the copies does not start; see the daemon's log")
        return self._caller.call(request, reply, _ANSWER_SECONDS, lambda: procfs.is_at_work([self._pid]))

    def resident_bytes(self) -> int:
        try:
            return procfs.size_bytes(procfs.fields(f"/proc/{self._pid}/status")["VmRSS"])
        except (OSError, KeyError):
            return 0

    def _follow(self) -> None:
        spawn_at = 0.0
        while True:
            with contextlib.suppress(OSError, subprocess.CalledProcessError), socket.socket(socket.AF_UNIX) as link:
                if link.connect_ex(str(self._path)) == 0:
                    self._listen(link)
                    self._spawned_pid = 0
                elif time.monotonic() >= spawn_at and not procfs.is_at_work([self._spawned_pid]):
                    spawn_at = time.monotonic() + 2
                    self._spawn()  # Never beside one that is still starting, which would slow both.
            if self._connected.is_set():
                log.error("the supervisor of the copies ended")
                self._connected.clear()
                spawn_at = 0.0
            time.sleep(0.03)

    def _spawn(self) -> None:
        """As nobody's child, in a session of its own."""
        command = ["setsid", sys.executable, "-Pm", "seamless.sink.tracer", str(self._path)]
        in_background = ["sh", "-c", '"$@" >&2 & echo $!', "sh", *command]
        self._spawned_pid = int(subprocess.check_output(in_background, env=environment_for_children()))

    def _listen(self, link: socket.socket) -> None:
        reader = framing.Reader(_REPLY_LIMIT_BYTES)
        link.sendall(framing.encode(0, Subscribe()))
        while data := link.recv(1 << 16):
            for frame in reader.feed(data):
                if frame.kind == About.__name__:
                    about = codec.unpack(About, frame.body)
                    is_first, self._pid = not self._pid, about.pid
                    self._lets_clocks_run = not about.stops_clocks
                    is_foreign = about.protocol != TRACER_PROTOCOL
                    if (is_foreign or (is_first and about.release != INSTALLED)) and not about.notices:
                        os.kill(about.pid, signal.SIGTERM)  # It has no copies, so this release's can take over.
                    elif not is_foreign:
                        self._connected.set()
                        self._on_connect(about.notices)
                elif self._connected.is_set():
                    self._on_notice(codec.unpack(Notice, frame.body))
