"""Running scripts in a guest as root, over SSH or through qemu-guest-agent, and finding its SSH address."""

import base64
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
_PIECE_BYTES, _STAGED = 24 << 10, "/run/seamless-agent.input"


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
    return _result(output, status)


def run_through_qemu_agent(vm: Definition, script: str, stdin: bytes = b"", timeout_seconds: float = 600) -> str:
    """Likewise. The input goes ahead in pieces, as a request of some 400 KB never reaches the agent whole."""
    if not stdin:
        return _execute(vm, script, b"", timeout_seconds)
    for start in range(0, len(stdin), _PIECE_BYTES):
        piece = stdin[start : start + _PIECE_BYTES]
        _execute(vm, f"umask 077; cat {'>>' if start else '>'} {_STAGED}", piece, timeout_seconds)
    return _execute(vm, f"exec < {_STAGED}; rm {_STAGED}\n{script}", b"", timeout_seconds)


def _execute(vm: Definition, script: str, stdin: bytes, timeout_seconds: float) -> str:
    command = {"path": "/bin/sh", "arg": ["-c", f"exec 2>&1\n{_PATH}{script}"], "capture-output": True}
    deadline = time.monotonic() + timeout_seconds
    try:
        given = {"input-data": base64.b64encode(stdin).decode()} if stdin else {}
        pid = vm.ask_qemu_agent("guest-exec", **command, **given)["pid"]
        while not (outcome := vm.ask_qemu_agent("guest-exec-status", pid=pid))["exited"]:
            if time.monotonic() > deadline:
                raise SeamlessError(f"it did not finish within {timeout_seconds:g} s")
            time.sleep(0.2)
        output, status = base64.b64decode(outcome.get("out-data", "")), int(outcome.get("exitcode", 1))
    except (SeamlessError, KeyError, TypeError, ValueError) as error:
        raise ScriptFailed(printable(str(error))[:400]) from None
    return _result(output[-_KEPT_BYTES:], status)


def _result(output: bytes, status: int) -> str:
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
