"""SSH connections through paramiko that go by the user's `~/.ssh/config`, `known_hosts` and agent."""

import getpass
import logging
import shlex
import socket
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import paramiko

from seamless.protocol.errors import Refused, SeamlessError
from seamless.ssh_config import Options, options_for
from seamless.ssh_host_keys import KnownHosts

__all__ = ["Identity", "connect"]

_TIMEOUT_SECONDS = 15
_KEEPALIVE_SECONDS = 30
_MAX_JUMPS = 8

# Without a handler, Python prints the tracebacks that paramiko logs for errors that it also raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Identity:
    """A service's own key and verified host keys. With one, nothing in `~/.ssh` and no agent is used."""

    key: Path
    known_hosts: Path


@dataclass(frozen=True)
class _Destination:
    alias: str  # as the user wrote it
    options: Options
    ssh_command: str  # with which OpenSSH would log in
    personal: bool = True  # whether the user's agent is tried too


class _Session(paramiko.SSHClient):
    """A client that closes its jump hosts or proxy command with itself."""

    def __init__(self) -> None:
        super().__init__()
        self.route = ExitStack()

    def close(self) -> None:
        super().close()
        self.route.close()


def connect(target: str, identity: Identity | None = None) -> paramiko.SSHClient:
    """Log in to `[ssh://][user@]host[:port]` with a key. The caller closes the client. Raises `SeamlessError`."""
    return _connect(_resolve_as(identity, target) if identity else _resolve(target), None, _MAX_JUMPS)


def _connect(to: _Destination, through: str | None, jumps_left: int) -> _Session:
    session = _Session()
    try:
        _log_in(session, to, through or to.options.proxy_jump, jumps_left)
    except BaseException:
        session.close()
        raise
    return session


def _log_in(session: _Session, to: _Destination, jumps: str | None, jumps_left: int) -> None:
    known_hosts = KnownHosts(to.options, to.ssh_command)
    session.set_missing_host_key_policy(known_hosts)
    try:
        session.connect(
            to.options.hostname,
            to.options.port,
            username=to.options.user,
            key_filename=list(to.options.identity_files),  # type: ignore[arg-type]  # paramiko takes a list too
            sock=_open_route(session.route, to, jumps, jumps_left),
            timeout=_TIMEOUT_SECONDS,
            allow_agent=to.personal,
            look_for_keys=False,
            transport_factory=known_hosts.transport,
        )
    except (paramiko.SSHException, OSError, EOFError, ValueError) as error:
        transport = session.get_transport()
        if known_hosts.verified and transport is not None and not transport.is_authenticated():
            fix = (
                "load yours with `ssh-add`, or name it as IdentityFile in ~/.ssh/config"
                if to.personal
                else f"add the public half of {to.options.identity_files[0]} to that account's authorized_keys"
            )
            raise Refused(
                f"{to.alias} accepted no SSH key for {to.options.user}; {fix}, and check with `{to.ssh_command}`"
            ) from error
        raise SeamlessError(
            f"cannot reach {to.alias} over SSH: {str(error) or 'it hung up'}; check that `{to.ssh_command}` works"
        ) from error
    _transport(session).set_keepalive(_KEEPALIVE_SECONDS)


def _transport(session: _Session) -> paramiko.Transport:
    transport = session.get_transport()
    assert transport is not None
    return transport


def _open_route(
    route: ExitStack, to: _Destination, jumps: str | None, jumps_left: int
) -> socket.socket | paramiko.Channel:
    if jumps:
        if jumps_left == 0:
            raise Refused(f"the ProxyJump settings for {to.alias} form a loop; correct ~/.ssh/config")
        earlier, _, last = jumps.rpartition(",")
        jump = _connect(_resolve(last.strip()), earlier or None, jumps_left - 1)
        route.callback(jump.close)
        return _transport(jump).open_channel(
            "direct-tcpip", (to.options.hostname, to.options.port), ("", 0), timeout=_TIMEOUT_SECONDS
        )
    if to.options.proxy_command:
        # paramiko's own ProxyCommand uses no shell, unlike OpenSSH, and spins when the command has ended.
        ours, theirs = socket.socketpair()
        route.enter_context(ours)
        with theirs:
            end = theirs.fileno()
            proxy = subprocess.Popen(f"exec {to.options.proxy_command}", shell=True, stdin=end, stdout=end)
        route.callback(proxy.wait)
        route.callback(proxy.kill)
        return ours
    return route.enter_context(socket.create_connection((to.options.hostname, to.options.port), _TIMEOUT_SECONDS))


def _parse_target(target: str) -> tuple[str | None, str, int | None]:
    with suppress(ValueError):
        url = urlsplit(target if "://" in target else f"ssh://{target}")
        user = unquote(url.username) if url.username else None
        # The names may reach a ProxyCommand's shell.
        plain = all(shlex.quote(name) == name and name[0] != "-" for name in (user, url.hostname) if name)
        if url.scheme == "ssh" and url.hostname and plain and url.password is None and url.path in ("", "/"):
            # urlsplit lowers the case of the host, which `Host` patterns are sensitive to.
            return user, url.netloc.rpartition("@")[2].removeprefix("[")[: len(url.hostname)], url.port
    raise Refused(f"{target!r} is not an SSH address; write ssh://user@host or ssh://user@host:port")


def _resolve_as(identity: Identity, target: str) -> _Destination:
    user, hostname, port = _parse_target(target)
    options = Options(hostname, port or 22, user or getpass.getuser(), (str(identity.key),), (identity.known_hosts,))
    if not identity.key.is_file():
        raise Refused(f"there is no SSH key {identity.key}; make one with `ssh-keygen -t ed25519 -f {identity.key}`")
    ssh_command = f"ssh -i {identity.key} -o UserKnownHostsFile={identity.known_hosts} -p {options.port}"
    return _Destination(hostname, options, f"{ssh_command} {options.user}@{hostname}", personal=False)


def _resolve(target: str) -> _Destination:
    user, alias, port = _parse_target(target)
    options = options_for(alias, user, port)
    ssh_command = "ssh" if options.port == 22 else f"ssh -p {options.port}"
    return _Destination(alias, options, f"{ssh_command} {options.user}@{alias}")
