"""The agent's one file, and the scripts that install it, against a directory that stands for the guest."""

import ast
import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from seamless.guest_agent import login_notice
from seamless.install.agent_bundle import build_agent, install_script, uninstall_script, unit_text
from seamless.protocol.release import VERSION

SYSTEMCTL = """#!/bin/sh
echo "$1" >> "$GUEST/../calls"
wants=$GUEST/etc/systemd/system/multi-user.target.wants
case $1 in
    enable) mkdir -p "$wants" && ln -s ../seamless-agent.service "$wants/" ;;
    restart) [ ! -e "$GUEST/../broken" ] && mkdir -p "$GUEST/run/seamless-agent" && : > "$GUEST/../active" ;;
    is-active) [ -e "$GUEST/../active" ] ;;
esac
"""


class Guest:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.root = directory / "a guest"
        self.agent = self.root / "usr/local/sbin/seamless-agent"
        (self.root / "run/systemd/system").mkdir(parents=True)
        (self.root / "usr/bin").mkdir(parents=True)
        (directory / "systemctl").write_text(SYSTEMCTL)
        (directory / "systemctl").chmod(0o755)

    def run(self, script: str, stdin: bytes = b"") -> tuple[int, str, list[str]]:
        """The exit status, the output and the verbs that systemctl was given."""
        calls = self.directory / "calls"
        calls.write_text("")
        environment = {"PATH": f"{self.directory}:{os.environ['PATH']}", "GUEST": str(self.root)}
        done = subprocess.run(["sh", "-c", script], input=stdin, capture_output=True, env=environment)
        return done.returncode, done.stdout.decode().strip(), calls.read_text().split()

    def install(self, bundle: bytes) -> tuple[int, str, list[str]]:
        return self.run(install_script(str(self.root)), bundle)

    def files(self) -> set[str]:
        return {str(path.relative_to(self.root)) for path in self.root.rglob("*") if not path.is_dir()}


@pytest.fixture
def guest(tmp_path: Path) -> Guest:
    return Guest(tmp_path)


@pytest.fixture(scope="module")
def bundle() -> bytes:
    return build_agent()


def sources(bundle: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_bundle_runs_without_site_packages(bundle: bytes, tmp_path: Path) -> None:
    (tmp_path / "agent").write_bytes(bundle)
    output = subprocess.check_output([sys.executable, "-I", "-S", tmp_path / "agent", "--version"], text=True)
    assert output == f"seamless-agent {VERSION}\n"
    assert bundle.startswith(b"#!/usr/bin/python3\n")


def test_the_bundle_is_reproducible(bundle: bytes) -> None:
    assert build_agent() == bundle
    assert {member.date_time for member in zipfile.ZipFile(io.BytesIO(bundle)).infolist()} == {(1980, 1, 1, 0, 0, 0)}


def test_every_file_is_python_3_9_and_imports_only_the_standard_library_or_the_bundle(bundle: bytes) -> None:
    files = sources(bundle)
    own = {name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in files}
    for name, source in files.items():
        for node in ast.walk(ast.parse(source, name, feature_version=(3, 9))):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
            for module in modules:
                assert module in own or module.partition(".")[0] in sys.stdlib_module_names, f"{name}: {module}"


def test_installing_again_changes_nothing(guest: Guest, bundle: bytes) -> None:
    assert guest.install(bundle) == (0, "installed", ["enable", "daemon-reload", "restart"])
    assert guest.agent.read_bytes() == (guest.root / "usr/local/bin/seamless-agent").read_bytes() == bundle
    assert (guest.root / "etc/systemd/system/seamless-agent.service").read_text() == unit_text("seamless-agent.service")
    files = guest.files()
    assert guest.install(bundle) == (0, "unchanged", ["is-active"])
    assert guest.files() == files


def test_cron_finds_the_agent_and_the_packages_own_is_left(guest: Guest, bundle: bytes) -> None:
    guest.install(bundle)
    for_cron = guest.root / "usr/bin/seamless-agent"
    assert for_cron.read_bytes() == bundle
    for_cron.unlink()
    for_cron.write_text("the package's")
    guest.install(bundle)
    guest.run(uninstall_script(str(guest.root)))
    assert for_cron.read_text() == "the package's"


def test_a_new_agent_is_restarted_without_a_reload(guest: Guest, bundle: bytes) -> None:
    guest.install(bundle)
    guest.agent.write_bytes(b"an older agent")
    assert guest.install(bundle) == (0, "installed", ["restart"])


def test_a_stopped_agent_is_started(guest: Guest, bundle: bytes) -> None:
    guest.install(bundle)
    (guest.directory / "active").unlink()
    assert guest.install(bundle) == (0, "installed", ["is-active", "restart"])


def test_a_truncated_bundle_leaves_the_old_agent(guest: Guest, bundle: bytes) -> None:
    guest.install(bundle)
    files = guest.files()
    for length in (0, 19, len(bundle) // 2):
        assert guest.install(bundle[:length]) == (1, "", [])
        assert (guest.agent.read_bytes(), guest.files()) == (bundle, files)


def test_an_interrupted_upgrade_is_finished_by_the_next_run(guest: Guest, bundle: bytes) -> None:
    guest.install(bundle)
    guest.agent.write_bytes(b"an older agent")
    (guest.directory / "broken").touch()
    assert guest.install(bundle)[0] == 1
    (guest.directory / "broken").unlink()
    assert guest.install(bundle) == (0, "installed", ["restart"])


def test_an_image_that_is_not_booted_is_only_enabled(guest: Guest, bundle: bytes) -> None:
    (guest.root / "run/systemd/system").rmdir()
    assert guest.install(bundle) == (0, "installed", ["enable"])


def test_uninstalling_leaves_nothing_and_can_be_repeated(guest: Guest, bundle: bytes) -> None:
    guest.install(bundle)
    login_notice.post(guest.root)
    script = uninstall_script(str(guest.root))
    assert guest.run(script) == (0, "", ["stop", "daemon-reload", "reset-failed"])
    assert guest.files() == set()
    assert list(guest.root.rglob("*seamless*")) == []
    assert guest.run(script)[0] == 0
