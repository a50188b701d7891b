"""The notice at a login, which pam_motd(8) shows.

That starts no process, works with any shell, and leaves out sessions that run a command and users with a ~/.hushlogin.
The text is fixed, since a login that wakes the VM is greeted before the agent hears how long the park was.
seamless-agent.service removes the file whenever the agent stops.
"""

import logging
from pathlib import Path

FILE = "run/motd.d/seamless-agent"

_TEXT = """\
This VM may be parked while it is idle, and wakes when it is used.
See `seamless-agent status`. Keep it awake: `seamless-agent inhibit --for 8h`.
"""
_log = logging.getLogger(__name__)


def post(root: Path = Path("/")) -> None:
    try:
        (root / FILE).parent.mkdir(exist_ok=True)
        (root / FILE).write_text(_TEXT)
    except OSError as error:
        _log.warning("logins will get no notice: %s", error)
