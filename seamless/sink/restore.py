"""Restore a snapshot in a sink with CRIU. The copies are left stopped, for the tracer to take."""

import contextlib
import functools
import os
import select
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from seamless.linux import cgroups, libc, procfs, sockets
from seamless.linux.programs import ProgramFailed, run
from seamless.protocol.errors import BadMessage, SeamlessError
from seamless.protocol.state import BlankSocket, MappedFile, ProcessImage, Snapshot
from seamless.protocol.tracer import Restored
from seamless.sink import criu_log, entering, launcher
from seamless.sink.container import Sink
from seamless.sink.file_cache import Reader, chunks
from seamless.sink.rebuild import MOST_THREADS, PAGES_IMAGE, inherited_name, rebuild

_FIRST_PID = 300
_SPARE_PIDS = 100  # CRIU's helper processes take the numbers that follow those of the copy it last restored.
_MOST_OPENED = 500
_MOST_CPUS = 8192


@dataclass(frozen=True)
class Source:
    """Where a snapshot's bulk comes from."""

    read: Reader
    file: Callable[[MappedFile], Path]
    limit_bytes: int  # of all its pages


class Restorer:
    def __init__(self, sink: Sink, work_folder: Path) -> None:
        self._sink = sink
        self._work_folder = work_folder
        self._next_pid = _FIRST_PID

    @contextlib.contextmanager
    def restore(
        self, snapshot: Snapshot, source: Source, seconds: float
    ) -> Iterator[tuple[tuple[Restored, ...], dict[int, socket.socket]]]:
        """The sockets are blank, and stay open for as long as the context lasts. If it fails, the copies are killed."""
        if sum(abs(process.pages_bytes) for process in snapshot.processes) > source.limit_bytes:
            raise BadMessage("its checkpoint is larger than `copy_max`")
        kinds = snapshot.blanks or [BlankSocket(each.inode, each.ipv6, bool(each.tcp)) for each in snapshot.sockets]
        launch = launch_command(self._sink, self._work_folder, snapshot.monotonic_ns, snapshot.boottime_ns)
        before = set(self._members())
        try:
            with contextlib.ExitStack() as opened:
                with libc.in_network(self._sink.network):
                    links = {kind.inode: opened.enter_context(sockets.blank(kind)) for kind in kinds}
                # A draft's originals still serve, so it may take its time. Frozen ones are waited for.
                deadline = None if snapshot.blanks else time.monotonic() + seconds
                criu = functools.partial(_run_within, seconds, deadline, *launch)
                yield tuple(self._restore(each, criu, links, source) for each in snapshot.processes), links
        except BaseException:
            for pid in set(self._members()) - before:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise

    def _members(self) -> list[int]:
        try:
            return cgroups.members(cgroups.memory_cgroup(self._sink.pid)) if self._sink.is_alive() else []
        except OSError:
            return []

    def _restore(
        self,
        process: ProcessImage,
        criu: Callable[..., None],
        links: dict[int, socket.socket],
        source: Source,
    ) -> Restored:
        if len(process.files) + sum(each.watches is not None for each in process.descriptors) > _MOST_OPENED:
            raise BadMessage(f"it has more than {_MOST_OPENED} mapped files and epoll instances")
        with contextlib.ExitStack() as opened:

            def keep(descriptor: int) -> int:
                opened.callback(os.close, descriptor)
                return descriptor

            files = {}
            for file in process.files:
                files.update(dict.fromkeys(file.starts, keep(os.open(source.file(file), os.O_RDONLY))))
            # An eventfd is never readable and always writable, so a copy that has output for one tries to write it.
            dummy = keep(os.eventfd(0))
            stalled = opened.enter_context(select.epoll()).fileno()  # Never readable and never writable.
            descriptors = {}
            for each in process.descriptors:
                ours = opened.enter_context(select.epoll()) if each.watches is not None else links.get(each.socket)
                descriptors[each.number] = ours.fileno() if ours is not None else stalled if each.stalled else dummy

            pid = self._next_pid
            self._next_pid += min(len(process.cores), MOST_THREADS) + _SPARE_PIDS
            rebuilt = rebuild(process, pid, files, descriptors)
            folder = Path(tempfile.mkdtemp(prefix=f"{self._sink.name}-", dir=self._work_folder))
            opened.callback(shutil.rmtree, folder)  # A checkpoint holds private keys.
            for name, content in rebuilt.images.items():
                (folder / name).write_bytes(content)
            with (folder / PAGES_IMAGE).open("wb") as pages:
                pages.writelines(chunks(source.read, process.pages, process.pages_bytes))
            inherited = {*files.values(), *descriptors.values()}
            self._run_criu(folder, keep(os.open(folder, os.O_RDONLY)), inherited, criu)

        for host_pid in self._members():
            if procfs.fields(f"/proc/{host_pid}/status")["NSpid"].split()[-1] == str(pid):
                _keep_to_cpus(host_pid, process.cpus)
                described = (process.name, process.tids, process.identity, process.descriptors, process.shared)
                return Restored(host_pid, *described, rebuilt.brk, rebuilt.vdso, rebuilt.rseqs)
        raise SeamlessError("its copy ended right after the restore")

    def _run_criu(self, folder: Path, handle: int, inherited: set[int], criu: Callable[..., None]) -> None:
        command = [
            *(
                "criu",
                "restore",
                f"--images-dir=/proc/self/fd/{handle}",
                f"--log-file={criu_log.LOG_FILE}",
                "--no-default-config",
            ),
            *("--restore-detached", "--leave-stopped", "--cpu-cap=none", "--manage-cgroups=ignore"),
            *(f"--inherit-fd=fd[{descriptor}]:{inherited_name(descriptor)}" for descriptor in inherited),
        ]
        try:
            criu(*command, pass_fds=(handle, *inherited))
        except ProgramFailed as error:
            cause = criu_log.explain(error, folder)
            raise SeamlessError(f"criu restore {cause}; `seamless doctor` checks the host") from None


def launch_command(sink: Sink, work_folder: Path, monotonic_ns: int, boottime_ns: int) -> list[str]:
    """The words to put before CRIU's. The copies' clocks will go on from the guest's."""
    offsets = (monotonic_ns - time.monotonic_ns(), boottime_ns - time.clock_gettime_ns(time.CLOCK_BOOTTIME))
    with contextlib.suppress(OSError):
        joined = set(cgroups.cgroups_of(sink.pid).values())
        if sink.is_alive():
            return entering.command(launcher.__name__, sink.pid, joined, work_folder, *offsets)
    raise SeamlessError("its sink ended")


def _keep_to_cpus(pid: int, cpus: tuple[int, ...]) -> None:
    """Through rseq and getcpu a copy sees this machine's CPU numbers, and allocators use them as an index."""
    try:
        for tid in procfs.threads(pid):
            os.sched_setaffinity(tid, [cpu for cpu in cpus if 0 <= cpu < _MOST_CPUS])
    except OSError:
        raise SeamlessError(
            "its copy must run on a CPU whose number the guest has too, and none of those is allowed"
        ) from None


def _run_within(seconds: float, deadline: float | None, *command: str, pass_fds: tuple[int, ...]) -> None:
    timeout = max(deadline - time.monotonic(), 0.01) if deadline else seconds
    run(*command, timeout=timeout, patient=not deadline, pass_fds=pass_fds)
