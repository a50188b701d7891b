"""Discover: the guest's interfaces, sockets and gateways, and what stands in the way of a copy."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from seamless.guest_agent import room, socket_table
from seamless.guest_agent.address_space import mapped_files
from seamless.guest_agent.firewall import read_firewall
from seamless.guest_agent.fs_freeze import frozen_filesystems
from seamless.guest_agent.socket_filters import bound_device, filter_obstacle
from seamless.guest_agent.usage import inhibitors
from seamless.linux import cgroups, netlink, procfs, sockets
from seamless.linux.memory import areas_of
from seamless.protocol.guest import ABANDONED_SECONDS
from seamless.protocol.inventory import Inventory, Process, Socket

_ELF_64_BIT = b"\x7fELF\x02"
# Through these the kernel works on a process's memory or sockets even while it is frozen.
_ASYNCHRONOUS = {"anon_inode:[io_uring]": "io_uring", "anon_inode:[userfaultfd]": "userfaultfd"}


def discover() -> Inventory:
    holders = socket_table.holders()
    found = [_with_holders(each, holders.get(each.inode, {})) for each in socket_table.outward_sockets()]
    candidates = {pid for each in found if each.state in ("established", "bound") for pid in each.pids}
    processes = []
    for pid in sorted({pid for each in found for pid in each.pids}):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            processes.append(_describe(pid, pid in candidates))
    return Inventory(
        netlink.interfaces(),
        tuple(found),
        tuple(processes),
        read_firewall(),
        procfs.cpu_flags(),
        copy_obstacle(),
        (*frozen_filesystems(), *inhibitors()),
        makes_drafts=True,
    )


def copy_obstacle() -> str:
    if cgroups.UNIFIED not in cgroups.hierarchies():
        return "the guest has no cgroup v2 freezer; boot it with systemd.unified_cgroup_hierarchy=1"
    if not os.path.exists("/proc/sys/kernel/ns_last_pid"):  # A graft could not suspend a gateway's seccomp filter.
        return "the guest's kernel lacks CONFIG_CHECKPOINT_RESTORE; use the distribution's"
    return room.shortage(0)


def _with_holders(found: Socket, holders: dict[int, int]) -> Socket:
    obstacle = device = ""
    if holders and found.state in ("established", "bound"):
        try:
            with sockets.borrow(*next(iter(holders.items()))) as link:
                obstacle = sockets.obstacle(link) or filter_obstacle(link, holders)
                device = bound_device(link)
        except OSError as error:
            obstacle = f"its socket cannot be read ({error.strerror})"
    return dataclasses.replace(found, pids=tuple(sorted(holders)), obstacle=obstacle, device=device)


def _describe(pid: int, candidate: bool) -> Process:
    status = procfs.fields(f"/proc/{pid}/status")
    units = [part for part in procfs.text(f"/proc/{pid}/cgroup").split("/") if ".service" in part or ".scope" in part]
    private_bytes = room.private_bytes(status)
    obstacle = (_process_obstacle(pid, status) or room.shortage(private_bytes)) if candidate else ""
    files = mapped_files(pid, areas_of(pid)) if candidate and not obstacle else ()
    unit = units[-1].split("\n")[0] if units else ""
    return Process(pid, status["Name"], unit, private_bytes, files, obstacle, candidate and _watchdog_seconds(pid) > 0)


def _watchdog_seconds(pid: int) -> float:
    variables = (each.partition("=") for each in procfs.text(f"/proc/{pid}/environ").split("\0"))
    return next((int(value) / 10**6 for name, _, value in variables if name == "WATCHDOG_USEC" and value.isdigit()), 0)


def _process_obstacle(pid: int, status: dict[str, str]) -> str:
    if pid in (1, os.getpid()):
        return "PID 1 is never copied" if pid == 1 else "it is the agent"
    if status["TracerPid"] != "0" or status["State"][0] in "tTZ":
        return "it is stopped or being debugged"
    with open(f"/proc/{pid}/exe", "rb") as program:
        if program.read(len(_ELF_64_BIT)) != _ELF_64_BIT:
            return "it is a 32-bit process"
    for link in procfs.descriptors(pid).values():
        if link in _ASYNCHRONOUS:
            return f"it uses {_ASYNCHRONOUS[link]}"
    if any(area.name.startswith(("/[aio]", "anon_inode:[io_uring]")) for area in areas_of(pid)):
        return "it uses asynchronous I/O"
    # A watchdog is fed at half its period, so the other half must outlast the longest freeze.
    if 0 < (seconds := _watchdog_seconds(pid)) <= 2 * ABANDONED_SECONDS:
        return f"its systemd watchdog of {seconds:g} s could fire while it is stopped for copying"
    return ""
