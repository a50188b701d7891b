"""All that one machine does for sinks: their container, their files, CRIU's restore and the tracer."""

import os
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from seamless.linux import sockets
from seamless.protocol import guest, tracer
from seamless.protocol.errors import BadMessage
from seamless.protocol.state import ProcessUpdate, Snapshot, Update
from seamless.sink.catch_up import as_updated
from seamless.sink.container import Containers, Sink
from seamless.sink.file_cache import FileCache, Reader
from seamless.sink.restore import Restorer, Source
from seamless.sink.tracer_link import TracerLink


@dataclass(frozen=True)
class Restoration:
    """One group's checkpoint, and where it is to go."""

    sink: Sink
    vm_uuid: str
    token: str
    snapshot: Snapshot
    inward_networks: tuple[str, ...]
    limit_bytes: int  # of all its pages
    seconds: float
    probed_ports: tuple[int, ...] = (22,)


class SinkHost:
    def __init__(self, containers: Containers, files: FileCache, tracer_link: TracerLink, work_folder: Path) -> None:
        self.containers, self.files, self.tracer = containers, files, tracer_link
        self._work_folder = work_folder
        self._restorers: dict[str, Restorer] = {}
        self._lock = threading.Lock()

    def restore(self, job: Restoration, read: Reader, catch_up: Callable[[], Update]) -> None:
        """Leaves the copies in the sandbox, stopped. `catch_up` is called once those of a draft are restored."""
        self.tracer.renew()
        with self._lock:
            restorer = self._restorers.setdefault(job.sink.name, Restorer(job.sink, self._work_folder))
        source = Source(read, lambda file: self.files.obtain(job.vm_uuid, file, read), job.limit_bytes)
        with restorer.restore(job.snapshot, source, job.seconds) as (copies, links):
            frozen: Snapshot | Update = job.snapshot
            updates: tuple[ProcessUpdate, ...] = ()
            if job.snapshot.blanks:
                frozen = catch_up()
                updates = frozen.processes
                if len(updates) != len(copies):
                    raise BadMessage("its final checkpoint does not match the one taken just before")
                copies = tuple(map(as_updated, copies, updates))
            for state in frozen.sockets:
                sockets.fill(links[state.inode], state)
            lent = tuple(tracer.Lent(inode, os.getpid(), link.fileno()) for inode, link in links.items())
            rules, clocks = (job.inward_networks, job.probed_ports), (frozen.monotonic_ns, frozen.boottime_ns)
            self.tracer.call(tracer.Adopt(job.token, copies, lent, *rules, updates, *clocks), guest.Done)

    def remove(self, name: str) -> None:
        with self._lock:
            self._restorers.pop(name, None)
        self.containers.remove(name)

    def shared_bytes(self) -> int:
        return self.tracer.resident_bytes() + self.files.size_bytes() + self.containers.shared_bytes()

    def erase_checkpoints(self) -> None:
        """Those of a process that was killed in the middle of a restore."""
        for folder in self._work_folder.glob("seamless-*"):
            shutil.rmtree(folder, ignore_errors=True)
