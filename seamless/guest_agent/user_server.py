"""The agent's answers to the guest's users. The kernel says who is asking.

A directory that all may write to would do without this, but would let any user fill /run, which a park needs.
"""

from __future__ import annotations

import contextlib
import logging
import socket
import struct
import threading
import time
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
_log = logging.getLogger(__name__)


def start(root: Path = Path("/")) -> None:
    """In a thread, so that no user can hold up a park or a wake."""
    path, listener = root / SOCKET, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        path.chmod(0o666)
        listener.listen()
        threading.Thread(target=_serve, args=(listener, root), name="users", daemon=True).start()
    except (OSError, RuntimeError) as error:  # Frozen gateways may be waiting for this agent.
        listener.close()
        _log.warning("`status` and `inhibit --for` will not reach the agent: %s", error)


def _serve(listener: socket.socket, root: Path) -> None:
    while True:
        try:
            link = listener.accept()[0]
        except OSError:  # The guest is short of memory or of descriptors.
            time.sleep(1)
            continue
        with link, contextlib.suppress(OSError):  # The caller is silent, or has gone.
            link.settimeout(_REQUEST_SECONDS)
            _, uid, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
            link.send(codec.pack(answer(link.recv(_REQUEST_MAX_BYTES), uid, root)))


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
