"""Checks a server's OpenSSH certificate. paramiko takes the key out of one, and looks at nothing else."""

import base64
import contextlib
import time
from collections.abc import Collection
from dataclasses import dataclass

import paramiko
from paramiko.pkey import UnknownKeyType

SUFFIX = "-cert-v01@openssh.com"
_HOST = 2
_SIGNATURES = ("ssh-ed25519", "rsa-sha2-256", "rsa-sha2-512", *(f"ecdsa-sha2-nistp{bits}" for bits in (256, 384, 521)))


@dataclass(frozen=True)
class _Certificate:
    kind: int
    names: bytes
    valid_from: int
    valid_until: int
    critical_options: bytes
    authority: bytes
    signed: bytes
    signature: bytes


def _parse(blob: bytes) -> _Certificate:
    fields = paramiko.Message(blob)
    key_fields = 1 if fields.get_text().startswith("ssh-ed25519") else 2
    for _ in range(1 + key_fields):  # The nonce comes first.
        fields.get_string()
    _serial, kind, _name, names = fields.get_int64(), fields.get_int(), fields.get_string(), fields.get_string()
    valid = fields.get_int64(), fields.get_int64()
    critical_options, _extensions, _reserved, authority = (fields.get_string() for _ in range(4))
    return _Certificate(kind, names, *valid, critical_options, authority, fields.get_so_far(), fields.get_string())


def authority_of(blob: bytes) -> str:
    return base64.b64encode(_parse(blob).authority).decode()


def certificate_problem(blob: bytes, authorities: Collection[str], hostname: str) -> str:
    """Empty if one of the authorities, which are keys in base64, vouches for this host now."""
    shown = _parse(blob)
    if authority_of(blob) not in authorities:
        return "no @cert-authority in known_hosts has signed it"
    if (algorithm := paramiko.Message(shown.signature).get_text()) not in _SIGNATURES:
        return f"it is signed with {algorithm!r}, which is not accepted"
    signer = paramiko.PKey.from_type_string(paramiko.Message(shown.authority).get_text(), shown.authority)
    if not signer.verify_ssh_sig(shown.signed, paramiko.Message(shown.signature)):
        return "its signature is false"
    if shown.kind != _HOST or shown.critical_options:
        return "it is not a plain host certificate"
    if not shown.valid_from <= time.time() < shown.valid_until:
        return "it has expired, or is not valid yet"
    if hostname.encode() not in _strings(shown.names):
        return f"it does not name {hostname}"
    return ""


def certified_key(key_type: str, key_base64: str) -> str:
    """The key in a certificate, in base64. Anything else stays as it is."""
    if key_type.endswith(SUFFIX):
        with contextlib.suppress(ValueError, paramiko.SSHException, UnknownKeyType):
            return paramiko.PKey.from_type_string(
                key_type.removesuffix(SUFFIX), base64.b64decode(key_base64)
            ).get_base64()
    return key_base64


def _strings(packed: bytes) -> list[bytes]:
    fields, found = paramiko.Message(packed), []
    while fields.get_remainder():
        found.append(fields.get_string())
    return found
