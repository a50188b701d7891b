"""The local channel between the daemon and the app under ryu-manager.

A connection carries one request and one reply, each a JSON object in one packet. With the request comes a new
connection to the bridge. So the app needs no state, and the daemon can cut off an app that it has given up on: a
ryu-manager that stalls cannot divert a VM later, when that VM has been released.
"""

from __future__ import annotations

import array
import contextlib
import json
import logging
import os
import socket
import stat
import struct
import time
from collections.abc import Callable
from typing import Any

from ryu_apps import rules
from ryu_apps.rules import Diversion
from ryu_apps.switch import SwitchError

VERSION = 1
MOST_BYTES = 4096
ANSWER_SECONDS = 6.0  # Longer than the app waits for a switch, so that a silent switch gets the blame.
_ACTIONS = ("check", *rules.CHANGES)
_PORTS = ("vm_port", "outer_port", "inner_port")
_HIGHEST_PORT = 0xFFFF_FF00  # Those above are OpenFlow's reserved ports, such as FLOOD.
_CREDENTIALS = struct.Struct("iII")

Perform = Callable[[socket.socket, str, Diversion], str]
log = logging.getLogger(__name__)


class ChannelError(Exception):
    pass


def call(path: str, bridge: socket.socket, action: str, ports: Diversion) -> str:
    """Have the app at `path` perform an action on `bridge`, which is of no further use afterwards."""
    numbers = {name: getattr(ports, name) for name in _PORTS}
    request = _encode(action=action, announcement=ports.announcement.hex(), **numbers)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.settimeout(ANSWER_SECONDS)
            link.connect(path)
            _check_peer(link)
            socket.send_fds(link, [request], [bridge.fileno()])
            reply = _decode(link.recv(MOST_BYTES + 1))
        if "switch_error" in reply:
            raise SwitchError(str(reply["switch_error"]))
        if not isinstance(reply.get("answer"), str):
            raise ChannelError(reply.get("error", "the reply has no answer"))
        return str(reply["answer"])
    except socket.timeout:
        raise ChannelError(f"the OpenFlow app at {path} did not answer within {ANSWER_SECONDS:g} s") from None
    except OSError as error:
        raise ChannelError(f"the OpenFlow app at {path} cannot be reached: {error.strerror or error}") from error
    except ChannelError as error:
        raise ChannelError(f"the OpenFlow app at {path} cannot be used: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            bridge.shutdown(socket.SHUT_RDWR)


def listen(path: str) -> socket.socket:
    if not os.path.isabs(path):
        raise ChannelError(f"cannot listen on {path!r}: the path must be absolute")
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        _remove_stale(path)
        listener.bind(path)
        os.chmod(path, 0o600)  # Nobody can connect before `listen`.
        listener.listen(128)
    except (OSError, ChannelError) as error:
        listener.close()
        raise ChannelError(f"cannot listen on {path}: {error}") from error
    return listener


def serve(listener: socket.socket, perform: Perform, spawn: Callable[..., object]) -> None:
    """Answer until the listener is closed. `spawn(function, *arguments)` starts a thread."""
    while listener.fileno() >= 0:
        try:
            link, _ = listener.accept()
        except OSError as error:  # Another app may have used up the descriptors.
            log.warning("cannot accept a connection: %s", error)
            time.sleep(0.25)
        else:
            spawn(_answer, link, perform)


def _remove_stale(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise ChannelError("it exists and is not a socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.settimeout(1)
        with contextlib.suppress(ConnectionRefusedError):
            probe.connect(path)
            raise ChannelError("another process listens there")
    os.unlink(path)


def _answer(link: socket.socket, perform: Perform) -> None:
    with link, contextlib.ExitStack() as opened:
        try:
            link.settimeout(ANSWER_SECONDS)
            data, descriptors = _receive(link, opened)
            _check_peer(link)
            action, ports = _parse(_decode(data))
            if len(descriptors) != 1 or not stat.S_ISSOCK(os.fstat(descriptors[0]).st_mode):
                raise ChannelError("a request must come with one connection to the bridge")
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, os.dup(descriptors[0])) as bridge:
                reply = _encode(answer=perform(bridge, action, ports))
            log.debug("%s port %d", action, ports.vm_port)
        except SwitchError as error:
            reply = _encode(switch_error=_brief(error))
        except Exception as error:
            log.warning("a request failed: %s", error, exc_info=not isinstance(error, (ChannelError, OSError)))
            reply = _encode(error=_brief(error))
        with contextlib.suppress(OSError):
            link.send(reply)


def _receive(link: socket.socket, opened: contextlib.ExitStack) -> tuple[bytes, list[int]]:
    link.recv(1, socket.MSG_PEEK)  # eventlet's `recvmsg` does not wait.
    descriptors = array.array("i")
    room = socket.CMSG_SPACE(2 * descriptors.itemsize)
    data, extras, _, _ = link.recvmsg(MOST_BYTES + 1, room, socket.MSG_CMSG_CLOEXEC)
    for level, kind, extra in extras:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            descriptors.frombytes(extra)
    for descriptor in descriptors:
        opened.callback(os.close, descriptor)
    return data, list(descriptors)


def _check_peer(link: socket.socket) -> None:
    _, user, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user not in (0, os.geteuid()):
        raise ChannelError(f"the other end runs as user {user}, not as root")


def _brief(error: Exception) -> str:
    return (str(error) or type(error).__name__)[:300]


def _encode(**fields: object) -> bytes:
    return json.dumps({"version": VERSION, **fields}).encode()


def _decode(data: bytes) -> dict[str, Any]:
    if not data:
        raise ChannelError("the connection closed without a message")
    if len(data) > MOST_BYTES:
        raise ChannelError(f"the message is longer than {MOST_BYTES} bytes")
    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ChannelError("the message is not a JSON object")
    if message.get("version") != VERSION:
        raise ChannelError(
            f"the message has version {message.get('version')!r:.20}, not {VERSION}; "
            "the daemon and ryu_apps must be of the same release"
        )
    return message


def _parse(request: dict[str, Any]) -> tuple[str, Diversion]:
    if request.get("action") not in _ACTIONS:
        raise ChannelError(f"action must be one of {', '.join(_ACTIONS)}")
    for name in _PORTS:
        if type(request.get(name)) is not int or not 0 <= request[name] <= _HIGHEST_PORT:
            raise ChannelError(f"{name} must be a port number from 0 to {_HIGHEST_PORT}")
    try:
        announcement = bytes.fromhex(request["announcement"])
    except (KeyError, TypeError, ValueError):
        raise ChannelError("announcement must be a frame in hexadecimal") from None
    return request["action"], Diversion(request["vm_port"], request["outer_port"], request["inner_port"], announcement)
