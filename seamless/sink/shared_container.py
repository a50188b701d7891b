"""The Docker container that a daemon's sinks are nested in. It has no capability, no host path and no Docker network.

It ends by itself, and Docker then removes it, once it has had no copy and no daemon has held it for some minutes. So it
also goes after a rollback to a release that knows nothing of it, and not before the VMs that need it have woken.
"""

import contextlib
import fcntl
import functools
import os
import threading
import uuid
from pathlib import Path

import docker

from seamless.linux import libc, procfs, sockets
from seamless.linux.programs import ProgramFailed, run
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError
from seamless.sink import calls, entering, nest
from seamless.sink.limits import SinkCgroups
from seamless.sink.rebuild import NOBODY

UNUSED_SECONDS = 300.0
_MOST_PIDS = 1 << 22  # With no limit, systemd would set one, and a sink could use up the others' share of it.
# Every Debian has Perl. Unlike a shell it needs no fork, whose failure would end all the sinks.
# A daemon holds the container with a shared lock on its /dev. A copy is any process of a sink but the first.
_FIRST_PROCESS = r"""
$SIG{CHLD} = "IGNORE";
open my $lock, "<", "/dev" or die;
sub is_copy { open my $status, "<", "/proc/$_/status" or return; grep /^NSpid:\t\d+\t(?!1$)/, <$status> }
sub is_unused {
    opendir my $proc, "/proc" or return;
    return 1 if flock $lock, 2 | 4 and not grep { /^\d/ and is_copy } readdir $proc;
    flock $lock, 8;
    return;
}
$SIG{TERM} = sub { exit if is_unused };
for (my $looks = 0; $looks < 10; $looks = is_unused() ? $looks + 1 : 0) {
    flock $lock, 8;
    select undef, undef, undef, $ARGV[0] / 10;
}
"""


def create(api: docker.APIClient, image: str, cgroup_parent: str, labels: dict[str, str]) -> None:
    name = f"seamless-sinks-{uuid.uuid4().hex[:8]}"
    settings = api.create_host_config(
        network_mode="none",
        ipc_mode="none",
        cap_drop=["ALL"],
        read_only=True,
        security_opt=["no-new-privileges"],
        pids_limit=_MOST_PIDS,
        cgroup_parent=cgroup_parent or None,
        log_config={"type": "none"},
        auto_remove=True,
    )
    command = ["perl", "-e", _FIRST_PROCESS, str(UNUSED_SECONDS)]
    api.create_container(image, command, name=name, user=str(NOBODY), labels=labels, host_config=settings)
    api.start(name)


def shim_bytes(container_pid: int) -> int:
    """Of the process that Docker keeps for each container."""
    try:
        return procfs.anonymous_bytes(int(procfs.fields(f"/proc/{container_pid}/status")["PPid"]))
    except (OSError, KeyError):
        return 0


class SharedContainer:
    def __init__(self, pid: int, container_id: str, recipe: str) -> None:
        """Raises `OSError` if it has ended."""
        self.pid, self.recipe, self._started = pid, recipe, procfs.start_time(pid)
        self.cgroups = SinkCgroups(pid, container_id)
        with contextlib.suppress(PermissionError):  # Its end would be that of every sink. They do not inherit this.
            Path(f"/proc/{pid}/oom_score_adj").write_text("-1000")
        self._lock = threading.Lock()
        self._hold: int | None = None

    def is_alive(self) -> bool:
        """A process that ends loses its namespaces before it lets go of its locks."""
        return os.path.exists(f"/proc/{self.pid}/ns/mnt") and procfs.start_time(self.pid) == self._started

    def start_sink(self, name: str, memory_bytes: int) -> int:
        """Returns the PID of its first process."""
        try:
            with self._lock:
                self._take_hold()
                cgroups = self.cgroups.make(name, memory_bytes)
            run(*entering.command(nest.__name__, self.pid, cgroups, NOBODY, calls.first_process_filter().hex()))
            if not (pid := self.cgroups.first_pid(name)):
                raise SeamlessError("its sink ended at once; build the image again with `seamless sink-image`")
            with libc.in_network(f"/proc/{pid}/ns/net"):
                sockets.raise_loopback()
        except FileExistsError:
            raise SeamlessError(f"there is a sink named {name} already") from None
        except (OSError, SeamlessError) as error:
            self.remove_sink(name)
            cause = str(error)
            if isinstance(error, ProgramFailed):
                cause = error.output.strip().rpartition("\n")[2] or error.outcome
            raise SeamlessError(f"its sink did not start: {cause}; `seamless doctor` checks the host") from None
        return pid

    def remove_sink(self, name: str) -> None:
        self.cgroups.remove(name)
        self.hold_while_used()

    def hold_while_used(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self.is_alive() and self.cgroups.names():
                self._take_hold()
            elif self._hold is not None:
                os.close(self._hold)
                self._hold = None

    def _take_hold(self) -> None:
        if self._hold is None:
            self._hold = os.open(f"/proc/{self.pid}/root/dev", os.O_RDONLY)
        if not wait_until(functools.partial(_locks, self._hold), 30, 0.001) or not self.is_alive():
            raise ProcessLookupError("the container has ended")


def _locks(descriptor: int) -> bool:
    """The container has the lock while it looks for copies, and keeps it if it then ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
