"""The controller's certificate authority."""

import os
from pathlib import Path

import pytest

from seamless.linux.programs import ProgramFailed, run

SIGN = Path(__file__).parents[2] / "ansible/roles/seamless/files/sign.sh"
NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")


def request(folder):
    return run("openssl", "req", "-new", *NEW_KEY, "-keyout", folder / "own.key", "-subj", "/CN=kvm1")


def sign(folder, asked, **changes):
    settings = {
        "CA": folder / "ca.crt",
        "CA_KEY": folder / "ca.key",
        "OWN_CA": "yes",
        "CERTIFICATE": folder / "hosts/kvm1.crt",
        "NAMES": "DNS:kvm1.example",
        "USAGE": "clientAuth",
        "DRY": "no",
    }
    return run("sh", SIGN, stdin=asked.encode(), env={**os.environ, **settings, **changes})


def verifies(certificate, authority):
    return "OK" in run("openssl", "verify", "-x509_strict", "-CAfile", authority, stdin=certificate.encode())


def test_a_certificate_is_kept_until_its_key_or_names_change(tmp_path):
    asked = request(tmp_path)
    first = sign(tmp_path, asked)
    assert verifies(first, tmp_path / "ca.crt")
    assert (tmp_path / "ca.key").stat().st_mode & 0o077 == 0
    assert sign(tmp_path, asked) == sign(tmp_path, asked, DRY="yes") == first
    renamed = sign(tmp_path, asked, NAMES="IP:192.0.2.11")
    assert renamed != first
    assert sign(tmp_path, request(tmp_path), NAMES="IP:192.0.2.11") != renamed


def test_a_dry_run_writes_nothing(tmp_path):
    assert sign(tmp_path, request(tmp_path), DRY="yes") == ""
    assert [path.name for path in tmp_path.iterdir()] == ["own.key"]


def test_the_operators_authority_takes_over(tmp_path):
    asked, theirs = request(tmp_path), {"CA": tmp_path / "their.crt", "CA_KEY": tmp_path / "their.key", "OWN_CA": "no"}
    sign(tmp_path, asked)
    with pytest.raises(ProgramFailed, match=r"cannot read the CA's certificate '.*their\.crt'"):
        sign(tmp_path, asked, **theirs)
    usage = ("-addext", "keyUsage=critical,keyCertSign", "-subj", "/CN=theirs")
    run("openssl", "req", "-x509", *NEW_KEY, *usage, "-keyout", theirs["CA_KEY"], "-out", theirs["CA"])
    assert verifies(sign(tmp_path, asked, **theirs), theirs["CA"])
