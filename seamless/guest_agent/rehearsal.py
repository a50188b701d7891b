"""The guest's part of the rehearsal, which shows the host what a wake will touch. It never thaws an original."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
from collections.abc import Iterable, Iterator

from seamless.guest_agent import graft, scratch
from seamless.guest_agent.freezer import Original
from seamless.guest_agent.groups import Connection, Group
from seamless.linux import ptrace, sockets
from seamless.linux.libc import PAGE_BYTES
from seamless.linux.memory import PRIVATE, ProcessMemory, page_runs
from seamless.protocol.errors import Refused
from seamless.protocol.state import Delta, ProcessDelta, SocketDelta

_TOUCHED_PAGES = 2048


@contextlib.contextmanager
def _loopback_connection() -> Iterator[tuple[socket.socket, socket.socket]]:
    with scratch.network(), socket.create_server(("127.0.0.1", 0)) as listener, select.epoll() as poll:
        poll.register(listener, select.EPOLLIN)
        with socket.create_connection(listener.getsockname(), timeout=5) as client:
            poll.poll(5)
            with listener.accept()[0] as server:
                yield client, server


def freeze_scratch_process(token: str) -> Delta:
    """Returns a delta that changes nothing, and takes the whole way of a real one."""
    with _loopback_connection() as (client, server):
        pid = scratch.spawn([server.fileno(), client.fileno()])
        original, state = Original.of(pid), sockets.read_socket(server)
        connection = Connection(state.inode, pid, 0, state.local, sockets.endpoint(client.getsockname()))
        group = Group(token, (original,), (connection,), scratch=True)
        try:
            group.save()
        except OSError as error:
            graft.clear(group)
            raise Refused(f"the guest's /run cannot be written ({error.strerror}); make room there") from None
    original.enclose()
    original.freeze()
    group.mark("handed-over")
    ptrace.seize_stopped(pid, 0)
    try:
        registers = ptrace.registers(pid)
        registers.settle()
        stack = registers.rsp & -PAGE_BYTES
        with ProcessMemory(pid) as memory:
            process = ProcessDelta(
                (ptrace.thread_state(pid, registers, pid),), (), (stack,), memory.read(stack, PAGE_BYTES)
            )
    finally:
        ptrace.detach(pid)
    return Delta((process,), (SocketDelta(state.inode, state.tcp),))


def rehearse(gateways: Iterable[int]) -> None:
    """Take the kernel through serving a file and a keystroke, and touch the gateways' own memory."""
    with _loopback_connection() as (client, server), open(sys.executable, "rb") as file:
        client.sendall(b"request")
        server.recv(64)
        os.writev(server.fileno(), [b"reply"])
        os.sendfile(server.fileno(), file.fileno(), 0, 1024)
        client.recv(2048)
    with contextlib.suppress(OSError):  # A guest without terminals.
        controller, terminal = os.openpty()
        os.write(controller, b"\n")
        select.select([controller], [], [], 1)
        os.close(controller)
        os.close(terminal)
    budget_pages = _TOUCHED_PAGES
    for pid in gateways:
        with contextlib.suppress(OSError), ProcessMemory(pid) as memory:
            runs = page_runs(pid, [area for area in memory.areas() if area.accessible and not area.shared], PRIVATE)
            pages = [address for start, end in runs for address in range(start, end, PAGE_BYTES)]
            if len(pages) <= budget_pages:
                budget_pages -= len(pages)
                for address in pages:
                    memory.read(address, 1)
