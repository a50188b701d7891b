"""What ryu-manager loads: `ryu-manager ryu_apps.app`."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ryu.base.app_manager import RyuApp
from ryu.lib import hub

from ryu_apps import channel
from ryu_apps.divert import perform

_DEFAULT_SOCKET = "/run/seamless-openflow.sock"


class SeamlessApp(RyuApp):  # type: ignore[misc]
    """It handles no event, which would open port 6653, and sets no OFP_VERSIONS, which would bind the other apps."""

    _path = ""

    def start(self) -> Any:
        super().start()
        path = os.environ.get("SEAMLESS_OPENFLOW_SOCKET", _DEFAULT_SOCKET)
        try:
            listener = channel.listen(path)
        except channel.ChannelError as error:  # Raising would end the operator's other apps too.
            self.logger.error("SEaMLESS's app is off: %s; see SEAMLESS_OPENFLOW_SOCKET", error)
            return None
        self._path = path
        self.logger.info("SEaMLESS's app listens on %s", path)
        return hub.spawn(channel.serve, listener, perform, hub.spawn)

    def close(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
