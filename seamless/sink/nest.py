"""The program that makes a sink inside the shared container: its namespaces, and a first process that holds them."""

import contextlib
import ctypes
import os
import sys

from seamless.linux import libc
from seamless.sink import entering

# These would show the other sinks, or be shared with them.
_HIDDEN = (b"/proc", b"/sys/fs/cgroup", b"/dev/mqueue", b"/dev/pts")
_PR_CAPBSET_DROP = 24
_SET_MODE_FILTER = 1
_SIG_IGN = 1


def main(container_pid: str, cgroups: str, user: str, seccomp_filter: str) -> None:
    """The first process is left to the container's, so the sink outlives the daemon and ends with the container."""
    proc, profile = os.open("/proc", os.O_RDONLY), _apparmor_profile(container_pid)
    if child := entering.fork(entering.enter(container_pid, cgroups, ("uts", "pid", "mnt"))):
        os._exit(entering.wait(child))
    libc.syscall(libc.Call.UNSHARE, libc.CLONE_NEWPID | libc.CLONE_NEWNET | libc.CLONE_NEWIPC | libc.CLONE_NEWUTS)
    libc.unshare_mounts()
    for folder in filter(os.path.ismount, _HIDDEN):
        libc.syscall(libc.Call.UMOUNT2, folder, libc.MNT_DETACH)
    complaints, complain = os.pipe()
    if os.fork():
        os.close(complain)
        complaint = os.read(complaints, 4096)  # There is none if the pipe is closed by the exec.
        os.write(sys.stderr.fileno(), complaint)
        os._exit(bool(complaint))
    try:
        if profile:
            entering.write("self/attr/apparmor/exec", f"exec {profile}", proc)
        _become_first_process(int(user), bytes.fromhex(seccomp_filter))
    except OSError as error:
        os.write(complain, str(error).encode())
    os._exit(1)


def _apparmor_profile(pid: str) -> str:
    try:
        with open(f"/proc/{pid}/attr/apparmor/current", "rb") as file:
            return file.read().decode().rpartition(" (")[0]  # "unconfined" has no mode after it.
    except OSError:
        return ""


def _become_first_process(user: int, seccomp_filter: bytes) -> None:
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(nothing, standard)
    # With this signal ignored, the kernel itself reaps the copies that have ended.
    libc.syscall(libc.Call.RT_SIGACTION, entering.SIGCHLD, (ctypes.c_uint64 * 4)(_SIG_IGN), 0, 8)
    for capability in range(64):
        with contextlib.suppress(OSError):  # The kernel knows fewer.
            libc.syscall(libc.Call.PRCTL, _PR_CAPBSET_DROP, capability)
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    libc.syscall(libc.Call.PRCTL, libc.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    steps = ctypes.create_string_buffer(seccomp_filter)
    program = (ctypes.c_uint64 * 2)(len(seccomp_filter) // 8, ctypes.addressof(steps))
    libc.syscall(libc.Call.SECCOMP, _SET_MODE_FILTER, 0, program)
    os.execve("/usr/bin/sleep", ["sleep", "infinity"], {})
