"""The record of what is frozen. It is kept on tmpfs, so it outlasts the agent and ends with the boot.

What a graft calls does without pathlib, which costs a waking guest milliseconds.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from seamless.guest_agent.freezer import Original
from seamless.guest_agent.injection import Site
from seamless.protocol import codec
from seamless.protocol.errors import BadMessage
from seamless.protocol.state import Delta, Endpoint

_GROUPS = Path("/run/seamless-agent/groups")
_LAST_GRAFTED = "last-grafted"


@dataclass(frozen=True)
class Connection:
    inode: int
    pid: int
    descriptor: int
    local: Endpoint
    peer: Endpoint


@dataclass(frozen=True)
class Group:
    """Processes that share copied sockets, and so are frozen and grafted together."""

    token: str
    originals: tuple[Original, ...]
    connections: tuple[Connection, ...] = ()
    pending: tuple[str, ...] = ()  # input and signals that the originals were already ignoring
    stalled: tuple[int, ...] = ()  # the inodes of sockets whose input can wait until the wake
    scratch: bool = False
    sites: tuple[Site, ...] = ()
    reading: tuple[int, ...] = ()  # the inodes of the copied sockets, which the checkpoint may have in repair mode

    @property
    def folder(self) -> Path:
        return Path(_file(self.token, ""))

    @property
    def images(self) -> Path:
        return self.folder / "images"

    def save(self) -> None:
        _GROUPS.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.folder.mkdir(exist_ok=True)
        self._store("group", self)

    def mark(self, stage: str) -> None:
        """The stages are "handed-over", perhaps "grafting", then "grafted" or "aborted", and "thawed"."""
        os.close(os.open(_file(self.token, stage), os.O_CREAT | os.O_WRONLY, 0o600))

    def reached(self, stage: str) -> bool:
        return os.access(_file(self.token, stage), os.F_OK)

    def keep_delta(self, delta: Delta) -> None:
        self._store("delta", delta)

    def kept_delta(self) -> Delta | None:
        return codec.unpack(Delta, (self.folder / "delta").read_bytes()) if self.reached("delta") else None

    def drop_delta(self) -> None:
        (self.folder / "delta").unlink()

    def forget(self) -> None:
        (self.folder / "group").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _store(self, name: str, value: object) -> None:
        try:
            with open(draft := _file(self.token, "draft"), "wb") as file:
                file.write(codec.pack(value))
        except OSError:
            os.unlink(draft)
            raise
        os.rename(draft, _file(self.token, name))


def _file(token: str, name: str) -> str:
    if not token.isalnum():
        raise BadMessage(f"{token!r} is no token")
    return f"{_GROUPS}/{token}/{name}"


@functools.lru_cache(maxsize=32)
def _unpack_group(packed: bytes) -> Group:
    """The end of a park reads every group, so its wake need not decode them."""
    return codec.unpack(Group, packed)


def forget_decoded() -> None:
    _unpack_group.cache_clear()


def find(token: str) -> Group | None:
    try:
        with open(_file(token, "group"), "rb", buffering=0) as file:
            return _unpack_group(file.read())
    except FileNotFoundError:
        return None


def every_group() -> list[Group]:
    found = [find(folder.name) for folder in _GROUPS.glob("*")]
    return [group for group in found if group]


def remove_unrecorded() -> None:
    """The folders of groups whose record could not be written."""
    for folder in _GROUPS.glob("*"):
        if not (folder / "group").exists():
            shutil.rmtree(folder, ignore_errors=True)


def frozen_groups() -> list[Group]:
    return [group for group in every_group() if not group.reached("thawed")]


def remember_grafted(tokens: list[str]) -> None:
    """A daemon that was killed may repeat a graft after the group has been forgotten."""
    with contextlib.suppress(OSError):  # /run is full.
        _GROUPS.with_name(_LAST_GRAFTED).write_text(" ".join(tokens))


def was_grafted(token: str) -> bool:
    record = _GROUPS.with_name(_LAST_GRAFTED)
    return os.path.exists(_file(token, "grafted")) or (record.exists() and token in record.read_text().split())
