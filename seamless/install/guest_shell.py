"""Finding a guest's SSH address, and running scripts there as root."""

import contextlib
import re
import shlex
import socket
import time

import paramiko

from seamless.hypervisor.direct import Definition
from seamless.protocol.errors import Refused, SeamlessError
from seamless.protocol.text import printable
from seamless.ssh_config import options_for

_AS_ROOT = '[ "$(id -u)" = 0 ] && exec sh -c "$1"; exec sudo -n sh -c "$1"'
_PATH = 'export PATH="$PATH:/usr/local/sbin:/usr/sbin:/sbin"\n'
_KEPT_BYTES = 1 << 16


class ScriptFailed(SeamlessError):
    """The text is the end of the script's output."""


def run_as_root(session: paramiko.SSHClient, script: str, stdin: bytes = b"", timeout_seconds: float = 600) -> str:
    """Return the end of the script's output, standard error included."""
    deadline = time.monotonic() + timeout_seconds
    transport = session.get_transport()
    output = b""
    try:
        if transport is None:
            raise EOFError
        with transport.open_session(timeout=timeout_seconds) as channel:
            channel.set_combine_stderr(True)
            channel.settimeout(timeout_seconds)
            channel.exec_command(shlex.join(["sh", "-c", _AS_ROOT, "sh", _PATH + script]))
            with contextlib.suppress(OSError):  # A script that ended early has said why.
                channel.sendall(stdin)
                channel.shutdown_write()
            while part := channel.recv(_KEPT_BYTES):
                output = (output + part)[-_KEPT_BYTES:]
                if time.monotonic() > deadline:
                    raise TimeoutError
            if not channel.status_event.wait(max(1, deadline - time.monotonic())):
                raise TimeoutError
            status = channel.recv_exit_status()
    except TimeoutError:
        raise ScriptFailed(f"it did not finish within {timeout_seconds:g} s") from None
    except (paramiko.SSHException, OSError, EOFError) as error:
        raise ScriptFailed(f"the SSH connection broke ({printable(str(error)) or 'closed'})") from None
    text = output.decode(errors="replace")
    if status:
        raise ScriptFailed(printable(" ".join(text.strip().splitlines()[-3:])[-400:]) or f"exit status {status}")
    return text


def default_target(vm: Definition) -> str:
    name = vm.name
    if _in_ssh_config(name) or _resolves(name):
        return name
    if address := vm.address():
        return address
    raise Refused(f"the name {name} does not resolve, and libvirt knows no address of it; add `--ssh user@address`")


def _in_ssh_config(name: str) -> bool:
    if not re.fullmatch(r"\w[\w.-]*", name):  # OpenSSH would refuse it.
        return False
    options = options_for(name)
    return bool(options.hostname != name.lower() or options.proxy_jump or options.proxy_command)


def _resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, 22))
    except (OSError, UnicodeError):
        return False
