"""The command line, through a real API socket."""

import json
import os
import pty
import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest

from seamless.cli.main import main
from seamless.cli.wording import duration
from seamless.protocol.api import Event, GatewayStatus, Progress, VmStatus, WakeReport
from seamless.protocol.errors import RolledBack
from seamless.protocol.release import VERSION
from tests.unit.fake_service import GUEST_TEXT, GUEST_TEXT_SHOWN, PATIENCE_SECONDS, FakeService, serving


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def service(monkeypatch):
    service = FakeService()
    with serving(service) as path:
        monkeypatch.setenv("SEAMLESS_SOCKET", str(path))
        monkeypatch.delenv("SEAMLESS_DEBUG", raising=False)
        yield service


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


def test_park_shows_progress_gateways_and_memory(run, service):
    outcome = run("park", "vm1", "--strategy", "disk")
    assert (outcome.status, outcome.err, service.parks) == (0, "vm1: checking\n", [("vm1", "disk", False)])
    assert "840 MiB saved, 60 MiB resident" in outcome.out
    assert "sshd tcp/22  copy   it has a connection" in outcome.out


def test_a_dry_run_parks_nothing(run, service):
    assert "vm1 can be parked" in run("park", "vm1", "--dry-run").out
    assert service.vms["vm1"].state == "running"


def test_one_failure_does_not_stop_the_other_vms(run):
    outcome = run("park", "vm9", "vm2", "--json")
    failed, parked = map(json.loads, outcome.out.splitlines())
    assert (outcome.status, failed["name"], failed["error"]["kind"]) == (1, "vm9", "unknown_vm")
    assert (parked["name"], parked["state"]) == ("vm2", "parked")


def test_wake_all_wakes_only_the_parked(run, service):
    run("park", "vm2")
    assert run("wake", "--all").status == 0
    assert [vm.wakes for vm in service.vms.values()] == [0, 1]
    assert run("wake", "--all") == Outcome(0, "No VM is parked.\n", "")


def test_status_as_a_table_and_as_json(run):
    run("park", "vm1")
    run("wake", "vm2")
    _header, first, _second, total = run("status").out.splitlines()
    assert first.split() == ["vm1", "parked", "1024", "MiB", "60", "MiB", "840", "MiB", "off", "0", "-"]
    assert total.startswith("1 of 2 parked, 840 MiB saved")
    assert [vm["name"] for vm in json.loads(run("status", "--json").out)] == ["vm1", "vm2"]
    assert json.loads(run("status", "vm1", "--json").out)["gateways"][0]["mode"] == "copy"
    assert json.loads(run("status", "vm2", "--json").out)["last_wake"]["seconds"] == 0.08


def test_policy_sends_strings(run, service):
    outcome = run("policy", "vm1", "--idle-after", "20s", "--no-observe-only", "--set", "max-park=8h")
    assert service.overrides == {"idle_after": "20s", "observe_only": "false", "max_park": "8h"}
    assert ["max_park", "8h", "seamless", "policy"] in map(str.split, outcome.out.splitlines())
    result = json.loads(run("policy", "vm1", "--unset", "max_park", "--json").out)
    assert result["overrides"] == {"idle_after": "20s", "observe_only": "false"}


def test_why_events_reload_and_version(run, service):
    assert run("why", "vm1").out == "vm1 is running: somebody is typing\n"
    assert json.loads(run("events", "vm2", "--json").out)["message"] == "second"
    assert (run("reload").status, service.reloads) == (0, 1)
    assert run("--version") == Outcome(0, f"seamless {VERSION}\n", "")


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -TERM $$", 143)])
def test_keep_awake_passes_on_the_commands_status(run, service, script, status):
    assert run("keep-awake", "vm1", "--", "sh", "-c", script, "--json").status == status
    assert service.released.wait(PATIENCE_SECONDS)


def test_keep_awake_runs_nothing_for_an_unknown_vm(run, tmp_path):
    assert run("keep-awake", "vm9", "--", "touch", str(tmp_path / "ran")).status == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "words",
    [
        "park",
        "park vm1 --strategy tape",
        "wake",
        "wake vm1 --all",
        "policy vm1 --set max_park",
        "policy vm1 --idle-after 1h --unset idle_after",
        "--host ssh://127.0.0.1:0 config check file",
        "nonsense",
    ],
)
def test_wrong_usage_exits_with_2(run, words):
    outcome = run(*words.split(), "--json")
    assert (outcome.status, json.loads(outcome.out)["error"]["kind"]) == (2, "usage")
    assert "--help" in outcome.err


def test_a_missing_daemon_is_reported_once_with_the_cure(run, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEAMLESS_SOCKET", "none.sock")
    outcome = run("park", "vm1", "vm2")
    assert (outcome.status, outcome.out, outcome.err.count("`seamless daemon`")) == (1, "", 1)


@pytest.mark.parametrize(
    ("error", "words"),
    [(ModuleNotFoundError(name="libvirt"), "seamless-vm[host]"), (ZeroDivisionError(), "unexpected ZeroDivisionError")],
)
def test_other_exceptions_become_one_line(run, monkeypatch, error, words):
    def fail():
        raise error

    monkeypatch.setattr("seamless.cli.watching.client", fail)
    outcome = run("status")
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert words in outcome.err


@pytest.mark.parametrize("words", ["park vm1", "status", "status vm2", "why vm2", "events", "top"])
def test_a_guests_text_stays_text(run, service, words):
    service.gateways = (GatewayStatus(GUEST_TEXT, "guard", GUEST_TEXT),)
    service.vms["vm2"] = VmStatus("vm2", "running", last_wake=WakeReport(GUEST_TEXT, 1), gateways=service.gateways)
    service.stored = [Event(1.0, "vm2", "woke", GUEST_TEXT)]
    service.during_park = lambda progress: progress(Progress("vm1", "choose", GUEST_TEXT))
    outcome = run(*words.split())
    assert GUEST_TEXT_SHOWN in outcome.out
    assert all(line.isprintable() and not line.startswith("forged") for line in (outcome.out + outcome.err).split("\n"))


def test_a_guests_text_cannot_forge_an_error(run, service):
    def fail(_progress):
        raise RolledBack(GUEST_TEXT)

    service.during_park = fail
    first, second = run("park", "vm1").err.splitlines()
    assert (first[:15], second[:10], (first + second).isprintable()) == ("seamless: vm1: ", "    forged", True)


def test_top_draws_on_a_terminal_until_interrupted():
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "seamless", "top", "--interval", "0.1"],
        stdout=theirs,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "10"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as top:
        os.close(theirs)
        screen = b""
        while screen.count(b"vm2") < 2:
            screen += os.read(ours, 4096)
        top.send_signal(signal.SIGINT)
    os.close(ours)
    assert top.returncode == 0


def test_the_shell_completes_vm_names(run, monkeypatch):
    monkeypatch.setenv("_SEAMLESS_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "seamless park v")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert run().out.split() == ["vm1", "vm2"]


def test_a_park_loads_no_heavy_or_host_module():
    command = [sys.executable, "-X", "importtime", "-m", "seamless", "park", "vm1"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"paramiko", "rich", "libvirt", "docker", "pyroute2", "seamless.orchestrator", "seamless.linux"}


@pytest.mark.parametrize(("seconds", "words"), [(0.08, "80 ms"), (20, "20 s"), (90, "1 min 30 s"), (7200, "2 h")])
def test_durations(seconds, words):
    assert duration(seconds) == words
