"""Checks a server's key against `known_hosts`.

paramiko's own reader gives up at an `@cert-authority` or `@revoked` line, and knows no patterns.
"""

import base64
import hmac
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paramiko

from seamless.linux.programs import ProgramFailed, run
from seamless.protocol.errors import Refused
from seamless.ssh_certificates import SUFFIX, authority_of, certificate_problem, certified_key
from seamless.ssh_config import Options


@dataclass(frozen=True)
class _Entry:
    file: Path
    marker: str  # empty, `@revoked` or `@cert-authority`
    key_type: str
    key_base64: str


class KnownHosts(paramiko.MissingHostKeyPolicy):
    """The policy of a client that has loaded no keys itself, and so asks here about every server."""

    def __init__(self, options: Options, ssh_command: str) -> None:
        self.verified = False
        self._hostname = (options.host_key_alias or options.hostname).lower()
        is_plain = options.host_key_alias or options.port == 22
        self._name = self._hostname if is_plain else f"[{self._hostname}]:{options.port}"
        self._ssh_command, self._revocations = ssh_command, options.revoked_host_keys
        self._entries = [entry for file in options.known_hosts for entry in _entries(file, self._name)]
        # As in OpenSSH, an authority for a host is one for all its ports.
        self._entries += (
            each for file in options.known_hosts for each in _entries(file, self._hostname) if each.marker
        )
        revoked = {entry.key_base64 for entry in self._entries if entry.marker == "@revoked"}
        self._authorities = {entry.key_base64 for entry in self._entries if entry.marker == "@cert-authority"} - revoked

    def transport(self, route: Any, /, **options: Any) -> paramiko.Transport:
        """A transport that asks first for the types of key that are on record."""
        transport = paramiko.Transport(route, **options)
        known = {entry.key_type for entry in self._entries if not entry.marker}
        if "ssh-rsa" in known:
            known |= {"rsa-sha2-512", "rsa-sha2-256"}
        security = transport.get_security_options()
        plain = sorted(security.key_types, key=lambda key_type: key_type not in known)
        certified = [key_type + SUFFIX for key_type in plain if self._authorities]
        security.key_types = [*(each for each in plain if each in known), *certified, *plain]
        return transport

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        same = [entry for entry in self._entries if entry.key_base64 == key.get_base64()]
        if revoked := next((entry for entry in same if entry.marker == "@revoked"), None):
            raise Refused(f"the host key of {self._name} is revoked in {revoked.file}; ask the host's operator")
        if self._revocations and _is_revoked(key, self._revocations):
            raise Refused(f"the host key of {self._name} is revoked in {self._revocations}; ask the host's operator")
        if any(not entry.marker for entry in same):
            self.verified = True
            return
        if key.public_blob and self._authorities:
            if problem := certificate_problem(key.public_blob.key_blob, self._authorities, self._hostname):
                raise Refused(f"the host certificate of {self._name} is refused: {problem}; ask the host's operator")
            self.verified = True
            return
        if other := next((entry for entry in self._entries if not entry.marker), None):
            raise Refused(
                f"the host key of {self._name} has changed to {key.fingerprint}, so this may be another machine; if "
                f"its operator confirms the key, run `ssh-keygen -f {other.file} -R '{self._name}'` and then "
                f"`{self._ssh_command}`"
            )
        raise Refused(
            f"the host key of {self._name} ({key.fingerprint}) is not in known_hosts; run `{self._ssh_command}` once "
            "to check and accept it"
        )


def _is_revoked(key: paramiko.PKey, file: Path) -> bool:
    """`RevokedHostKeys` names a list of public keys, or OpenSSH's binary revocation list."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise Refused(f"cannot read {file}, which RevokedHostKeys names: {error.strerror}") from None
    blob = key.public_blob.key_blob if key.public_blob else key.asbytes()
    if not content.startswith(b"SSHKRL"):
        lines = map(str.split, content.decode(errors="replace").splitlines())
        own = {key.get_base64(), authority_of(blob) if key.public_blob else None}
        return any(certified_key(*words[:2]) in own for words in lines if len(words) > 1)
    try:
        with tempfile.NamedTemporaryFile(buffering=0) as shown:
            shown.write(paramiko.Message(blob).get_string() + b" " + base64.b64encode(blob))
            run("ssh-keygen", "-Qf", file, shown.name)
    except ProgramFailed as error:
        if "REVOKED" not in error.output:
            raise Refused(f"cannot check {file}, which RevokedHostKeys names: {error}") from None
        return True
    return False


def _entries(file: Path, name: str) -> Iterator[_Entry]:
    try:
        lines = file.read_text(errors="replace").splitlines()
    except OSError:
        return
    for words in map(str.split, lines):
        marker = words.pop(0) if words and words[0].startswith(("@", "#")) else ""
        if marker in ("", "@revoked", "@cert-authority") and len(words) >= 3 and _matches(words[0], name):
            yield _Entry(file, marker, words[1], certified_key(*words[1:3]) if marker == "@revoked" else words[2])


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
