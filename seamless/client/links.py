"""The two ways to a daemon: its socket, or `seamless api-proxy` at the far end of an SSH connection."""

import os
import socket
import threading
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Protocol

from seamless.protocol.api import DEFAULT_SOCKET
from seamless.protocol.errors import SeamlessError
from seamless.protocol.text import printable

if TYPE_CHECKING:
    import paramiko

    from seamless.ssh import Identity

_PROXY_COMMAND = "seamless api-proxy"
_TIMEOUT_SECONDS = 15


class Unreachable(SeamlessError):
    """The daemon could not be reached, or the connection to it broke."""

    kind = "unreachable"


class Stream(Protocol):
    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


class LocalLink:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = os.fspath(path or os.environ.get("SEAMLESS_SOCKET") or DEFAULT_SOCKET)

    def open(self) -> socket.socket:
        stream = socket.socket(socket.AF_UNIX)
        try:
            stream.connect(self._path)
        except OSError as error:
            stream.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise Unreachable(
                    f"no daemon is listening on {self._path}; start it with `systemctl start seamless` or "
                    '`seamless daemon`, or set SEAMLESS_SOCKET (for the lab: `eval "$(seamless lab env)"`)'
                ) from error
            raise Unreachable(
                f"cannot connect to {self._path}: {error.strerror or error}; check SEAMLESS_SOCKET, and that you may "
                "enter the socket's directory"
            ) from error
        return stream

    def explain_end(self, stream: Stream) -> str:
        return "the daemon hung up before it had finished; see its log, and `seamless status` once it is back"

    def close(self) -> None:
        """Nothing outlasts a call."""


class SshLink:
    """An SSH connection, made at the first call and again if it drops, with one channel for each call.

    sshd allows ten channels by default, so further calls at the same time get a further connection.
    """

    def __init__(self, target: str, identity: "Identity | None" = None, silence_seconds: float | None = None) -> None:
        self._target = target
        self._identity = identity
        self._silence_seconds = silence_seconds  # after which a call counts as broken
        self._lock = threading.Lock()
        self._sessions: list[paramiko.SSHClient] = []

    def open(self) -> "paramiko.Channel":
        import paramiko

        try:
            channel = self._open_channel()
            channel.settimeout(self._silence_seconds)
            channel.exec_command(_PROXY_COMMAND)
        except (paramiko.SSHException, OSError, EOFError) as error:
            raise Unreachable(
                f"cannot run `{_PROXY_COMMAND}` on {self._target}: {error}; check that your account may run commands"
            ) from error
        return channel

    def explain_end(self, stream: Stream) -> str:
        import paramiko

        complaint = ""
        if isinstance(stream, paramiko.Channel):
            stream.settimeout(2)
            with suppress(OSError):
                complaint = printable(stream.recv_stderr(2048).decode(errors="replace").strip())
        if complaint:
            return (
                f"`{_PROXY_COMMAND}` failed on {self._target}: {complaint}; "
                "`seamless` must be on the PATH of SSH commands there"
            )
        return f"the connection to the daemon on {self._target} ended early; see `seamless status` once it is back"

    def close(self) -> None:
        with self._lock:
            while self._sessions:
                self._sessions.pop().close()

    def _open_channel(self) -> "paramiko.Channel":
        import paramiko

        from seamless.ssh import connect

        with self._lock:  # Also because paramiko gives a refusal's reason to whichever thread asks first.
            for session in list(self._sessions):
                if (transport := session.get_transport()) and transport.is_active():
                    with suppress(paramiko.ChannelException):
                        return transport.open_session(timeout=_TIMEOUT_SECONDS)
                else:
                    self._sessions.remove(session)
                    session.close()
            with ExitStack() as unless_kept:
                try:
                    session = unless_kept.enter_context(connect(self._target, self._identity))
                except SeamlessError as error:
                    raise Unreachable(str(error)) from error
                if not (transport := session.get_transport()):
                    raise EOFError("it hung up")
                channel = transport.open_session(timeout=_TIMEOUT_SECONDS)
                self._sessions.append(session)
                unless_kept.pop_all()
                return channel
