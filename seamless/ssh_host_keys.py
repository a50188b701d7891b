"""Checks a server's key against `known_hosts`.

paramiko's own reader gives up at an `@cert-authority` or `@revoked` line, and knows no patterns.
"""

import base64
import hmac
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paramiko

from seamless.protocol.errors import Refused


@dataclass(frozen=True)
class _Entry:
    file: Path
    revoked: bool
    key_type: str
    key_base64: str


class KnownHosts(paramiko.MissingHostKeyPolicy):
    """The policy of a client that has loaded no keys itself, and so asks here about every server."""

    def __init__(self, name: str, files: Sequence[Path], ssh_command: str) -> None:
        self.verified = False
        self._name = name.lower()
        self._ssh_command = ssh_command
        self._entries = [entry for file in files for entry in _entries(file, self._name)]

    def transport(self, route: Any, /, **options: Any) -> paramiko.Transport:
        """A transport that asks first for the types of key that are on record."""
        transport = paramiko.Transport(route, **options)
        known = {entry.key_type for entry in self._entries if not entry.revoked}
        if "ssh-rsa" in known:
            known |= {"rsa-sha2-512", "rsa-sha2-256"}
        security = transport.get_security_options()
        security.key_types = sorted(security.key_types, key=lambda key_type: key_type not in known)
        return transport

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        same = [entry for entry in self._entries if entry.key_base64 == key.get_base64()]
        if revoked := next((entry for entry in same if entry.revoked), None):
            raise Refused(f"the host key of {self._name} is revoked in {revoked.file}; ask the host's operator")
        if same:
            self.verified = True
            return
        if other := next((entry for entry in self._entries if not entry.revoked), None):
            raise Refused(
                f"the host key of {self._name} has changed to {key.fingerprint}, so this may be another machine; if "
                f"its operator confirms the key, run `ssh-keygen -f {other.file} -R '{self._name}'` and then "
                f"`{self._ssh_command}`"
            )
        raise Refused(
            f"the host key of {self._name} ({key.fingerprint}) is not in known_hosts; run `{self._ssh_command}` once "
            "to check and accept it"
        )


def _entries(file: Path, name: str) -> Iterator[_Entry]:
    try:
        lines = file.read_text(errors="replace").splitlines()
    except OSError:
        return
    for words in map(str.split, lines):
        marker = words.pop(0) if words and words[0].startswith(("@", "#")) else None
        if marker in (None, "@revoked") and len(words) >= 3 and _matches(words[0], name):
            yield _Entry(file, marker == "@revoked", words[1], words[2])


def _matches(hosts: str, name: str) -> bool:
    if hosts.startswith("|1|"):
        try:
            salt, digest = map(base64.b64decode, hosts[3:].split("|"))
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), "sha1") == digest
    matching = [pattern for pattern in hosts.lower().split(",") if _wildcard(pattern.removeprefix("!"), name)]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _wildcard(pattern: str, name: str) -> bool:
    """Not fnmatch, for which the brackets of `[host]:port` are special."""
    return re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name) is not None
