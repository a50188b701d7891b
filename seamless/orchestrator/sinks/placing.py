"""Choose where a sink runs: on the sink server with the most free memory, and failing those on this host."""

import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence

import paramiko

from seamless.orchestrator.sinks.remote import RemoteSite
from seamless.orchestrator.sinks.sites import LocalSite, Site
from seamless.orchestrator.store.records import ParkRecord
from seamless.protocol.tracer import Notice
from seamless.service.workers import Workers
from seamless.sink_server.messages import Claim

_FIRST_CONTACT_SECONDS = 10
_LEAST_FREE_BYTES = 128 << 20


class Sites:
    def __init__(
        self,
        local: LocalSite,
        log_in: Callable[[str], paramiko.SSHClient],
        records: Callable[[], Iterable[ParkRecord]],
        on_notice: Callable[[Notice], None],
        workers: Workers,
    ) -> None:
        self.local, self._workers = local, workers
        self._log_in, self._records, self._on_notice = log_in, records, on_notice
        self._remotes: dict[str, RemoteSite] = {}
        self._lock = threading.Lock()

    def _remote(self, server: str) -> RemoteSite:
        with self._lock:
            if server not in self._remotes:
                claim = functools.partial(self._claim, server)
                self._remotes[server] = RemoteSite(server, self._log_in, claim, self._on_notice, self._workers)
            return self._remotes[server]

    def _claim(self, server: str) -> Claim:
        there = [record for record in self._records() if record.sink_server == server]
        tokens = tuple(group.token for record in there for group in record.groups if group.live)
        return Claim(tuple(record.sink for record in there if record.sink), tokens)

    def of(self, record: ParkRecord) -> Site:
        return self._remote(record.sink_server) if record.sink_server else self.local

    def ranked(self, servers: Sequence[str]) -> tuple[list[Site], dict[str, str]]:
        """The sites to try in turn, and why each other server is not among them."""
        remotes, deadline = [self._remote(server) for server in servers], time.monotonic() + _FIRST_CONTACT_SECONDS
        usable, passed_over = [], {}
        for remote in remotes:
            remote.link.tried.wait(max(0, deadline - time.monotonic()))
            free_bytes = remote.standing.free_bytes if remote.standing else 0
            if obstacle := remote.obstacle() or ("it is short of memory" if free_bytes < _LEAST_FREE_BYTES else ""):
                passed_over[remote.server] = obstacle
            else:
                usable.append((free_bytes, remote))
        return [*(remote for _, remote in sorted(usable, key=lambda each: -each[0])), self.local], passed_over
