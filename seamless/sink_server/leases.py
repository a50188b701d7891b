"""The sinks and copies on a sink server, each under a lease that its daemon renews."""

import contextlib
import threading
import time
from collections.abc import Callable

from seamless.config.file import Config
from seamless.linux import procfs
from seamless.protocol import guest, tracer
from seamless.protocol.errors import Refused, SeamlessError
from seamless.sink.container import Containers, Sink
from seamless.sink.file_cache import FileCache
from seamless.sink.host import SinkHost
from seamless.sink.tracer_link import TracerLink
from seamless.sink_server import messages


class Leases:
    def __init__(self, config: Config, on_notice: Callable[[tracer.Notice], None]) -> None:
        daemon, self._settings = config.daemon, config.sink_server
        state_dir, run_dir = self._settings.state_dir, self._settings.run_dir
        self.sink_host = SinkHost(
            Containers(daemon.docker_host, daemon.sink_image, daemon.cgroup_parent, str(state_dir)),
            FileCache(state_dir / "files"),
            TracerLink(run_dir / "tracer.sock", self._note, self._on_tracer),
            run_dir,
        )
        self._on_notice = on_notice
        self._lock = threading.Lock()
        self._notices: dict[str, tracer.Notice] = {}
        self._sinks: dict[str, float] = {}  # when each was last claimed
        self._groups: dict[str, float] = {}
        self.tracer_is_known = threading.Event()
        self.leaving = False

    def _note(self, notice: tracer.Notice) -> None:
        with self._lock:
            if notice.token in self._groups:
                self._notices[notice.token] = notice
        self._on_notice(notice)

    def _on_tracer(self, notices: tuple[tracer.Notice, ...]) -> None:
        with self._lock:
            self._notices = {notice.token: notice for notice in notices}
            self._groups = dict.fromkeys(self._notices, time.monotonic())
        self.tracer_is_known.set()

    def start(self, name: str, memory_bytes: int) -> Sink:
        with self._lock:
            if self.leaving or len(self._sinks) >= self._settings.max_sinks:
                raise Refused("it is stopping" if self.leaving else f"it has its max_sinks, {len(self._sinks)}")
            self._sinks[name] = time.monotonic()
        return self.sink_host.containers.start(name, memory_bytes)

    def add_group(self, token: str) -> None:
        with self._lock:
            self._groups[token] = time.monotonic()

    def remove(self, name: str) -> None:
        self.sink_host.remove(name)
        with self._lock:
            self._sinks.pop(name, None)

    def discard(self, token: str) -> None:
        self.sink_host.tracer.call(tracer.Discard(token), guest.Done)
        with self._lock:
            self._groups.pop(token, None)
            self._notices.pop(token, None)

    def renew(self, claim: messages.Claim) -> messages.Standing:
        alive = {sink.name for sink in claim.sinks if sink.is_alive()}
        obstacle = (
            "it is stopping" if self.leaving else "" if self.sink_host.containers.is_listening() else "dockerd ended"
        )
        with self._lock:
            held = self._groups.keys() & claim.tokens
            self._sinks.update(dict.fromkeys(alive, time.monotonic()))
            self._groups.update(dict.fromkeys(held, time.monotonic()))
            return messages.Standing(
                procfs.meminfo_bytes("MemAvailable"),
                self._settings.max_sinks - len(self._sinks),
                obstacle,
                (*({sink.name for sink in claim.sinks} - alive), *(set(claim.tokens) - held)),
                tuple(self._notices[token] for token in held & self._notices.keys()),
            )

    def sweep(self) -> None:
        """Remove what no daemon claims any more."""
        with contextlib.suppress(SeamlessError):
            names, now = self.sink_host.containers.names(), time.monotonic()
            with self._lock:
                self._sinks = {**dict.fromkeys(names, now), **self._sinks}
                sinks, groups = (
                    [key for key, claimed in leases.items() if now - claimed > messages.LEASE_SECONDS]
                    for leases in (self._sinks, self._groups)
                )
            for name in sinks:
                self.remove(name)
            for token in groups:
                self.discard(token)
