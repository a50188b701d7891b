"""Named fault points, for tests. They do nothing unless the daemon's environment has SEAMLESS_FAULTS.

That names a directory. A file in it that is named after a point fires once, and says what happens: `fail`, `kill` (the
daemon), or a number of seconds to wait.
"""

import os
import signal
import time
from pathlib import Path

from seamless.protocol.errors import SeamlessError

_FOLDER = os.environ.get("SEAMLESS_FAULTS")


def point(name: str) -> None:
    if not _FOLDER:
        return
    try:
        action = Path(_FOLDER, name).read_text().strip()
        Path(_FOLDER, name).unlink()
    except FileNotFoundError:
        return
    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "fail":
        raise SeamlessError(f"the fault point {name} fired")
    time.sleep(float(action))
