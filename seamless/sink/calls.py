"""Which system calls a copy may make. One runs in the sink only if its effect can be carried home."""

import errno
import socket
import struct
import termios

from ptrace.syscall import SYSCALL_NAMES

from seamless.linux import libc
from seamless.linux.sockets import OPTIONS
from seamless.protocol.state import ReplayedCall

_FIRST_X32_CALL = 512  # python-ptrace's table has these too, under the same names.
NAMES: dict[int, str] = {number: name for number, name in SYSCALL_NAMES.items() if number < _FIRST_X32_CALL}
NAMES.update({435: "clone3", 437: "openat2", 441: "epoll_pwait2"})
NUMBERS = {name: number for number, name in NAMES.items()}

# These leave nothing but memory, registers and the signal mask, and the seccomp filter lets them through.
ALWAYS = (
    *("pause", "rt_sigsuspend", "restart_syscall", "sched_yield"),
    *("clock_getres", "getrandom", "rt_sigprocmask"),
)
# So do these, but the tracer keeps their time. Each wait is given with the place of its timeout among its arguments.
CLOCKS = ("clock_gettime", "gettimeofday", "time")
WAITS_IN_MILLISECONDS = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}
SLEEPS = {"nanosleep": 0, "clock_nanosleep": 2}
WAITS = {**WAITS_IN_MILLISECONDS, **SLEEPS, "ppoll": 2, "select": 4, "pselect6": 4, "epoll_pwait2": 3, "futex": 3}
# On a copied socket.
RECEIVES = ("read", "readv", "recvfrom", "recvmsg", "recvmmsg")
SENDS = ("write", "writev", "sendto", "sendmsg", "sendmmsg")
QUERIES = ("getsockname", "getpeername", "getsockopt", "ioctl", "fcntl")
# Answered with the original's numbers.
IDENTITY = ("getpid", "gettid", "getppid", "getuid", "geteuid", "getgid", "getegid")
# Their effect is made again in the original.
MEMORY = ("brk", "mmap", "munmap", "mremap", "mprotect", "madvise")
# All that a sink's first process needs to load `sleep`, and then to sleep.
_FIRST_PROCESS = (
    *("execve", "openat", "read", "pread64", "fstat", "newfstatat", "close", "brk", "mmap", "mprotect", "munmap"),
    *("arch_prctl", "set_tid_address", *SLEEPS, "pause", "restart_syscall", "write", "exit_group"),
)

_SIOCGIFNAME, _SIOCGIFMTU, _SIOCGIFINDEX = 0x8910, 0x8921, 0x8933
HARMLESS_IOCTLS = (termios.FIONREAD, termios.TIOCOUTQ, _SIOCGIFNAME, _SIOCGIFMTU, _SIOCGIFINDEX)
SETTABLE_OPTIONS = frozenset(OPTIONS.values())
READABLE_OPTIONS = SETTABLE_OPTIONS | {(socket.SOL_SOCKET, socket.SO_ERROR), (socket.SOL_SOCKET, socket.SO_TYPE)}

# Wait, wake, requeue, compare and requeue, wake-op, and the bitset forms: none writes a thread's number to memory.
FUTEX_OPERATIONS = (0, 1, 3, 4, 5, 9, 10)
FUTEX_WAITS = (0, 9)
FUTEX_PRIVATE, FUTEX_REALTIME = 128, 256
FUTEX_COMMAND = ~(FUTEX_PRIVATE | FUTEX_REALTIME)

_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _SECOND_ARGUMENT_AT = 0, 4, 24
_X86_64 = 0xC000003E
_ALLOW, _TRACE, _REFUSE = 0x7FFF0000, 0x7FF00000, 0x50000 | errno.ENOSYS
FOREIGN_ENTRY = 1  # what the filter tells the tracer about a call through the 32-bit entry
_SET_MODE_FILTER, _ALL_THREADS = 1, 1


def seccomp_filter() -> bytes:
    """Whatever it does not allow stops for the tracer. With no tracer such a call fails, and the copy is killed."""
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_JUMP_IF_EQUAL, 1, 0, _X86_64)]
    program += [(_RETURN, 0, 0, _TRACE | FOREIGN_ENTRY), (_LOAD, 0, 0, _NUMBER_AT)]
    program += [step for name in ALWAYS for step in _allow_if(NUMBERS[name])]
    program += [(_JUMP_IF_EQUAL, 1, 0, NUMBERS["futex"]), (_RETURN, 0, 0, _TRACE)]
    program += [(_LOAD, 0, 0, _SECOND_ARGUMENT_AT), (_AND, 0, 0, ~FUTEX_REALTIME % 2**32)]
    wakes = (operation for operation in FUTEX_OPERATIONS if operation not in FUTEX_WAITS)
    program += [step for operation in wakes for step in _allow_if(operation | FUTEX_PRIVATE)]
    program += [(_RETURN, 0, 0, _TRACE)]
    return b"".join(struct.pack("HBBI", *step) for step in program)


def first_process_filter() -> bytes:
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_JUMP_IF_EQUAL, 1, 0, _X86_64)]
    program += [(_RETURN, 0, 0, _REFUSE), (_LOAD, 0, 0, _NUMBER_AT)]
    program += [step for name in _FIRST_PROCESS for step in _allow_if(NUMBERS[name])]
    return b"".join(struct.pack("HBBI", *step) for step in [*program, (_RETURN, 0, 0, _REFUSE)])


def _allow_if(value: int) -> list[tuple[int, int, int, int]]:
    return [(_JUMP_IF_EQUAL, 0, 1, value), (_RETURN, 0, 0, _ALLOW)]


def install_filter(address: int, length_bytes: int) -> list[ReplayedCall]:
    """The calls that put every thread under the filter at `address`."""
    program = struct.pack("HP", length_bytes // 8, address)
    return [
        ReplayedCall(libc.Call.PRCTL, (libc.PR_SET_NO_NEW_PRIVS, 1)),
        ReplayedCall(libc.Call.SECCOMP, (_SET_MODE_FILTER, _ALL_THREADS), program, 2),
    ]
