"""The tracer: one process that runs the sandbox of every copy, and outlives a restart of the daemon.

It has one thread, because only the thread that attached to a copy may control it. When it ends, the kernel kills
every copy.
"""

import contextlib
import fcntl
import functools
import gc
import logging
import os
import resource
import select
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seamless.linux import own_memory
from seamless.linux.ptrace import WAIT_ALL
from seamless.protocol import framing
from seamless.protocol import tracer as messages
from seamless.protocol.errors import BadMessage, SeamlessError
from seamless.protocol.guest import Done
from seamless.protocol.release import INSTALLED
from seamless.sink.copy import Copy
from seamless.sink.group import UNREAD_SECONDS, Group

log = logging.getLogger(__name__)
_REQUEST_LIMIT_BYTES = 64 << 20
_STOPS_PER_TURN = 64
_IDLE_SECONDS = 30


class Tracer:
    def __init__(self, listener: socket.socket) -> None:
        self._poll = select.epoll()
        self._on_ready: dict[int, Callable[[], None]] = {}
        self._groups: dict[str, Group] = {}
        self._threads: dict[int, tuple[Group, Copy]] = {}
        self._subscribers: list[socket.socket] = []
        self._inputs: deque[tuple[float, str, int]] = deque()
        self._sleepers: set[Group] = set()  # that may have gone to sleep over their input
        self._awaiting_check: set[tuple[str, int]] = set()
        self._watch(listener.fileno(), lambda: self._accept(listener))
        signalled, wakeup = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._watch(signalled, lambda: _drain(signalled))

    def _watch(self, descriptor: int, on_ready: Callable[[], None], events: int = select.EPOLLIN) -> None:
        self._on_ready[descriptor] = on_ready
        self._poll.register(descriptor, events)

    def _unwatch(self, descriptor: int) -> None:
        if self._on_ready.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def run(self) -> None:
        """Until no copy and no daemon has needed it for a while."""
        while True:
            busy = self._handle_stops()
            while self._inputs and time.monotonic() - self._inputs[0][0] >= UNREAD_SECONDS:
                self._check_input(*self._inputs.popleft())
            self._sleepers = {group for group in self._sleepers if group.check_waits()}
            soon = self._inputs or self._sleepers
            events = self._poll.poll(0 if busy else UNREAD_SECONDS / 2 if soon else _IDLE_SECONDS)
            for descriptor, _ in events:
                if on_ready := self._on_ready.get(descriptor):
                    on_ready()
            if not (events or busy or self._groups or self._subscribers):
                return

    def _handle_stops(self) -> bool:
        """A bounded number, so that a copy that makes call after call cannot hold up another VM's wake."""
        for _ in range(_STOPS_PER_TURN):
            try:
                tid, status = os.waitpid(-1, os.WNOHANG | WAIT_ALL)
            except ChildProcessError:
                return False
            if not tid:
                return False
            group, copy = self._threads.get(tid, (None, None))
            if group and copy and tid in copy.tids:
                group.handle(copy, tid, status)
                self._sleepers.add(group)
        return True

    def _note_input(self, token: str, inode: int) -> None:
        group = self._groups[token]
        if group.notice.state == "guard":
            group.check_unread(inode, time.monotonic())
        elif (token, inode) not in self._awaiting_check:
            self._awaiting_check.add((token, inode))
            self._inputs.append((time.monotonic(), token, inode))

    def _check_input(self, since: float, token: str, inode: int) -> None:
        self._awaiting_check.discard((token, inode))
        if (group := self._groups.get(token)) and group.check_unread(inode, since):
            self._note_input(token, inode)

    def _accept(self, listener: socket.socket) -> None:
        link, reader = listener.accept()[0], framing.Reader(_REQUEST_LIMIT_BYTES)
        link.settimeout(5)
        handlers: dict[type, Callable[[Any], object]] = {
            messages.Export: lambda request: self._group(request.token).export(),
            messages.Adopt: self._adopt,
            messages.Start: self._start,
            messages.Discard: self._discard,
            messages.Subscribe: lambda _: self._subscribe(link),
        }

        def converse() -> None:
            with contextlib.suppress(OSError, BadMessage):
                if data := link.recv(1 << 18):
                    for frame in reader.feed(data):
                        link.sendall(framing.answer(frame, handlers, log.exception))
                    return
            self._unwatch(link.fileno())
            self._subscribers = [each for each in self._subscribers if each is not link]
            link.close()

        self._watch(link.fileno(), converse)

    def _group(self, token: str) -> Group:
        if token not in self._groups:
            raise SeamlessError("the supervisor of the copies was restarted, and that ended them")
        return self._groups[token]

    def _adopt(self, request: messages.Adopt) -> Done:
        self._groups[request.token] = group = Group(request, self._notify)
        self._threads.update({tid: (group, copy) for copy in group.copies for tid in copy.tids})
        return Done()

    def _start(self, request: messages.Start) -> Done:
        group = self._group(request.token)
        group.start()
        for inode, link in group.links.items():
            note = functools.partial(self._note_input, request.token, inode)
            self._watch(link.fileno(), note, select.EPOLLIN | select.EPOLLET)
        return Done()

    def _discard(self, request: messages.Discard) -> Done:
        if group := self._groups.pop(request.token, None):
            for link in group.links.values():
                self._unwatch(link.fileno())
            self._threads = {tid: owner for tid, owner in self._threads.items() if owner[0] is not group}
            group.discard()
        if not self._groups:  # No wake can be waiting.
            own_memory.give_back()
        return Done()

    def _subscribe(self, link: socket.socket) -> messages.About:
        self._subscribers.append(link)
        notices = tuple(group.notice for group in self._groups.values())
        return messages.About(messages.TRACER_PROTOCOL, os.getpid(), notices, INSTALLED, stops_clocks=True)

    def _notify(self, notice: messages.Notice) -> None:
        for link in self._subscribers:
            with contextlib.suppress(OSError):
                link.sendall(framing.encode(0, notice))


def _drain(descriptor: int) -> None:
    os.read(descriptor, 1 << 16)


def main() -> None:
    path = Path(sys.argv[1])
    logging.basicConfig(format="tracer: %(message)s")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with path.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # Another tracer has just started.
            return
        path.unlink(missing_ok=True)
        os.umask(0o077)
        gc.freeze()
        Tracer(socket.create_server(str(path), family=socket.AF_UNIX)).run()


if __name__ == "__main__":
    main()
