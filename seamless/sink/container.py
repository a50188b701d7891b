"""The sinks of one daemon or sink server. Each has namespaces and a cgroup of its own, inside one Docker container."""

import contextlib
import errno
import functools
import math
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import docker

from seamless.linux import cgroups, procfs
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.patience import STRETCH, Patience
from seamless.sink import shared_container
from seamless.sink.shared_container import SharedContainer, shim_bytes

T = TypeVar("T")
_ANSWER_SECONDS = 30
_DOCKERS = ("dockerd", "containerd", "runc", "crun", "apparmor_parser", "systemd\n")  # the programs that do its work
_OWNER_LABEL = "org.seamless.daemon"
_RECIPE_LABEL = "org.seamless.recipe"
_MOST_REMEMBERED = 1024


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
        """Its cgroup's charge. A sink of the first release is a container, and has a shim as well."""
        try:
            cgroup = _cgroup_of(self)
            return cgroups.charged_bytes(cgroup) + (0 if cgroup.name == self.name else shim_bytes(self.pid))
        except (OSError, KeyError):
            return 0


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _cgroup_of(sink: Sink) -> Path:
    return cgroups.memory_cgroup(sink.pid)


class Containers:
    """New sinks go into the container of the present image. One of an earlier image stays until its sinks have gone."""

    def __init__(self, docker_host: str, image: str, cgroup_parent: str, owner: str) -> None:
        self._docker_host = docker_host
        self._image = image
        self._cgroup_parent = cgroup_parent
        self._owner = owner
        # The first release would take a container with the plain owner for a stray sink, and end all that are in it.
        self._shared_owner = f"{owner} (shared)"
        self._api_version = "auto"
        self._listened_at = self._measured_at = -math.inf
        self._shared_bytes = 0
        self._shared: dict[str, SharedContainer] = {}  # by Docker's ID; it is replaced, and never changed
        self._lock = threading.Lock()  # for finding and creating them

    def _ask(self, request: Callable[[docker.APIClient], T], failure: type[SeamlessError] = SeamlessError) -> T:
        def connect_and_ask() -> T:
            with docker.APIClient(self._docker_host, self._api_version, _ANSWER_SECONDS * STRETCH) as api:
                self._api_version = api.api_version
                return request(api)

        try:
            return Patience(_ANSWER_SECONDS, lambda: procfs.is_at_work(procfs.named(*_DOCKERS))).call(connect_and_ask)
        except docker.errors.ImageNotFound:
            raise Refused(f"Docker has no image {self._image}; run `seamless sink-image`") from None
        except (docker.errors.DockerException, OSError) as error:
            self._api_version = "auto"  # Another Docker may have taken its place.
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
        container = self._container()
        try:
            pid = container.start_sink(name, memory_bytes)
        except SeamlessError:
            if container.is_alive():
                raise
            pid = self._container().start_sink(name, memory_bytes)  # That one had been unused, and was just ending.
        return Sink(name, pid, procfs.start_time(pid))

    def remove(self, name: str) -> None:
        def remove_plain_container(api: docker.APIClient) -> None:
            with contextlib.suppress(docker.errors.NotFound):
                api.remove_container(name, force=True)

        if not self._holding(name):
            self._ask(remove_plain_container)
            with self._lock:
                self._find_shared()
        for container in self._holding(name):
            container.remove_sink(name)

    def names(self) -> list[str]:
        """Of this daemon's sinks, with the plain containers that the first release started."""
        with self._lock:
            self._find_shared()
        plain = [container["Names"][0].lstrip("/") for container in self._labelled(self._owner)]
        return plain + [name for container in self._shared.values() for name in container.cgroups.names()]

    def shared_bytes(self) -> int:
        """The container and its shim, without the sinks. It is measured at most once a second however many ask."""
        if time.monotonic() - self._measured_at >= 1:
            alive = [each for each in self._shared.values() if each.is_alive()]
            self._shared_bytes = sum(each.cgroups.shared_bytes() + shim_bytes(each.pid) for each in alive)
            self._measured_at = time.monotonic()
        return self._shared_bytes

    def _holding(self, name: str) -> list[SharedContainer]:
        return [each for each in self._shared.values() if name in each.cgroups.names()]

    def _labelled(self, owner: str) -> list[dict[str, Any]]:
        return self._ask(lambda api: list(api.containers(all=True, filters={"label": f"{_OWNER_LABEL}={owner}"})))

    def _container(self) -> SharedContainer:
        image = self._ask(lambda api: str(api.inspect_image(self._image)["Id"]))
        recipe = f"{image} {self._cgroup_parent}".strip()
        labels = {_OWNER_LABEL: self._shared_owner, _RECIPE_LABEL: recipe}

        def fitting() -> SharedContainer | None:
            return next((each for each in self._shared.values() if each.recipe == recipe and each.is_alive()), None)

        if container := fitting():
            return container
        with self._lock:
            self._find_shared()
            if not fitting():
                self._ask(lambda api: shared_container.create(api, image, self._cgroup_parent, labels))
                self._find_shared()
        if not (container := fitting()):
            raise SeamlessError(
                f"the container for its copies ended at once; build {self._image} again with `seamless sink-image`"
            )
        return container

    def _find_shared(self) -> None:
        """Take over those that run, and remove any that a killed daemon created and never started."""
        found = {key: each for key, each in self._shared.items() if each.is_alive()}
        for listed in self._labelled(self._shared_owner):
            if listed["Id"] not in found and (container := self._ask(functools.partial(_take_over, listed))):
                found[listed["Id"]] = container
        known, self._shared = self._shared, found
        for container in {*known.values(), *found.values()}:
            container.hold_while_used()


def _take_over(listed: dict[str, Any], api: docker.APIClient) -> SharedContainer | None:
    with contextlib.suppress(docker.errors.NotFound):
        if pid := api.inspect_container(listed["Id"])["State"]["Pid"]:
            with contextlib.suppress(OSError):
                container = SharedContainer(pid, listed["Id"], listed["Labels"][_RECIPE_LABEL])
                return container if container.is_alive() else None
        else:
            with contextlib.suppress(docker.errors.APIError):  # Docker may be removing it already.
                api.remove_container(listed["Id"])
    return None
