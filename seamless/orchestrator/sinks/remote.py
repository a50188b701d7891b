"""A sink server, as the daemon uses it. It runs tenants' code, so it is trusted only with the sinks that it has."""

import contextlib
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import paramiko

from seamless.linux.waiting import wait_until
from seamless.network.wires import SILENT_SECONDS, Tunnel, Wire
from seamless.orchestrator.sinks.link import DEAD_SECONDS, Connection, Link
from seamless.protocol import guest, tracer
from seamless.protocol.caller import NoAnswer
from seamless.protocol.duplex import Duplex
from seamless.protocol.errors import BadMessage, Refused, SeamlessError
from seamless.protocol.inventory import Interface
from seamless.protocol.state import MappedFile, Update
from seamless.service.workers import Workers
from seamless.sink.container import Sink
from seamless.sink.file_cache import Reader
from seamless.sink.host import Restoration
from seamless.sink_server import messages

T = TypeVar("T")
_ANSWER_SECONDS = 60
_MOST_TEXT = 500


class RemoteSite:
    def __init__(
        self,
        server: str,
        log_in: Callable[[str], paramiko.SSHClient],
        claim: Callable[[], messages.Claim],
        on_notice: Callable[[tracer.Notice], None],
        workers: Workers,
    ) -> None:
        self.server = server
        self._claim, self._on_notice = claim, on_notice
        self._errands: dict[str, tuple[Reader, Collection[str]]] = {}
        self._drafts: dict[str, Callable[[], Update]] = {}  # by errand
        self._heard: set[tracer.Notice] = set()
        self._chores: list[object] = []  # removals that wait for the link
        self.standing: messages.Standing | None = None
        handlers: dict[type, Callable[[Any], object]] = {
            messages.Pull: self._pull,
            messages.PullUpdate: self._pull_update,
            tracer.Notice: self._notice,
        }
        self.link = Link(server, log_in, handlers, self._pulse, workers)

    def _pulse(self, duplex: Duplex) -> None:
        claim = self._claim()
        self.standing = standing = duplex.call(claim, messages.Standing, DEAD_SECONDS)
        self._heard = {notice for notice in self._heard if notice.token in claim.tokens}
        lost = f"the supervisor of the copies on {self.server} ended, and the copies with it"
        gone = (tracer.Notice(token, "wake", lost) for token in set(standing.gone).intersection(claim.tokens))
        for notice in (*standing.notices[: len(claim.tokens)], *gone):
            self._notice(notice)
        while self._chores:
            duplex.tell(self._chores.pop())

    def _notice(self, notice: tracer.Notice) -> guest.Done:
        notice = tracer.Notice(notice.token, notice.state, notice.reason[:_MOST_TEXT], notice.needs_time)
        if notice not in self._heard and len(self._heard) < 10_000 and notice.token in self._claim().tokens:
            self._heard.add(notice)
            self._on_notice(notice)
        return guest.Done()

    def _pull(self, pull: messages.Pull) -> guest.Chunk:
        read, sources = self._errands.get(pull.errand, (None, ()))
        if not read or pull.source not in sources or not 0 <= pull.length <= guest.READ_LIMIT_BYTES:
            raise BadMessage("the sink server asked for something that it was not offered")
        return guest.Chunk(read(pull.source, pull.offset, pull.length))

    def _pull_update(self, pull: messages.PullUpdate) -> Update:
        if not (catch_up := self._drafts.pop(pull.errand, None)):
            raise BadMessage("the sink server asked for something that it was not offered")
        return catch_up()

    @contextlib.contextmanager
    def _errand(self, read: Reader, sources: Collection[str]) -> Iterator[str]:
        self._errands[errand := secrets.token_hex(16)] = read, sources
        try:
            yield errand
        finally:
            del self._errands[errand]
            self._drafts.pop(errand, None)

    def _connection(self) -> Connection:
        """A link that has only just ended may be back in time."""
        wait_until(lambda: bool(self.link.connection) or self.link.silent_seconds() > DEAD_SECONDS, DEAD_SECONDS)
        if not (connection := self.link.connection):
            raise SeamlessError(f"the sink server {self.server} cannot be reached: {self.link.failure}")
        return connection

    def _call(self, request: object, reply: type[T], seconds: float = _ANSWER_SECONDS) -> T:
        return self._connection().duplex.call(request, reply, seconds)

    def obstacle(self) -> str:
        """Why it cannot take another sink."""
        if not (self.link.connection and self.standing) or self.link.silent_seconds() > SILENT_SECONDS:
            return self.link.failure or "it does not answer"
        return self.standing.obstacle[:_MOST_TEXT] or ("" if self.standing.free_places > 0 else "it is full")

    def check(self) -> None:
        if obstacle := self.obstacle():
            raise Refused(f"the sink server {self.server} takes no copies: {obstacle}")

    def cpu_flags(self) -> Collection[str]:
        return self._connection().greeting.cpu_flags

    def takes_drafts(self) -> bool:
        return self._connection().greeting.takes_drafts

    def start(self, name: str, memory_bytes: int) -> Sink:
        sink = self._call(messages.StartSink(name, memory_bytes), Sink)
        return Sink(name, sink.pid, sink.started)

    def wire(self, sink: Sink, interface: Interface) -> Wire:
        connection = self._connection()
        tunnel = Tunnel(connection.own_address)
        try:
            ends = (connection.server_address, connection.own_address, tunnel.port)
            self._call(messages.OpenTunnel(sink, interface, tunnel.vni, *ends), guest.Done)
            tunnel.connect(connection.server_address, connection.greeting.vxlan_port)
            tunnel.prove(interface.mtu)
        except BaseException as error:
            tunnel.close()
            if isinstance(error, (OSError, OverflowError)):
                raise SeamlessError(f"VXLAN to the sink server {self.server} failed: {error}") from error
            raise
        return tunnel

    def send_file(self, vm_uuid: str, file: MappedFile, read: Reader) -> None:
        with self._errand(read, {file.source}) as errand:
            self._call(messages.TakeFile(errand, vm_uuid, file), guest.Done)

    def restore(self, job: Restoration, read: Reader, catch_up: Callable[[], Update]) -> None:
        processes = job.snapshot.processes
        sources = {*(each.pages for each in processes), *(file.source for each in processes for file in each.files)}
        with self._errand(read, sources) as errand:
            self._drafts[errand] = catch_up
            self._call(messages.Restore(errand, job), guest.Done, job.seconds + 1)

    def ask_tracer(self, request: object, reply: type[T]) -> T:
        if isinstance(request, tracer.Discard) and not self.link.connection:
            self._chores.append(request)
            raise SeamlessError(f"the sink server {self.server} cannot be reached")
        started = time.monotonic()
        try:
            return self._call(request, reply)
        except NoAnswer:  # All three can be repeated.
            if time.monotonic() - started > DEAD_SECONDS:
                raise
            return self._call(request, reply)

    def trouble(self, sink: Sink) -> str:
        standing = self.standing
        if self.link.silent_seconds() > SILENT_SECONDS:
            return f"the link to its sink server {self.server} was lost"
        if standing and sink.name in standing.gone:
            return "the container for its copies ended"
        obstacle = standing.obstacle[:_MOST_TEXT] if standing else ""
        return obstacle and f"its sink server {self.server} said that {obstacle}"

    def resident_bytes(self, sink: Sink) -> int:
        return 0

    def remove(self, name: str) -> None:
        """Never waits for a link that is down. If the daemon ends first, the sink's lease runs out."""
        if self.link.connection:
            with contextlib.suppress(NoAnswer):
                self._call(messages.RemoveSink(name), guest.Done)
                return
        self._chores.append(messages.RemoveSink(name))
