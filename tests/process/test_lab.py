"""The lab cleans up after itself. This one has a name of its own, beside the tier's."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from seamless.lab import layout
from seamless.linux import procfs
from tests.driving import eventually


def test_down_leaves_no_process_or_file_even_after_a_crash(bridge_kind):
    suffix = f"{layout.SUFFIX[:11]}2"
    name, environment = f"seamless-lab-{suffix}", {**os.environ, "SEAMLESS_LAB": suffix}

    def lab(*arguments):
        subprocess.run([sys.executable, "-m", "seamless", "lab", *arguments], env=environment, check=True)

    try:
        lab("up", "--vms=0", f"--network={bridge_kind}")
        services = [int(path.read_text()) for path in Path("/run", name).glob("lab-*.pid")]
        assert len(services) == 5
        os.kill(int(Path("/run", name, "supervisor.pid").read_text()), signal.SIGKILL)
    finally:
        lab("down")
    eventually(lambda: not any(map(procfs.start_time, services)), 10)
    places = ("/run", "/run/netns", "/var/lib", "/sys/fs/cgroup", *Path("/sys/fs/cgroup").glob("*"))
    assert not [path for place in places for path in Path(place).glob(f"{name}*")]
