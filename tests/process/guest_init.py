"""PID 1 of a stand-in guest: gives it its own root, and keeps the real agent running."""

import os
import subprocess
import sys
import time
from pathlib import Path

from seamless.linux import libc

MOUNTS = """
set -e
cd {folder}
mkdir layers root && mount -t tmpfs tmpfs layers && mkdir layers/upper layers/work
mount -t overlay overlay -o lowerdir={lower},upperdir=layers/upper,workdir=layers/work root
cd root
mount -t proc proc proc && mount -t sysfs sysfs sys && mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs run && mount -t tmpfs tmpfs dev/shm
mount -t devpts -o newinstance,ptmxmode=666,gid=5,mode=620 devpts dev/pts && ln -sf pts/ptmx dev/ptmx
mkdir run/host run/sshd run/lock gateways && mount --bind {folder}/shared run/host
mount --bind -o ro {gateways} gateways
mkdir old && pivot_root . old && umount -l old
"""


def main():
    _uuid, folder, lower = sys.argv[1:]
    script = MOUNTS.format(folder=folder, lower=lower, gateways=Path(__file__).with_name("gateways"))
    subprocess.run(["sh", "-c", script], check=True)
    os.chdir("/")
    libc.mount("none", "/", flags=libc.MS_REC | libc.MS_SLAVE)
    # The clock is the machine's own, so the agent must leave it alone.
    command = ["/usr/bin/python3", "/run/host/agent", "serve", "--channel=/run/host/channel.sock", "--keep-clock"]
    while True:
        agent = os.posix_spawn(command[0], command, {"PATH": "/usr/local/sbin:/usr/sbin:/usr/bin"}, setsid=True)
        Path("/run/agent.pid").write_text(str(agent))
        while os.wait()[0] != agent:
            pass
        pause = Path("/run/restart-seconds")
        time.sleep(float(pause.read_text()) if pause.exists() else 0.3)


if __name__ == "__main__":
    main()
