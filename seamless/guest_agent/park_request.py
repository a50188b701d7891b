"""The guest's wish to be parked, which the host reads with the next usage sample."""

from __future__ import annotations

import time
from pathlib import Path

from seamless.protocol.errors import Refused

# A request that the host could not honour must not park the VM hours later, in the middle of other work.
LIFETIME_SECONDS = 300

_FILE = "run/seamless-agent/park-requested"


def take_requests() -> None:
    Path("/", _FILE).parent.mkdir(exist_ok=True)


def request_park(root: Path = Path("/")) -> None:
    try:
        (root / _FILE).write_text(repr(time.monotonic()))
    except FileNotFoundError:
        raise Refused("the agent is not running; start it with `systemctl start seamless-agent`") from None
    except PermissionError:
        raise Refused("only root may ask for a park; run `sudo seamless-agent park`") from None


def park_requested(root: Path = Path("/")) -> bool:
    try:
        return time.monotonic() - float((root / _FILE).read_text()) < LIFETIME_SECONDS
    except (OSError, ValueError):
        return False


def consume_park_request(root: Path = Path("/")) -> None:
    (root / _FILE).unlink(missing_ok=True)
