"""Wait for Open vSwitch's cached flows to catch up with a change.

OpenFlow's barrier does not cover them. Until a revalidator has been round, frames go the old way, and the counts of the
old flows can teach the switch an address's old port again.
"""

import contextlib
import json
import select
import socket
import time
from collections.abc import Callable
from pathlib import Path

_WAIT = json.dumps({"method": "revalidator/wait", "params": [], "id": 0}).encode()
_ROUND_SECONDS = 0.5  # At most this long passes between two rounds, by default.
_MOST_SECONDS = 3.0


def settle(run_dir: Path, stir: Callable[[], None]) -> None:
    """`stir` makes a harmless change, which starts a round at once."""
    for path in run_dir.glob("ovs-vswitchd.*.ctl"):
        with socket.socket(socket.AF_UNIX) as control, contextlib.suppress(OSError, ValueError):
            control.settimeout(_MOST_SECONDS)
            control.connect(str(path))
            # The first round may have begun before the change.
            if _await_round(control, stir) and _await_round(control, stir):
                return
    # A switch with two kinds of datapath refuses to wait, and one whose socket is elsewhere cannot be asked.
    stir()
    time.sleep(_ROUND_SECONDS)


def _await_round(control: socket.socket, stir: Callable[[], None]) -> bool:
    control.sendall(_WAIT)
    deadline, pause_seconds = time.monotonic() + _MOST_SECONDS, 0.01
    while (left_seconds := deadline - time.monotonic()) > 0:
        stir()
        if select.select([control], [], [], min(pause_seconds, left_seconds))[0]:
            return not json.loads(control.recv(4096)).get("error")
        pause_seconds *= 2
    return False
