"""The daemon's API: a unix socket that takes one request on each connection. See docs/reference/api.md."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from seamless.orchestrator.api.access import CallerView, Credentials, peer_credentials
from seamless.orchestrator.api.connection import ClientGone, Connection, encode_line
from seamless.orchestrator.api.fleet_view import FleetView
from seamless.orchestrator.api.operations import Operations
from seamless.orchestrator.api.request import Request, parse_request
from seamless.orchestrator.fleet.member import Member
from seamless.orchestrator.fleet.peer import Peer
from seamless.protocol.errors import Refused, SeamlessError
from seamless.service.workers import NoThread, Workers

log = logging.getLogger(__name__)
_FORWARDED_OPERATIONS = ("status", "park", "wake", "shutdown", "why", "policy", "report")
_VMS_PER_LINE = 1000
_REPORT_SECONDS = 7 * 86400
_MOST_HOLD_SECONDS = 24 * 86400  # that poll(2) can wait


@dataclass(frozen=True)
class Limits:
    """Tenants are counted apart from the operator, so that they cannot lock the operator out."""

    connections_per_tenant: int = 32
    connections_of_all_tenants: int = 256
    connections_per_operator: int = 256
    timeout_seconds: float = 10.0  # for the whole request, and for each line of the reply


_DEFAULT_LIMITS = Limits()


class ApiServer:
    def __init__(
        self,
        service: Operations,
        path: Path,
        workers: Workers,
        limits: Limits = _DEFAULT_LIMITS,
        fleet: Member | None = None,
    ) -> None:
        self._fleet = fleet
        self._workers = workers
        self._service = service
        self._path = path
        self._limits = limits
        self._listening: tuple[socket.socket, Callable[[], None]] | None = None
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._peers: dict[socket.socket, Credentials] = {}

    def start(self) -> None:
        """Returns once clients can connect."""
        listener = _listen(self._path)
        self._listening = listener, self._workers.start("api", self._accept, listener).join

    def close(self) -> None:
        """Hang up on every client. A park or wake that has begun runs on."""
        if self._listening is None:
            return
        (listener, await_acceptor), self._listening = self._listening, None
        self._closing.set()
        self._path.unlink(missing_ok=True)
        listener.shutdown(socket.SHUT_RDWR)
        await_acceptor()
        listener.close()
        with self._lock:
            for peer in self._peers:
                with suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        while not self._closing.is_set():
            try:
                self._admit(listener.accept()[0])
            except (OSError, NoThread) as error:  # out of descriptors or threads
                if not self._closing.wait(0.1):
                    log.warning("the API cannot take a connection: %s", error)

    def _admit(self, peer: socket.socket) -> None:
        try:
            credentials = peer_credentials(peer)
            with self._lock:
                self._check_room(credentials)
                self._peers[peer] = credentials
            self._workers.start("api-client", self._serve, peer, credentials)
        except Refused as error:
            with peer, suppress(OSError):
                peer.send(encode_line("error", _describe(error)), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except BaseException:
            self._release(peer)
            raise

    def _check_room(self, caller: Credentials) -> None:
        limit = self._limits.connections_per_operator if caller.operator else self._limits.connections_per_tenant
        if sum(other.uid == caller.uid for other in self._peers.values()) >= limit:
            raise Refused(f"you have {limit} connections to the daemon, which is the limit; close one and try again")
        tenants = sum(not other.operator for other in self._peers.values())
        if not caller.operator and tenants >= self._limits.connections_of_all_tenants:
            raise Refused("the daemon has too many connections; try again later")

    def _release(self, peer: socket.socket) -> None:
        with self._lock:
            self._peers.pop(peer, None)
            peer.close()

    def _serve(self, peer: socket.socket, credentials: Credentials) -> None:
        connection = Connection(peer, self._limits.timeout_seconds)
        try:
            try:
                request = parse_request(connection.read_line())
                log.debug("uid %d asks for %s", credentials.uid, request.op, extra={"vm": request.vm})
                view = CallerView(self._service, credentials, request.requester)
                fleet = FleetView(self._fleet, view, self._workers, forwarded=request.requester is not None)
                connection.send("result", _route(request, view, fleet, connection))
            except ClientGone:
                raise
            except SeamlessError as error:
                connection.send("error", _describe(error))
            except Exception:
                log.exception("a request of uid %d failed", credentials.uid)
                # The exception's own text could name another tenant's VM.
                failure = SeamlessError("the daemon met an unexpected error; its log has the details")
                connection.send("error", _describe(failure))
        except ClientGone:
            log.debug("uid %d left before its reply", credentials.uid)
        finally:
            self._release(peer)


def _route(request: Request, view: CallerView, fleet: FleetView, connection: Connection) -> object:
    if request.vm and request.op in _FORWARDED_OPERATIONS:
        with fleet.peer_with(request.vm) as peer:
            if peer:
                return _forward(request, request.vm, peer, connection)
    return _perform(request, view, fleet, connection)


def _forward(request: Request, vm: str, peer: Peer, connection: Connection) -> object:
    match request.op:
        case "park":
            progress = partial(connection.offer, "progress")
            return peer.park(vm, strategy=request.strategy, dry_run=request.dry_run, progress=progress)
        case "wake":
            return peer.wake(vm)
        case "shutdown":
            return peer.shutdown(vm)
        case "why":
            return peer.why(vm)
        case "policy":
            return peer.policy(vm, request.changes)
        case "report":
            return peer.report(vm, seconds=_seconds(request))
    return peer.status(vm)


def _perform(request: Request, view: CallerView, fleet: FleetView, connection: Connection) -> object:
    vm = request.vm or ""
    match request.op:
        case "names":
            return view.names()
        case "status":
            return view.statuses() if request.vm is None else view.status(vm)
        case "park":
            return view.park(vm, request.strategy, request.dry_run, lambda step: connection.offer("progress", step))
        case "wake":
            return view.wake(vm)
        case "shutdown":
            return view.shutdown(vm)
        case "why":
            return view.why(vm)
        case "policy":
            return view.policy(vm, request.changes)
        case "examine":
            return view.examine(vm)
        case "wake_or_save":
            return view.wake_or_save(partial(connection.offer, "progress"))
        case "prepare_reboot":
            return view.prepare_reboot(partial(connection.offer, "progress"))
        case "upgrade":
            return view.upgrade(vm, request.prepare, request.copy, partial(connection.offer, "progress"))
        case "fleet":
            with closing(fleet.vms()) as vms:
                while some := list(islice(vms, _VMS_PER_LINE)):
                    connection.send("vms", some)
            return fleet.hosts()
        case "drain":
            return fleet.drain(request.host, request.undo, partial(connection.offer, "progress"))
        case "receive" if request.arrival:
            fleet.receive(vm, request.arrival, partial(connection.send, "held"), connection.hung_up)
        case "reload":
            return view.reload()
        case "report":
            return fleet.report(_seconds(request)) if request.fleet else view.report(request.vm, _seconds(request))
        case "keep_awake" if request.seconds is not None:
            view.keep_awake_for(vm, request.seconds, request.reason)
        case "keep_awake":
            with view.keep_awake(vm, request.reason) as most_seconds:
                connection.send("held", True)
                connection.hung_up(most_seconds and min(most_seconds, _MOST_HOLD_SECONDS))
            raise ClientGone
        case "events":
            with closing(view.events(request.vm, request.follow)) as events:
                for event in events:
                    if event is not None:
                        connection.send("event", event)
                    elif connection.hung_up():
                        raise ClientGone
    return None


def _seconds(request: Request) -> float:
    return _REPORT_SECONDS if request.seconds is None else request.seconds


def _describe(error: SeamlessError) -> dict[str, str]:
    return {"kind": error.kind, "message": str(error)}


def _listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
            path.parent.chmod(0o755)  # whatever the umask, since tenants must reach the socket
        _remove_stale(path)
        listener.bind(str(path))
        path.chmod(0o666)
        listener.listen(128)
    except OSError as error:
        listener.close()
        raise Refused(
            f"cannot listen on {path}: {error.strerror or error}; run as root, or configure another socket"
        ) from error
    except Refused:
        listener.close()
        raise
    return listener


def _remove_stale(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_socket():
        raise Refused(f"{path} exists and is not a socket; remove it, or configure another socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
        except BlockingIOError:
            pass  # Its backlog is full, so somebody listens.
    raise Refused(f"another daemon is listening on {path}; stop it first, or configure another socket")
