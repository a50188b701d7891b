"""A gateway in a cgroup of the test's own, and an agent that can be killed at any step."""

import itertools
import mmap
import os
import secrets
import select
import signal
import socket
import struct
import subprocess
import sys
import traceback
from pathlib import Path

from seamless.guest_agent.checkpoint import Checkpointing
from seamless.linux import procfs, ptrace
from seamless.linux.libc import PAGE_BYTES, Call
from seamless.linux.waiting import wait_until
from seamless.protocol.guest import Draft
from seamless.protocol.state import Delta, ProcessDelta, ReplayedCall, SocketDelta

NEW_MAPPING = 0x70_0000_0000
_FIXED = 0x10 | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_RT_SIGACTION = 13
# Each of these calls changes something outside the agent.
_EFFECTS = {"_ptrace", "wait", "write", "thaw", "freeze", "enclose", "mark", "_store", "drop_delta", "disconnect"}
_SOCKET_EFFECTS = {"setsockopt", "connect"}


class Gateway:
    def __init__(self, cgroup, *features):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.client = socket.create_connection(listener.getsockname(), timeout=10)
            served = listener.accept()[0]
        self._beats, output = os.pipe2(os.O_NONBLOCK)
        with served:
            self.inode = os.fstat(served.fileno()).st_ino
            command = [sys.executable, "-IS", Path(__file__).with_name("gateway.py"), *features]
            self._process = subprocess.Popen(command, stdin=served, stdout=output)
        os.close(output)
        self.pid = self._process.pid
        (cgroup / "cgroup.procs").write_text(str(self.pid))
        (self._page,) = struct.unpack("Q", self._receive(8))

    def _receive(self, count):
        """No gate holds frames here, so a delayed acknowledgement that fell into a graft would be reset."""
        data = self.client.recv(count)
        self.client.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return data

    def close(self):
        self._process.kill()
        self._process.wait()
        self.client.close()
        os.close(self._beats)

    def value(self):
        """The first byte of the page that a delta replaces."""
        self.client.sendall(b"?")
        return self._receive(1)[0]

    def output(self, timeout_seconds=0):
        return os.read(self._beats, 1 << 16) if select.select([self._beats], [], [], timeout_seconds)[0] else b""

    def was_aborted(self):
        return wait_until(lambda: b"aborted" in self.output(), 10)

    def parent_saw_nothing(self):
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WSTOPPED | os.WCONTINUED | os.WNOHANG | os.WNOWAIT) is None

    def checkpoint(self, token=None):
        token = token or secrets.token_hex(8)
        wait_until(lambda: procfs.fields(f"/proc/{self.pid}/status")["State"].startswith("S"), 10, 0.001)
        checkpointing = Checkpointing(Draft(token, (self.pid,), (self.inode,), 5))
        checkpointing.draft()
        self._snapshot = checkpointing.catch_up(5)
        self.output()
        return token

    def delta(self, value, calls=True):
        """As from a copy that mapped a page, ignored SIGUSR2 and changed its value."""
        threads = []
        for tid in procfs.threads(self.pid):
            ptrace.seize_stopped(tid, 0)
            registers = ptrace.registers(tid)
            registers.settle()
            threads.append(ptrace.thread_state(tid, registers, tid))
            ptrace.detach(tid)
        replayed = (
            ReplayedCall(Call.MMAP, (NEW_MAPPING, PAGE_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, _FIXED, 2**64 - 1)),
            ReplayedCall(_RT_SIGACTION, (signal.SIGUSR2, 0, 0, 8), struct.pack("4Q", signal.SIG_IGN, 0, 0, 0), 1),
        )
        pages = (self._page, NEW_MAPPING) if calls else (self._page,)
        content = bytes([value]) * PAGE_BYTES * len(pages)
        process = ProcessDelta(tuple(threads), replayed if calls else (), pages, content)
        return Delta((process,), (SocketDelta(self.inode, self._snapshot.sockets[0].tcp),))


def in_agent(action, killed_at_step=0):
    """Run the action in a process of its own. Returns whether that was killed before it had done."""
    steps = itertools.count(1)

    def watch(frame, event, argument):
        ours = "/seamless/" in frame.f_code.co_filename
        effect = frame.f_code.co_name in _EFFECTS if event == "return" else False
        effect |= event == "c_return" and argument.__name__ in _SOCKET_EFFECTS
        if ours and effect and next(steps) == killed_at_step:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (pid := os.fork()):
        try:
            sys.setprofile(watch if killed_at_step else None)
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0
