"""Find the processes of the lab's host that a test means to kill or to measure."""

import contextlib
import os

import docker

from seamless.lab import layout
from seamless.linux import procfs


def tracer_pid(run_dir="/run/seamless/process-tier"):
    host = f"net:[{layout.netns_path(layout.HOST_NETNS).stat().st_ino}]"
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            arguments = procfs.text(f"/proc/{pid}/cmdline")
            if os.readlink(f"/proc/{pid}/ns/net") == host and f"{run_dir}/tracer.sock" in arguments:
                return pid
    return None


def sink_pid():
    with docker.APIClient(layout.DOCKER_HOST, version="auto") as api:
        (container,) = api.containers()
        return api.inspect_container(container)["State"]["Pid"]
