"""The agent's answers to the guest's users. The kernel says who is asking.

A directory that all may write to would do without this, but would let any user fill /run, which a park needs.
"""

from __future__ import annotations

import contextlib
import logging
import select
import socket
import struct
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from seamless.guest_agent import timed_inhibitors
from seamless.guest_agent.timed_inhibitors import TimedInhibitor
from seamless.guest_agent.times import LONGEST_SECONDS
from seamless.guest_agent.user_requests import SOCKET, Answer, Request, reason
from seamless.guest_agent.whereabouts import user_name
from seamless.protocol import codec
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.text import printable

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_REQUEST_MAX_BYTES = 4096
_REQUEST_SECONDS = 2
_MOST_WAITING = 32  # Beyond that, the user with the most connections loses their oldest.
_log = logging.getLogger(__name__)


def start(root: Path = Path("/")) -> None:
    """In a thread, so that no user can hold up a park or a wake."""
    path, listener = root / SOCKET, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        path.chmod(0o666)
        listener.listen(socket.SOMAXCONN)
        threading.Thread(target=_serve, args=(listener, root), name="users", daemon=True).start()
    except (OSError, RuntimeError) as error:  # Frozen gateways may be waiting for this agent.
        listener.close()
        _log.warning("`status` and `inhibit --for` will not reach the agent: %s", error)


@dataclass(frozen=True)
class _Caller:
    link: socket.socket
    uid: int
    deadline: float  # for its request, on the monotonic clock


def _serve(listener: socket.socket, root: Path) -> None:
    """It waits for all callers at once, and with none it sleeps until one comes."""
    waiting: list[_Caller] = []  # the oldest first
    while True:
        try:
            ready = _await_input(listener, waiting)
            for caller in list(waiting):
                if caller.link.fileno() in ready or caller.deadline <= time.monotonic():
                    waiting.remove(caller)
                    _finish(caller, root)
            if listener.fileno() in ready:
                waiting.append(_accept(listener))
        except OSError:  # The guest is short of memory or of descriptors.
            time.sleep(1)
        if len(waiting) > _MOST_WAITING:
            counts = Counter(each.uid for each in waiting)
            waiting.remove(surplus := max(waiting, key=lambda each: counts[each.uid]))
            _finish(surplus, root)


def _await_input(listener: socket.socket, waiting: list[_Caller]) -> set[int]:
    poll = select.poll()
    for each in (listener, *(caller.link for caller in waiting)):
        poll.register(each, select.POLLIN)
    milliseconds = max(0, waiting[0].deadline - time.monotonic()) * 1000 if waiting else None
    return {descriptor for descriptor, _ in poll.poll(milliseconds)}


def _accept(listener: socket.socket) -> _Caller:
    link = listener.accept()[0]
    link.setblocking(False)
    return _Caller(link, _uid_of(link), time.monotonic() + _REQUEST_SECONDS)


def _uid_of(link: socket.socket) -> int:
    _, uid, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return int(uid)


def _finish(caller: _Caller, root: Path) -> None:
    """A request and its answer are one packet each, so neither can be drawn out."""
    with caller.link as link, contextlib.suppress(OSError):  # The caller is silent, or has gone.
        link.send(codec.pack(answer(link.recv(_REQUEST_MAX_BYTES), caller.uid, root)))


def answer(packed: bytes, uid: int, root: Path) -> Answer:
    try:
        return Answer(tuple(_carry_out(codec.unpack(Request, packed), uid, root)))
    except SeamlessError as error:
        return Answer(refusal=printable(str(error)))
    except OSError as error:
        return Answer(refusal=f"the agent cannot keep its inhibitors in /run: {error.strerror}")


def _carry_out(request: Request, uid: int, root: Path) -> list[TimedInhibitor]:
    if inhibit := request.inhibit:
        if not 0 < inhibit.seconds <= LONGEST_SECONDS:
            raise Refused("an inhibitor lasts for up to a year")
        new = TimedInhibitor(uid, user_name(uid), reason(inhibit.why), time.time() + inhibit.seconds)
        timed_inhibitors.add(new, root)
        return [new]
    if end := request.end:
        if end.of_everyone and uid != 0:
            raise Refused("only root may end other users' inhibitors; leave out --all, or use sudo")
        return timed_inhibitors.end(None if end.of_everyone else uid, end.why and reason(end.why), root)
    return []
