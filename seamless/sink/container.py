"""The sink: one Docker container for each parked VM. It has no capability, no host path and no Docker network."""

import contextlib
import errno
import functools
import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import docker

from seamless.linux import cgroups, procfs
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.patience import STRETCH, Patience
from seamless.sink.rebuild import NOBODY

T = TypeVar("T")
_ANSWER_SECONDS = 30
_DOCKERS = ("dockerd", "containerd", "runc", "crun", "apparmor_parser", "systemd\n")  # the programs that do its work
_OWNER_LABEL = "org.seamless.daemon"
_PIDS_LIMIT = 4096
_MOST_REMEMBERED = 1024
_CPU_PERIOD_MICROSECONDS = 100_000


@dataclass(frozen=True)
class Sink:
    name: str
    pid: int  # of its first process, on the host
    started: int

    @property
    def network(self) -> str:
        return f"/proc/{self.pid}/ns/net"

    def is_alive(self) -> bool:
        return procfs.start_time(self.pid) == self.started

    def resident_bytes(self) -> int:
        """The container's cgroup, and the shim that Docker keeps for it."""
        try:
            cgroup, shim = _cgroup_and_shim(self)
            return cgroups.charged_bytes(cgroup) + procfs.anonymous_bytes(shim)
        except (OSError, KeyError):
            return 0


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _cgroup_and_shim(sink: Sink) -> tuple[str, int]:
    return str(cgroups.memory_cgroup(sink.pid)), int(procfs.fields(f"/proc/{sink.pid}/status")["PPid"])


class Containers:
    def __init__(self, docker_host: str, image: str, cgroup_parent: str, owner: str) -> None:
        self._docker_host = docker_host
        self._image = image
        self._cgroup_parent = cgroup_parent
        self._owner = owner
        self._listened_at = -math.inf

    def _ask(self, request: Callable[[docker.APIClient], T], failure: type[SeamlessError] = SeamlessError) -> T:
        def connect_and_ask() -> T:
            with docker.APIClient(self._docker_host, version="auto", timeout=_ANSWER_SECONDS * STRETCH) as api:
                return request(api)

        try:
            return Patience(_ANSWER_SECONDS, lambda: procfs.is_at_work(procfs.named(*_DOCKERS))).call(connect_and_ask)
        except docker.errors.ImageNotFound:
            raise Refused(f"Docker has no image {self._image}; run `seamless sink-image`") from None
        except (docker.errors.DockerException, OSError) as error:
            raise failure(f"Docker at {self._docker_host} failed: {error}; check it with `seamless doctor`") from None

    def check(self) -> None:
        self._ask(lambda api: api.inspect_image(self._image), Refused)

    def is_listening(self) -> bool:
        """A look at dockerd's socket, at most once a second however many ask."""
        if not self._docker_host.startswith("unix://") or time.monotonic() - self._listened_at < 1:
            return True
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            listening = probe.connect_ex(self._docker_host.removeprefix("unix://")) in (0, errno.EAGAIN)
        self._listened_at = time.monotonic() if listening else -math.inf
        return listening

    def start(self, name: str, memory_bytes: int) -> Sink:
        def start(api: docker.APIClient) -> int:
            limits = api.create_host_config(
                network_mode="none",
                ipc_mode="none",
                cap_drop=["ALL"],
                read_only=True,
                security_opt=["no-new-privileges"],
                mem_limit=memory_bytes,
                pids_limit=_PIDS_LIMIT,
                cpu_period=_CPU_PERIOD_MICROSECONDS,
                cpu_quota=_CPU_PERIOD_MICROSECONDS,
                cgroup_parent=self._cgroup_parent or None,
                log_config={"type": "none"},
            )
            command, labels = ["sleep", "infinity"], {_OWNER_LABEL: self._owner}
            api.create_container(self._image, command, name=name, user=str(NOBODY), labels=labels, host_config=limits)
            api.start(name)
            return int(api.inspect_container(name)["State"]["Pid"])

        if not (pid := self._ask(start)):
            raise SeamlessError(
                f"the container for its copies ended at once; build {self._image} again with `seamless sink-image`"
            )
        return Sink(name, pid, procfs.start_time(pid))

    def remove(self, name: str) -> None:
        def remove(api: docker.APIClient) -> None:
            with contextlib.suppress(docker.errors.NotFound):
                api.remove_container(name, force=True)

        self._ask(remove)

    def names(self) -> list[str]:
        """Of this daemon's sinks."""
        found = self._ask(lambda api: api.containers(all=True, filters={"label": f"{_OWNER_LABEL}={self._owner}"}))
        return [container["Names"][0].lstrip("/") for container in found]
