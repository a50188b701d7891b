"""`seamless sink-server`: runs sinks for other hosts' VMs. Their daemons reach its socket through SSH."""

import logging
import select
import signal
import socket
import threading
import time
from pathlib import Path

from seamless.config.file import Config, load_config
from seamless.linux import systemd
from seamless.linux.waiting import wait_until
from seamless.protocol import tracer
from seamless.protocol.duplex import Duplex
from seamless.protocol.errors import Refused, SeamlessError
from seamless.service.logs import configure_logging
from seamless.service.start import become_service
from seamless.sink.container import Containers
from seamless.sink_server import messages
from seamless.sink_server.leases import Leases
from seamless.sink_server.proxy import connect
from seamless.sink_server.session import Relays, Session

log = logging.getLogger(__name__)
_SWEEP_SECONDS = 30
_LEAVING_SECONDS = 60


class SinkServer:
    def __init__(self, config: Config) -> None:
        self._path = config.sink_server.socket
        self._leases = Leases(config, self._on_notice)
        self._relays = Relays(config.sink_server.vxlan_port)
        self._sessions: set[Session] = set()

    def _on_notice(self, notice: tracer.Notice) -> None:
        for session in list(self._sessions):
            session.offer(notice)

    def start(self) -> None:
        self._leases.sink_host.tracer.check_protocol()
        self._leases.sink_host.erase_checkpoints()
        self._leases.sink_host.tracer.start()
        if not self._leases.tracer_is_known.wait(60):
            raise SeamlessError("the supervisor of the copies does not start; see the log")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._path))
        self._path.chmod(0o600)
        listener.listen()
        threading.Thread(target=self._accept, args=(listener,), name="accept", daemon=True).start()
        threading.Thread(target=self._sweep, name="sweep", daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                session = Session(listener.accept()[0], self._leases, self._relays)
                threading.Thread(target=self._serve, args=(session,), name="session", daemon=True).start()
            except (OSError, RuntimeError) as error:  # out of descriptors or threads
                log.warning("cannot take a connection: %s", error)
                time.sleep(0.5)

    def _serve(self, session: Session) -> None:
        self._sessions.add(session)
        try:
            session.run()
        finally:
            self._sessions.discard(session)

    def _sweep(self) -> None:
        while True:
            self._leases.sweep()
            time.sleep(_SWEEP_SECONDS)

    def leave(self) -> None:
        """The daemons hear of it at their next claim, and bring their copies home."""
        self._leases.leaving = True
        wait_until(lambda: not self._relays, _LEAVING_SECONDS)
        self._path.unlink(missing_ok=True)


def serve(config_path: Path | None) -> None:
    config = load_config(config_path)
    configure_logging(config.daemon.log_level, config.daemon.log_format)
    signals = become_service("sink server", config.sink_server.state_dir, config.sink_server.run_dir)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    server = SinkServer(config)
    server.start()
    systemd.notify("READY=1")
    log.info("listening on %s", config.sink_server.socket)
    while not select.select([signals], [], [], systemd.watchdog_interval_seconds())[0]:
        systemd.notify("WATCHDOG=1")
    systemd.notify("STOPPING=1")
    server.leave()


def examine(config_path: Path | None) -> messages.Standing:
    """Raises unless this machine's sink server can take a sink."""
    config = load_config(config_path)
    Containers(config.daemon.docker_host, config.daemon.sink_image, "", "").check()
    with connect(config.sink_server.socket) as link:
        duplex = Duplex(link, "the sink server", {}, leads=True, limit_bytes=messages.LIMIT_BYTES)
        threading.Thread(target=duplex.run, daemon=True).start()
        standing = duplex.call(messages.Claim((), ()), messages.Standing, 10)
        link.shutdown(socket.SHUT_RDWR)
        duplex.ended.wait(1)
    if standing.obstacle:
        raise Refused(f"the sink server takes no copies: {standing.obstacle}")
    return standing
