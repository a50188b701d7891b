"""One OpenFlow 1.3 connection to a bridge's management socket.

It changes no controller setting, which would clear the bridge's flows, and opens no TCP port. It is no `Datapath`
either: ryu-manager tells every app of one, and of each message on it.
"""

from __future__ import annotations

import contextlib
import itertools
import socket
import struct
import time
from collections.abc import Iterator
from typing import Any

from ryu_apps.framework import ofp, parser

_ANSWER_SECONDS = 5
_HEADER = struct.Struct("!BBHI")
_VERSIONS = struct.Struct("!HHI")  # the element of a hello that lists them


class SwitchError(Exception):
    pass


def connect(bridge: str) -> socket.socket:
    """A bridge is named by the path of its management socket."""
    with contextlib.ExitStack() as on_failure:
        try:
            link = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            link.settimeout(_ANSWER_SECONDS)
            link.connect(bridge)
        except OSError as error:
            raise SwitchError(f"cannot connect to {bridge} ({error}); check that ovs-vswitchd is running") from error
        on_failure.pop_all()
    return link


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except socket.timeout:
        raise SwitchError(f"the switch did not answer within {_ANSWER_SECONDS} s") from None
    except OSError as error:
        raise SwitchError(f"the connection to the switch was lost ({error})") from error


class Switch:
    """For one thread at a time. The framework's messages take it in place of a datapath."""

    ofproto, ofproto_parser = ofp, parser

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._xids = itertools.count(1)
        self._unread = b""
        wanted = 1 << ofp.OFP_VERSION
        with _explained():
            link.settimeout(_ANSWER_SECONDS)
            self._send(ofp.OFPT_HELLO, 0, _VERSIONS.pack(ofp.OFPHET_VERSIONBITMAP, _VERSIONS.size, wanted))
            version, _, _, hello = self._receive(time.monotonic() + _ANSWER_SECONDS)
        element, _, versions = _VERSIONS.unpack_from(hello + bytes(_VERSIONS.size), _HEADER.size)
        if not (versions & wanted if element == ofp.OFPHET_VERSIONBITMAP else version >= ofp.OFP_VERSION):
            raise SwitchError("the bridge does not speak OpenFlow 1.3; add OpenFlow13 to its protocols")

    def ask(self, message: Any) -> list[Any]:
        """Send a message, and return its replies once it has taken effect."""
        # After one barrier, Open vSwitch's datapath may still be forwarding by the old flows.
        batch = [message, parser.OFPBarrierRequest(self), parser.OFPBarrierRequest(self)]
        for each in batch:
            each.set_xid(next(self._xids))
            each.serialize()
        replies: list[Any] = []
        deadline = time.monotonic() + _ANSWER_SECONDS
        with _explained():
            for each in batch:
                self._link.sendall(each.buf)
            while True:
                version, kind, xid, data = self._receive(deadline)
                if xid == batch[-1].xid:
                    return replies
                if xid == message.xid:
                    reply = parser.msg_parser(self, version, kind, len(data), xid, data)
                    if kind == ofp.OFPT_ERROR:
                        raise SwitchError(f"the switch refused {type(message).__name__} ({reply.type}/{reply.code})")
                    replies.append(reply)

    def idle(self, seconds: float) -> None:
        """Wait, but raise `SwitchError` as soon as the switch goes."""
        deadline = time.monotonic() + seconds
        with _explained(), contextlib.suppress(socket.timeout):
            while True:
                self._receive(deadline)

    def _send(self, kind: int, xid: int, body: bytes) -> None:
        self._link.sendall(_HEADER.pack(ofp.OFP_VERSION, kind, _HEADER.size + len(body), xid) + body)

    def _receive(self, deadline: float) -> tuple[int, int, int, bytes]:
        while True:
            self._fill(_HEADER.size, deadline)
            version, kind, length, xid = _HEADER.unpack_from(self._unread)
            if length < _HEADER.size:
                raise SwitchError(f"the switch sent a message with the impossible length {length}")
            self._fill(length, deadline)
            data, self._unread = self._unread[:length], self._unread[length:]
            if kind != ofp.OFPT_ECHO_REQUEST:
                return version, kind, xid, data
            self._send(ofp.OFPT_ECHO_REPLY, xid, data[_HEADER.size :])

    def _fill(self, size: int, deadline: float) -> None:
        while len(self._unread) < size:
            left = deadline - time.monotonic()
            if left <= 0:
                raise socket.timeout
            self._link.settimeout(left)
            part = self._link.recv(1 << 16)
            if not part:
                raise SwitchError("the switch closed the connection")
            self._unread += part
