"""What /proc says about processes and the machine."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from seamless.protocol.state import Watch

EPOLL = "anon_inode:[eventpoll]"
_WATCH = re.compile(r"^tfd:\s*(\d+) events:\s*(\w+) data:\s*(\w+)", re.MULTILINE)


def text(path: str) -> str:
    """With no file object, which would cost more than most of these files do."""
    parts, file = [], os.open(path, os.O_RDONLY)
    try:
        while part := os.read(file, 1 << 16):
            parts.append(part)
    finally:
        os.close(file)
    return os.fsdecode(b"".join(parts))


def fields(path: str) -> dict[str, str]:
    """A file of `name: value` lines, such as /proc/meminfo or /proc/PID/status."""
    pairs = (line.partition(":") for line in text(path).split("\n"))
    return {name.strip(): value.strip() for name, _, value in pairs}


def size_bytes(field: str) -> int:
    return int(field.split()[0]) * 1024


def meminfo_bytes(name: str) -> int:
    return size_bytes(fields("/proc/meminfo")[name])


def boot_id() -> str:
    return text("/proc/sys/kernel/random/boot_id").strip()


def cpu_flags(cpuinfo: str = "/proc/cpuinfo") -> tuple[str, ...]:
    return tuple(fields(cpuinfo).get("flags", "").split())


def cpu_virtualises(cpuinfo: str = "/proc/cpuinfo") -> bool:
    """Without this there may still be a /dev/kvm, from a paravirtual module that cannot run ordinary guests."""
    return bool({"vmx", "svm"} & set(cpu_flags(cpuinfo)))


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def threads(pid: int) -> tuple[int, ...]:
    """The leader first."""
    return (pid, *sorted(int(tid) for tid in os.listdir(f"/proc/{pid}/task") if int(tid) != pid))


def start_time(pid: int) -> int:
    """With the PID, this names one process for good. 0 if there is none."""
    try:
        return int(text(f"/proc/{pid}/stat").rpartition(")")[2].split()[19])
    except OSError:
        return 0


def swapped_bytes(pid: int) -> int:
    return size_bytes(fields(f"/proc/{pid}/status").get("VmSwap", "0"))


def swappable_bytes(pid: int) -> int:
    """What it has in RAM that only swap could take."""
    status = fields(f"/proc/{pid}/status")
    return sum(size_bytes(status[name]) for name in ("RssAnon", "RssShmem"))


def anonymous_bytes(pid: int) -> int:
    """Its RssAnon, from a file that is far cheaper than `status`."""
    _, resident, shared = map(int, text(f"/proc/{pid}/statm").split()[:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def cpu_seconds(pid: int) -> float:
    """0 if there is no such process."""
    try:
        return sum(map(int, text(f"/proc/{pid}/stat").rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")
    except OSError:
        return 0


def thread_state(tid: int) -> str:
    """The letter that `ps` shows."""
    return text(f"/proc/{tid}/task/{tid}/stat").rpartition(")")[2][1]


def are_all(tids: Iterable[int], state: str) -> bool:
    return all(thread_state(tid) == state for tid in tids)


def thread_is_at_work(tid: int) -> bool:
    """Whether it runs, or waits for a CPU or a disk."""
    return thread_state(tid) in "RD"


def is_at_work(pids: Iterable[int]) -> bool:
    for pid in pids:
        with contextlib.suppress(OSError):
            if any(map(thread_is_at_work, threads(pid))):
                return True
    return False


def family(pid: int) -> Iterator[int]:
    """The process and its descendants."""
    yield pid
    with contextlib.suppress(OSError):
        for tid in threads(pid):
            for child in text(f"/proc/{pid}/task/{tid}/children").split():
                yield from family(int(child))


def named(*beginnings: str) -> Iterator[int]:
    for pid in pids():
        with contextlib.suppress(OSError):
            if text(f"/proc/{pid}/comm").startswith(beginnings):
                yield pid


def descriptors(pid: int) -> dict[int, str]:
    """What each descriptor links to. A process that has ended has none."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
    return found


def socket_inode(link: str) -> int:
    """0 for a descriptor that is no socket."""
    return int(link[8:-1]) if link.startswith("socket:[") else 0


def watches(pid: int, descriptor: int) -> tuple[Watch, ...]:
    found = _WATCH.findall(Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text())
    return tuple(Watch(int(target), int(events, 16), int(data, 16)) for target, events, data in found)
