"""`seamless daemon`: start, recover, serve until a signal, and stop. Parked VMs stay parked across a restart."""

import logging
import os
import select
import signal
from collections.abc import Callable
from pathlib import Path

from seamless.config.file import load_config
from seamless.hypervisor.machine import Hypervisor
from seamless.linux import systemd
from seamless.orchestrator.api.server import ApiServer
from seamless.orchestrator.daemon import Daemon
from seamless.protocol.errors import SeamlessError
from seamless.service.logs import configure_logging
from seamless.service.start import become_service

log = logging.getLogger(__name__)


def serve(config_path: Path | None, connect: Callable[[str], Hypervisor]) -> None:
    settings = load_config(config_path).daemon
    configure_logging(settings.log_level, settings.log_format)
    signals = become_service("daemon", settings.state_dir, settings.run_dir)
    daemon = Daemon(config_path, connect(settings.libvirt_uri))
    daemon.recovery.take_over()
    api = ApiServer(daemon.operations, settings.socket, daemon.workers, fleet=daemon.fleet)
    api.start()
    if settings.metrics_listen:
        try:
            daemon.metrics.serve(settings.metrics_listen)
        except (SeamlessError, OSError) as error:  # Parked VMs need the daemon more than anybody needs its metrics.
            log.error("no metrics: %s", error)
    daemon.start()
    systemd.notify("READY=1")
    log.info("listening on %s", settings.socket)

    _await_stop(daemon, signals)
    systemd.notify("STOPPING=1")
    api.close()
    daemon.stop()


def _await_stop(daemon: Daemon, signals: int) -> None:
    while True:
        if not select.select([signals], [], [], systemd.watchdog_interval_seconds())[0]:
            systemd.notify("WATCHDOG=1")
        elif os.read(signals, 1)[0] != signal.SIGHUP:
            return
        else:
            try:
                daemon.reload()
            except SeamlessError as error:
                log.error("the old settings stay: %s", error)
