"""Find the processes of the lab's host that a test means to kill or to measure."""

import contextlib
import os

import docker

from seamless.lab import layout
from seamless.linux import cgroups, procfs
from seamless.sink.limits import SinkCgroups


def tracer_pid(run_dir="/run/seamless/process-tier"):
    host = f"net:[{layout.netns_path(layout.HOST_NETNS).stat().st_ino}]"
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            arguments = procfs.text(f"/proc/{pid}/cmdline")
            if os.readlink(f"/proc/{pid}/ns/net") == host and f"{run_dir}/tracer.sock" in arguments:
                return pid
    return None


def containers(docker_host=layout.DOCKER_HOST):
    """The PID of each one's first process, by its name. It is 0 for one that does not run."""
    found = {}
    with docker.APIClient(docker_host, version="auto") as api:
        for each in api.containers(all=True):
            with contextlib.suppress(docker.errors.NotFound):
                found[each["Names"][0].lstrip("/")] = api.inspect_container(each)["State"]["Pid"]
    return found


def _container_id(name, docker_host):
    with docker.APIClient(docker_host, version="auto") as api:
        return api.inspect_container(name)["Id"]


def sinks(docker_host=layout.DOCKER_HOST):
    """The names of those in a shared container, dead ones too, and of the first release's plain containers."""
    found = []
    for name, pid in containers(docker_host).items():
        if not name.startswith("seamless-sinks-"):
            found.append(name)
        elif pid:
            with contextlib.suppress(OSError, docker.errors.NotFound):
                found += SinkCgroups(pid, _container_id(name, docker_host)).names()
    return found


def container_pid():
    """The first process of the only container."""
    (pid,) = containers().values()
    return pid


def sink_pid(docker_host=layout.DOCKER_HOST):
    """The first process of the only sink."""
    (name,) = sinks(docker_host)
    for pid in procfs.named("sleep"):
        with contextlib.suppress(OSError):
            is_first = procfs.fields(f"/proc/{pid}/status")["NSpid"].endswith("\t1")
            if is_first and cgroups.memory_cgroup(pid).name == name:
                return pid
    raise AssertionError(f"the sink {name} has ended")
