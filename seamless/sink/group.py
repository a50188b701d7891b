"""Copies that share sockets. They run, stop and go home together."""

import contextlib
import ipaddress
import itertools
import os
import select
import socket
import time
from collections.abc import Callable, Iterator

from ptrace.error import PtraceError

from seamless.linux import sockets
from seamless.protocol.errors import SeamlessError
from seamless.protocol.patience import STRETCH
from seamless.protocol.state import Delta, SocketDelta
from seamless.protocol.tracer import Adopt, Datagram, Exported, Notice
from seamless.sink.clock import Clock
from seamless.sink.copy import Copy

_LOGIN_SERVERS = ("sshd", "dropbear")
_MOST_PROBES = 127
_TRIAL_SECONDS = 3.0  # for all of a group, as the tracer does nothing else meanwhile
_POLLING_SECONDS = 1.0  # A thread that looks this often may be the one to answer.
# A stop this soon after input is taken to come from that input, even if the input was answered.
_AFTERMATH_SECONDS = 0.5
# A copy that is at rest, and has left input unread for this long, is waiting for something that only the VM has.
UNREAD_SECONDS = 0.25


class Group:
    def __init__(self, request: Adopt, notify: Callable[[Notice], None]) -> None:
        self.notice = Notice(request.token, "running")
        self._notify = notify
        self.links: dict[int, socket.socket] = {}
        self.copies: list[Copy] = []
        self._moved: set[int] = set()
        self._unanswered: set[int] = set()
        self._last_input: dict[int, float] = {}
        self._unread_since: dict[int, float] = {}
        self._backlog: dict[int, int] = {}  # bytes that a connection came with, until the copies read from it
        self._settled: dict[int, int] = {}  # those of them that the copies leave alone, as the originals did
        self._exported: Exported | None = None
        try:
            for lent in request.sockets:
                self.links[lent.inode] = sockets.borrow(lent.pid, lent.descriptor)
            self._streams = {inode for inode, link in self.links.items() if link.type == socket.SOCK_STREAM}
            inward = [ipaddress.ip_network(network) for network in request.inward_networks]
            self._clock = clock = Clock(request.copies[0].pid, request.monotonic_ns, request.boottime_ns)
            datagrams = set(self.links) - self._streams
            for restored, update in itertools.zip_longest(request.copies, request.updates):
                self.copies.append(Copy(restored, datagrams, inward, self._note_transfer, clock, update))
            deadline = time.monotonic() + _TRIAL_SECONDS
            reasons = (self._see_to_heartbeats(copy, request.probed_ports, deadline) for copy in self.copies)
            self._needs_time = next(filter(None, reasons), "")
        except BaseException:
            self.discard()
            raise

    def _see_to_heartbeats(self, copy: Copy, probed_ports: tuple[int, ...], deadline: float) -> str:
        """Returns why the VM must run, if it must. SSH's heartbeats only keep the path open, as TCP's probes do."""
        blocking = [inode for inode, link in self.links.items() if os.get_blocking(link.fileno())]
        if (heartbeats := copy.find_heartbeats(blocking, deadline)) is None:
            return "it stayed busy for too long to tell whether it sends heartbeats of its own"
        for inode, seconds in heartbeats.items():
            link = self.links[inode]
            if inode not in self._streams or {link.getsockname()[1], link.getpeername()[1]}.isdisjoint(probed_ports):
                return (
                    f"it sends heartbeats of its own, which need a running VM: see its connection {self._origin(inode)}"
                )
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                link.setsockopt(socket.IPPROTO_TCP, option, max(1, round(seconds)))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MOST_PROBES)  # The daemon may be restarting.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return ""

    def start(self) -> None:
        if self._needs_time:
            self.notice = Notice(self.notice.token, "wake", self._needs_time, needs_time=True)
            self._notify(self.notice)
            return
        self._backlog = {inode: sockets.queued_bytes(self.links[inode].fileno()) for inode in self._streams}
        for copy in self.copies:
            copy.start()

    def _note_transfer(self, inode: int, received: bool) -> None:
        self._moved.add(inode)
        if received:
            self._backlog.pop(inode, None)
            self._settled.pop(inode, None)
            self._unread_since.pop(inode, None)
            self._unanswered.add(inode)
            self._last_input[inode] = time.monotonic()
        else:
            self._unanswered.discard(inode)

    def handle(self, copy: Copy, tid: int, status: int) -> None:
        try:
            attempt = copy.handle(tid, status)
        except (OSError, PtraceError):  # It is being killed, and its end is reported next.
            return
        if not attempt or self._exported:
            return
        self._halt()
        recent = [inode for inode, at in self._last_input.items() if time.monotonic() - at < _AFTERMATH_SECONDS]
        name = copy.restored.name
        if cause := [*self._unanswered, *recent, *filter(self._has_input, self.links)]:
            self._wake_for_input(name, cause[0], attempt)
        elif copy.ended and self._moved:
            self._report("wake", f"the copy that stood in for {name} {attempt}")
        else:
            self._report(
                "guard", f"it {attempt} with no input to cause it, so its copy is stopped and its traffic wakes the VM"
            )
            if not self._moved:
                self._kill_copies()  # Nothing of theirs goes home, and the sockets answer probes without them.

    def check_waits(self) -> bool:
        """A copy that went to sleep over input that it has not answered may mean to answer afterwards.

        Returns whether to look again later.
        """
        if self._exported or self.notice.state != "running":
            return False
        asleep = [
            (max(began, self._last_input[inode]) + max(seconds, UNREAD_SECONDS), inode)
            for inode in self._unanswered
            for copy in self.copies
            for began, seconds in copy.waiting.values()
            if began >= self._last_input[inode] or seconds <= _POLLING_SECONDS
        ]
        if asleep and self._is_overdue(min(asleep)[0]):
            self._wake_for_input(self.copies[0].restored.name, min(asleep)[1], "waited for a timer before answering")
        return bool(asleep)

    def check_unread(self, inode: int, since: float) -> bool:
        """Input came on the socket at `since`. Unless a copy has been reading, it is for the VM.

        Returns whether to look again later.
        """
        if self.notice.state == "running" and self._backlog.get(inode):
            self._settled[inode] = self._backlog[inode]
        if self._exported or not self._has_input(inode):
            return False
        if self.notice.state == "guard":
            self._report("wake", f"input {self._origin(inode)} for {self.copies[0].restored.name}")
        elif self._last_input.get(inode, 0) < since and self._is_overdue(self._unread_since.setdefault(inode, since)):
            self._wake_for_input(self.copies[0].restored.name, inode, "did not read it")
        return self.notice.state == "running"

    def _is_overdue(self, due: float) -> bool:
        """On a slow or busy host a copy is merely late, so one that is still at work gets more time."""
        late_seconds = time.monotonic() - due
        if 0 <= late_seconds < UNREAD_SECONDS * STRETCH:
            return all(copy.is_at_rest() for copy in self.copies)
        return late_seconds >= 0

    def _has_input(self, inode: int) -> bool:
        if inode in self._settled:
            return sockets.queued_bytes(self.links[inode].fileno()) != self._settled[inode]
        poll = select.poll()
        poll.register(self.links[inode], select.POLLIN)
        return bool(poll.poll(0))

    def _origin(self, inode: int) -> str:
        link, peer = self.links[inode], ""
        with contextlib.suppress(OSError):
            address, port = link.getpeername()[:2]
            peer = f"from {address.removeprefix('::ffff:')} port {port} "
        return f"{peer}on {'TCP' if inode in self._streams else 'UDP'} port {link.getsockname()[1]}"

    def _wake_for_input(self, name: str, inode: int, attempt: str) -> None:
        what = "a keystroke or other input" if name.startswith(_LOGIN_SERVERS) else "input"
        self._report("wake", f"{name} needs the VM for {what} {self._origin(inode)} (its copy {attempt})")

    def _report(self, state: str, reason: str) -> None:
        if self.notice.state != "wake":
            self.notice = Notice(self.notice.token, state, reason)
            self._notify(self.notice)

    def _halt(self) -> None:
        for copy in self.copies:
            copy.halt()

    def export(self) -> Exported:
        if not self._exported:
            self._halt()
            processes = tuple(copy.export() for copy in self.copies) if self._moved else ()
            changes = tuple(filter(None, map(self._socket_delta, self._streams)))
            unread = tuple(datagram for inode in set(self.links) - self._streams for datagram in self._drain(inode))
            latest_ns = self._clock.now_ns() if processes else None
            self._exported = Exported(Delta(processes, changes, latest_ns), unread)
        return self._exported

    def _socket_delta(self, inode: int) -> SocketDelta | None:
        link = self.links[inode]
        if inode not in self._moved and not any(sockets.segment_counts(link)):
            return None
        try:
            return SocketDelta(inode, sockets.read_tcp(link))
        except SeamlessError:  # It timed out in the sink, as it would have at home.
            return SocketDelta(inode)

    def _drain(self, inode: int) -> Iterator[Datagram]:
        link = self.links[inode]
        link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)  # Clears an ICMP error, which would be read first.
        with contextlib.suppress(OSError):
            while True:
                yield Datagram(link.getsockname()[1], link.recv(1 << 16, socket.MSG_DONTWAIT))

    def _kill_copies(self) -> None:
        for copy in self.copies:
            copy.kill()

    def discard(self) -> None:
        self._kill_copies()
        self.copies = []  # They refer back to this, so their baselines would wait for a full collection.
        for link in self.links.values():
            sockets.close_silently(link)  # The sink may be used again, for the same connection.
