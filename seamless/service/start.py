"""What the daemon and the sink server both do first."""

import fcntl
import gc
import os
import resource
import signal
import sys
from pathlib import Path

from seamless.linux import own_memory
from seamless.protocol.errors import Refused


def claim_folders(name: str, state_dir: Path, run_dir: Path) -> None:
    """Until this process ends."""
    if os.geteuid():
        raise Refused(f"the {name} controls containers, cgroups and the network, which needs root")
    state_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
    run_dir.mkdir(parents=True, exist_ok=True)
    lock = os.open(state_dir / "lock", os.O_CREAT | os.O_WRONLY, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refused(f"another {name} is using {state_dir}; stop it first") from None
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def become_service(name: str, state_dir: Path, run_dir: Path) -> int:
    """Returns a descriptor from which the numbers of SIGTERM, SIGINT and SIGHUP can be read."""
    claim_folders(name, state_dir, run_dir)
    gc.freeze()
    own_memory.use_one_heap()
    sys.setswitchinterval(0.001)  # A gate's thread must not wait long behind a park's.

    signals, wakeup = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return signals
