"""releases.py ROOT prune|end: remove the releases that nothing needs, or end the processes that run from any."""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

PACKAGED = Path("/usr/lib/seamless")


def users(releases):
    """The release that each process runs from, by PID. Python is started by its path there."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            program = Path(os.fsdecode((process / "cmdline").read_bytes().partition(b"\0")[0]))
            if releases in program.parents:
                found[int(process.name)] = program.relative_to(releases).parts[0]
            elif PACKAGED in program.parents and (releases.parent / "owned/package").exists():
                found[int(process.name)] = "package"
    return found


def prune(root):
    linked = {(root / link).resolve().name for link in ("current", "passed", "previous")}
    needed = linked | set(users(root / "releases").values())
    for folder in sorted(root.glob("releases/*")):
        if folder.name not in needed:
            (folder / "complete").unlink(missing_ok=True)
            shutil.rmtree(folder)
            print(folder.name)


def end(root):
    for pid in users(root / "releases"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            print(pid)
    deadline = time.monotonic() + 30
    while left := users(root / "releases"):
        if time.monotonic() > deadline:
            sys.exit(f"the processes {sorted(left)} still run from {root}")
        time.sleep(0.1)


{"prune": prune, "end": end}[sys.argv[2]](Path(sys.argv[1]))
