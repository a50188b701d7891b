"""What ties a saved state to its files. A VM that went on with other disks than it stopped with would ruin them."""

import contextlib
import json
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

from seamless.protocol import codec
from seamless.protocol.errors import BadMessage


def stamp(path: str | Path) -> str:
    """Empty for what is no plain file. A copy that keeps the times has the same."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((facts := os.stat(path)).st_mode):
            return f"{facts.st_size} {facts.st_mtime_ns}"
    return ""


def sync(path: str | Path) -> None:
    """With its times, so that its stamp outlasts a power cut. What is then clean leaves the page cache."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def stamps(paths: Iterable[str | Path]) -> dict[str, str]:
    found = {str(path): stamp(path) for path in paths}
    for path in filter(found.get, found):
        sync(path)
    return found


def own_disks(xml: str) -> list[str]:
    """The files that only this VM writes."""
    return [
        path
        for disk in ElementTree.fromstring(xml).iterfind("devices/disk")
        for source in disk.iterfind("source")
        if (path := source.get("file")) and disk.find("shareable") is None and disk.find("readonly") is None
    ]


def changed(known: dict[str, str]) -> list[str]:
    """One that is missing is not among them. Whoever needs it says so."""
    return [path for path, before in known.items() if stamp(path) not in (before, "")]


@dataclass(frozen=True)
class Ties:
    """A stored format: a new field needs a default. The tables are stamps by path."""

    state: dict[str, str] = field(default_factory=dict)
    disks: dict[str, str] = field(default_factory=dict)
    ram: dict[str, str] = field(default_factory=dict)  # the files that were made from the state
    started: str = ""  # the VM's last start, for a state that libvirt does not use up at the next

    @classmethod
    def read(cls, path: Path) -> Self:
        """None hold for a state that somebody has replaced or edited."""
        with contextlib.suppress(OSError, ValueError, BadMessage):
            ties = codec.from_plain(cls, json.loads(path.read_bytes()))
            if all(stamp(each) == before for each, before in ties.state.items()):
                return ties
        return cls()

    def write(self, path: Path) -> None:
        (draft := path.with_suffix(".new")).write_text(json.dumps(codec.to_plain(self)))
        sync(draft)
        draft.replace(path)
        sync(path.parent)

    def retied(self) -> Self:
        """After a QEMU of our own has opened the disks, and has not run."""
        return replace(self, disks={path: stamp(path) or before for path, before in self.disks.items()})
