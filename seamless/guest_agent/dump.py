"""`criu dump` of one frozen process: its memory, threads and signal handlers, and nothing else.

Left to itself CRIU takes a whole subtree with every descriptor and namespace, and fails on any that it cannot
handle. A copy needs none of them. So CRIU runs with a view of /proc in which the process has no children, no
descriptors, no shared mappings and CRIU's own namespaces.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import threading
import time
from pathlib import Path

from seamless.guest_agent import graft, priority, room
from seamless.guest_agent.emulation import fixed_addresses
from seamless.guest_agent.freezer import Original
from seamless.guest_agent.groups import Group
from seamless.linux import criu_log, libc, procfs
from seamless.linux.memory import areas_of, parse_area
from seamless.linux.programs import ProgramFailed, run
from seamless.protocol.errors import SeamlessError
from seamless.protocol.guest import CRIU_GRACE_SECONDS
from seamless.protocol.state import MappedFile, ReplayedCall

_LOOK_SECONDS = 0.05
_SMAPS_HEADING = re.compile(r"^(?=[0-9a-f]+-[0-9a-f]+ )", re.MULTILINE)
# CRIU would load its parasite through a memfd in /proc/PID/fd, which it cannot see. This selects its other way.
_ENVIRONMENT = {"CRIU_FAULT": "129", "PATH": os.environ.get("PATH", os.defpath)}


def mapped_files(pid: int) -> tuple[MappedFile, ...]:
    """Read through map_files, so that deleted files and those of other mount namespaces can be sent too."""
    by_file: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for area in areas_of(pid):
        if area.inode and not area.shared:
            by_file.setdefault((area.device, area.inode), []).append((area.start, area.end))
    files = []
    for spans in by_file.values():
        source = f"/proc/{pid}/map_files/{spans[0][0]:x}-{spans[0][1]:x}"
        facts = os.stat(source)
        key = f"{facts.st_dev:x}-{facts.st_ino:x}-{facts.st_size:x}-{facts.st_mtime_ns:x}-{facts.st_ctime_ns:x}"
        files.append(MappedFile(key, facts.st_size, source, tuple(start for start, _ in spans)))
    return tuple(files)


def dump(original: Original, files: tuple[MappedFile, ...], folder: Path, timeout_seconds: float) -> None:
    pid = original.pid
    (folder / "fd").mkdir(parents=True)
    entries = [entry for entry in _SMAPS_HEADING.split(procfs.text(f"/proc/{pid}/smaps")) if entry]
    private = [entry for entry in entries if not parse_area(entry.partition("\n")[0]).shared]
    (folder / "smaps").write_bytes(os.fsencode("".join(private)))
    (folder / "ns").mkdir()
    # Seeing a cgroup namespace, CRIU would have the process itself open /proc, which one in a chroot cannot.
    for name in set(os.listdir("/proc/self/ns")) - {"cgroup"}:
        (folder / "ns" / name).symlink_to(f"/proc/self/ns/{name}")
    masks = {name: f"{folder}/{name}" for name in ("fd", "ns", "smaps")}
    masks.update({f"task/{tid}/children": os.devnull for tid in procfs.threads(pid)})

    urgent = priority.is_hurrying()

    def enter_view() -> None:
        # When the agent dies, systemd signals the rest of its unit and waits for it. CRIU must live to put all back.
        for number in (signal.SIGTERM, signal.SIGABRT, signal.SIGPIPE):
            signal.signal(number, signal.SIG_IGN)
        if urgent:
            priority.hurry(priority.CRIU_PRIORITY)
        libc.join_namespace(f"/proc/{pid}/ns/net")  # CRIU's parasite calls back over an abstract socket.
        libc.unshare_mounts()
        for name, source in masks.items():
            libc.mount(source, f"/proc/{pid}/{name}", flags=libc.MS_BIND)

    paths = [*(file.source for file in files), *(f"/proc/{pid}/{name}" for name in ("exe", "cwd", "root"))]
    command = [
        *("criu", "dump", "--no-default-config", f"--tree={pid}", f"--freeze-cgroup={original.cgroup}"),
        *(f"--images-dir={folder}", f"--log-file={criu_log.LOG_FILE}"),
        *("--leave-running", "--shell-job", "--manage-cgroups=ignore"),
        *(f"--external={name}" for name in sorted({external_name(path) for path in paths})),
    ]
    # Killing CRIU while it has the process make a call would kill the process too. Without its folder it fails at its
    # next image, and puts everything back. Only one that hangs is killed.
    ended, causes, deadline = threading.Event(), [], time.monotonic() + timeout_seconds

    def call_off_if_need_be() -> None:
        if urgent:  # A new thread has no priority, and would never get the CPU from CRIU.
            priority.hurry(priority.AGENT_PRIORITY)
        while not ended.wait(_LOOK_SECONDS):
            if time.monotonic() > deadline:
                causes.append("did not finish within hold_deadline; raise that, or lower copy_max")
            elif room.is_running_out():
                causes.append("was called off, as the guest ran short of memory")
            else:
                continue
            shutil.rmtree(folder, True)
            return

    watcher = threading.Thread(target=call_off_if_need_be)
    watcher.start()
    try:
        with fixed_addresses():
            run(*command, timeout=max(timeout_seconds, 0) + CRIU_GRACE_SECONDS, preexec_fn=enter_view, env=_ENVIRONMENT)
    except ProgramFailed as error:
        causes.append(f"{criu_log.explain(error, folder)}; `criu check` in the guest may say more")
    finally:
        ended.set()
        watcher.join()
    if causes:
        raise SeamlessError(f"criu dump {causes[0]}")


def external_name(path: str) -> str:
    """CRIU neither looks for nor copies a file that is named to it like this."""
    handle = os.open(path, os.O_PATH)
    try:
        mount_id = int(procfs.fields(f"/proc/self/fdinfo/{handle}")["mnt_id"])
        return f"file[{mount_id:x}:{os.fstat(handle).st_ino:x}]"
    finally:
        os.close(handle)


def ensure_session(group: Group, original: Original) -> None:
    """CRIU refuses a process whose session leader is outside its PID namespace, as with vsftpd's.

    Such a process cannot see its session. If it has no terminal either, it loses nothing by getting its own.
    """
    pid = original.pid
    status = procfs.fields(f"/proc/{pid}/status")
    terminal = procfs.text(f"/proc/{pid}/stat").rpartition(")")[2].split()[4]
    if status["NSsid"].split()[-1] != "0" or terminal != "0" or status["Threads"] != "1":
        return
    graft.make_call(group, original, ReplayedCall(libc.Call.SETSID, ()))
