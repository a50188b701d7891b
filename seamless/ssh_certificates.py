"""Checks a server's OpenSSH certificate. paramiko takes the key out of one, and looks at nothing else."""

import base64
import time
from collections.abc import Collection

import paramiko

SUFFIX = "-cert-v01@openssh.com"
_HOST = 2


def certificate_problem(blob: bytes, authorities: Collection[str], hostname: str) -> str:
    """Empty if one of the authorities, which are keys in base64, vouches for this host now."""
    fields = paramiko.Message(blob)
    key_fields = 1 if fields.get_text().startswith("ssh-ed25519") else 2
    for _ in range(1 + key_fields):  # The nonce comes first.
        fields.get_string()
    _serial, kind, _name, names = fields.get_int64(), fields.get_int(), fields.get_string(), fields.get_string()
    valid_from, valid_until = fields.get_int64(), fields.get_int64()
    critical_options, _extensions, _reserved, authority = (fields.get_string() for _ in range(4))
    signed, signature = fields.get_so_far(), fields.get_string()
    if base64.b64encode(authority).decode() not in authorities:
        return "no @cert-authority in known_hosts has signed it"
    signer = paramiko.PKey.from_type_string(paramiko.Message(authority).get_text(), authority)
    if not signer.verify_ssh_sig(signed, paramiko.Message(signature)):
        return "its signature is false"
    if kind != _HOST or critical_options:
        return "it is not a plain host certificate"
    if not valid_from <= time.time() < valid_until:
        return "it has expired, or is not valid yet"
    if hostname.encode() not in _strings(names):
        return f"it does not name {hostname}"
    return ""


def _strings(packed: bytes) -> list[bytes]:
    fields, found = paramiko.Message(packed), []
    while fields.get_remainder():
        found.append(fields.get_string())
    return found
