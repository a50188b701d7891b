"""`seamless doctor`, `agent` and `install-service` as commands, with a stand-in for the daemon."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner, Result

from seamless.cli import agent, doctor, install_service
from seamless.cli.main import app
from seamless.client import Finding, UnknownVm, Unreachable, VmStatus
from seamless.doctor import host
from seamless.install import enrolment, host_units


class Daemon:
    def __init__(self) -> None:
        self.runs = True
        self.log: list[str] = []

    def names(self) -> list[str]:
        if not self.runs:
            raise Unreachable("no daemon is listening; start it")
        return ["web"]

    def status(self, vm: str) -> VmStatus:
        if vm not in self.names():
            raise UnknownVm.named(vm)
        return VmStatus(vm, "parked")

    def statuses(self) -> list[VmStatus]:
        return [self.status("web"), VmStatus("off", "stopped")]

    def examine(self, vm: str) -> list[Finding]:
        return [Finding("agent", "warning", f"{self.status(vm).name} runs \x1b[2J", "upgrade it")]

    def wake(self, vm: str) -> None:
        self.log.append(f"wake {vm}")

    @contextmanager
    def keep_awake(self, vm: str, _reason: str) -> Iterator[None]:
        self.wake(vm)
        yield
        self.log.append("release")


@pytest.fixture
def daemon(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Daemon:
    daemon = Daemon()
    (tmp_path / "seamless.toml").write_text('[daemon]\nlibvirt_uri = "test:///default"\n')
    monkeypatch.setenv("SEAMLESS_CONFIG", str(tmp_path / "seamless.toml"))
    monkeypatch.setenv("SEAMLESS_SOCKET", str(tmp_path / "api.sock"))
    monkeypatch.delenv("LIBVIRT_DEFAULT_URI", raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(host, "check_host", lambda _config: [Finding("swap", "problem", "none", "add some")])
    for command in (agent, doctor, install_service):
        monkeypatch.setattr(command, "client", lambda: daemon)
    return daemon


def seamless(*words: str) -> Result:
    return CliRunner().invoke(app, words)


def levels(result: Result) -> dict[str, str]:
    return {each["check"]: each["level"] for each in json.loads(result.stdout)}


def test_root_gets_the_host_s_checks_and_the_vm_s(daemon: Daemon) -> None:
    result = seamless("doctor", "web", "--json")
    assert levels(result) == {"configuration": "ok", "swap": "problem", "daemon": "ok", "agent": "warning"}
    assert result.exit_code == 1
    text = seamless("doctor", "web").stdout
    assert "fix: add some" in text and r"runs \x1b[2J" in text


def test_tenants_get_no_false_alarms(daemon: Daemon, monkeypatch: pytest.MonkeyPatch) -> None:
    remote = seamless("--host", "ssh://ann@host.invalid", "doctor", "web", "--json")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    for result in (remote, seamless("doctor", "web", "--json")):
        assert (levels(result), result.exit_code) == ({"daemon": "ok", "agent": "warning"}, 0)
    assert levels(seamless("doctor", "other", "--json"))["VM"] == "problem"


def test_a_bad_configuration_and_a_missing_daemon_are_findings(daemon: Daemon, tmp_path: Path) -> None:
    daemon.runs = False
    result = seamless("doctor", "--config", str(tmp_path / "absent.toml"), "--json")
    assert (levels(result), result.exit_code) == ({"configuration": "problem", "daemon": "problem"}, 1)


@pytest.mark.parametrize("runs", [True, False])
def test_uninstall_keeps_the_vm_awake_if_it_can(daemon: Daemon, monkeypatch: pytest.MonkeyPatch, runs: bool) -> None:
    daemon.runs = runs
    monkeypatch.setattr(enrolment, "uninstall", lambda uri, *_rest: daemon.log.append(uri) or ())
    assert seamless("agent", "uninstall", "web").exit_code == 0
    assert daemon.log == (["wake web", "test:///default", "release"] if runs else ["test:///default"])


def test_install_says_when_a_restart_is_needed(daemon: Daemon, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(enrolment, "install", lambda *_: enrolment.Enrolment("web", True, True, True, ("restart it",)))
    assert "warning: restart it" in seamless("agent", "install", "web").stderr
    assert json.loads(seamless("agent", "install", "web", "--json").stdout)["restart_needed"] is True


def test_the_units_go_only_once_every_vm_is_awake(daemon: Daemon, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(host_units, "installed_units", lambda: [host_units.DAEMON_UNIT])
    monkeypatch.setattr(host_units, "start_daemon", lambda: None)
    monkeypatch.setattr(host_units, "remove_units", lambda: daemon.log.append("remove"))
    daemon.runs = False
    assert (seamless("install-service", "--remove").exit_code, daemon.log) == (1, [])
    daemon.runs = True
    assert (seamless("install-service", "--remove").exit_code, daemon.log) == (0, ["wake web", "remove"])
