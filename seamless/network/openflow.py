"""The OpenFlow app as the daemon drives it: under an operator's ryu-manager, or embedded."""

import functools
import logging
import threading
import time
from pathlib import Path

from ryu_apps import channel
from ryu_apps.divert import perform
from ryu_apps.keeper import Keeper
from ryu_apps.rules import Diversion
from ryu_apps.switch import connect

log = logging.getLogger(__name__)
_AVOID_SECONDS = 10.0


class OpenFlowApp:
    """A bridge is named by the path of its management socket. The methods block, and may be called from any thread."""

    def __init__(self, app_socket: Path | None) -> None:
        self._app_socket = app_socket
        self._keepers: dict[str, Keeper] = {}
        self._avoid_until = 0.0

    def obstacle(self, bridge: str, vm_port: int) -> str:
        """Why the port cannot be diverted, or nothing. No park may begin without ryu-manager, so this needs it."""
        answer = self._perform(self._app_socket, bridge, "check", Diversion(vm_port, 0, 0, b""))
        self._avoid_until = 0.0
        return answer

    def steer(self, bridge: str, ports: Diversion) -> None:
        self._change(bridge, "steer", ports)

    def stir(self, bridge: str, ports: Diversion) -> None:
        self._change(bridge, "stir", ports)

    def divert(self, bridge: str, name: str, ports: Diversion) -> None:
        keeper = Keeper(bridge, functools.partial(self._change, bridge, "divert"))
        self._keepers.setdefault(bridge, keeper).keep(name, ports)

    def release(self, bridge: str, name: str, ports: Diversion) -> None:
        self.abandon(bridge, name)
        self._change(bridge, "release", ports)

    def forget(self, bridge: str, name: str, ports: Diversion) -> None:
        self.abandon(bridge, name)
        self._change(bridge, "forget", ports)

    def abandon(self, bridge: str, name: str) -> None:
        """Stop putting a diversion back."""
        if bridge in self._keepers:
            self._keepers[bridge].drop(name)

    def _change(self, bridge: str, action: str, ports: Diversion) -> None:
        """A VM's traffic depends on it, so the embedded app stands in for ryu-manager."""
        if self._app_socket and time.monotonic() >= self._avoid_until:
            try:
                self._perform(self._app_socket, bridge, action, ports)
                return
            except channel.ChannelError as error:
                log.warning("%s; the embedded app stands in", error)
                # Otherwise each VM in turn would wait for a ryu-manager that has stalled.
                self._avoid_until = time.monotonic() + _AVOID_SECONDS
        self._perform(None, bridge, action, ports)

    @staticmethod
    def _perform(app_socket: Path | None, bridge: str, action: str, ports: Diversion) -> str:
        with connect(bridge) as link:
            return channel.call(str(app_socket), link, action, ports) if app_socket else perform(link, action, ports)


_sharing = threading.Lock()
_app_once = functools.cache(OpenFlowApp)


def shared_app(app_socket: Path | None) -> OpenFlowApp:
    with _sharing:
        return _app_once(app_socket)
