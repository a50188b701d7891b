"""Puts a bridge's diversions back when the switch has restarted, or when its flows were cleared."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable

from ryu_apps.divert import count_captures
from ryu_apps.rules import Diversion
from ryu_apps.switch import Switch, SwitchError, connect

_COUNT_SECONDS = 1.0
_RETRY_SECONDS = 0.25
log = logging.getLogger(__name__)


class Keeper:
    """The methods block, and may be called from any thread."""

    def __init__(self, bridge: str, divert: Callable[[Diversion], object]) -> None:
        self._bridge, self._divert = bridge, divert
        self._lock = threading.Lock()
        self._kept: dict[str, Diversion] = {}
        self._watching = False

    def keep(self, name: str, ports: Diversion) -> None:
        with self._lock:
            if not self._watching:  # Connected first, so that no restart can go unseen.
                threading.Thread(target=self._watch, args=[connect(self._bridge)], name="openflow", daemon=True).start()
                self._watching = True
            self._kept[name] = ports
            self._divert(ports)

    def drop(self, name: str) -> None:
        """Once this returns, the diversion is not put back again."""
        with self._lock:
            self._kept.pop(name, None)

    def _watch(self, first: socket.socket) -> None:
        with contextlib.suppress(SwitchError), first:
            self._follow(Switch(first), restarted=False)
            return
        while self._is_needed():
            with contextlib.suppress(SwitchError), connect(self._bridge) as link:
                self._follow(Switch(link), restarted=True)
                return
            time.sleep(_RETRY_SECONDS)

    def _follow(self, switch: Switch, restarted: bool) -> None:
        while self._is_needed():
            with self._lock:
                # Many controllers clear the flows when a switch connects, and so does a bridge that fails open.
                if restarted or count_captures(switch) < len({ports.vm_port for ports in self._kept.values()}):
                    for ports in self._kept.values():
                        self._divert(ports)
                    log.info("put the diversions back on %s", self._bridge)
            restarted = False
            switch.idle(_COUNT_SECONDS)

    def _is_needed(self) -> bool:
        with self._lock:
            self._watching = bool(self._kept)
            return self._watching
