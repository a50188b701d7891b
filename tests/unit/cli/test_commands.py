"""The command line, through a real API socket."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace

import pytest
import typer

from seamless.cli.main import app, main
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
    assert "840 MiB saved, 60 MiB still in RAM" in outcome.out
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
    assert outcome.out.splitlines() == [
        "vm1: max_park is now 8h.",
        "vm1: idle_after is now 20s.",
        "vm1: observe_only is now false.",
    ]
    result = json.loads(run("policy", "vm1", "--unset", "max_park", "--json").out)
    assert result["overrides"] == {"idle_after": "20s", "observe_only": "false"}


def test_policy_says_where_each_value_is_from(run):
    run("policy", "vm1", "--idle-after", "20s")
    assert [line.split() for line in run("policy", "vm1").out.splitlines()[1:]] == [
        ["strategy", "swap", "[defaults]"],
        ["max_park", "1d", "default"],
        ["idle_after", "20s", "override"],
    ]
    outcome = run("policy", "vm1", "--unset", "strategy", "--unset", "max_park", "--unset", "max_prak")
    assert outcome.out == "vm1: strategy is back to swap, from [defaults].\nvm1: max_park is back to 1d, the default.\n"
    assert "there is no setting 'max_prak'" in outcome.err


@pytest.fixture
def crowd(service):
    service.vms = {
        vm.name: vm
        for vm in (
            VmStatus("d", "running", 3, wakes=9, observed=True, obstacle="it has a GPU"),
            VmStatus("c", "parked", 2, saved_bytes=9, freed_bytes=1, strategy="squeeze"),
            VmStatus("b", "parked", 1, saved_bytes=5, freed_bytes=5),
            VmStatus("a", "stopped", obstacle="it has a GPU"),
        )
    }


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("--state parked", "cb"),
        ("--state squeezed,stopped --state Running", "dca"),
        ("--observed", "d"),
        ("--cannot-park --sort name", "ad"),
        ("--sort saved", "bcad"),
        ("--sort wakes", "dabc"),
        ("[a-c] --sort resident", "cba"),
        ("--state parked --observed", ""),
    ],
)
def test_status_filters_and_sorts(run, crowd, words, names):
    assert [vm["name"] for vm in json.loads(run("status", *words.split(), "--json").out)] == list(names)


def test_status_shows_what_is_observed_and_what_cannot_park(run, crowd):
    lines = run("status").out.splitlines()
    assert ("observed, cannot park" in lines[1], "park" in lines[2], "observed" in lines[4]) == (True, False, False)
    assert lines[-1] == "d, a cannot park: it has a GPU"
    assert run("status", "--state", "failed").out == "No VM passes these filters.\n"


def test_status_says_when_nothing_keeps_a_vm_from_parking(run, crowd):
    assert run("status", "[bc]", "--cannot-park").out.startswith("Every VM that matches can park, ")
    assert run("status", "--cannot-park", "--state", "parked").out == "No VM passes these filters.\n"


def test_status_says_when_every_vm_can_park(run):
    assert run("status", "--cannot-park").out.startswith("Every VM can park, ")


def test_events_since_a_time_and_of_a_kind(run, service):
    def messages(*options):
        return [json.loads(line)["message"] for line in run("events", "--json", *options).out.splitlines()]

    service.stored.append(Event(time.time() - 600, "vm1", "park_failed", "third"))
    assert messages("--since", "1h") == messages("--since", "2001-01-01 14:00") == ["third"]
    assert messages("--since", "1970-01-01T00:00:02+00:00") == ["second", "third"]
    assert messages("--kind", "parked,park-failed") == ["first", "third"]
    assert messages("--kind", "woke", "--kind", "park_failed", "--since", "5min") == []
    assert "On record are: park_failed, parked, woke." in run("events", "--kind", "wake").err


def test_keep_awake_for_a_time(run, service):
    assert run("keep-awake", "vm1", "--for", "8h").out.startswith("vm1 stays awake for 8 h, until ")
    assert "no longer" in run("keep-awake", "vm1", "--for", "0").out
    assert json.loads(run("keep-awake", "vm2", "--for", "90s", "--json").out) == {"name": "vm2", "seconds": 90}
    assert service.held == [("vm1", 8 * 3600), ("vm1", 0), ("vm2", 90)]


def commands(command, words=()):
    yield words
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*words, name))


@pytest.mark.parametrize("words", list(commands(typer.main.get_command(app))), ids=" ".join)
def test_help_shows_no_python_type(run, words):
    outcome = run(*words, "--help")
    assert (outcome.status, "Usage:" in outcome.out) == (0, True)
    assert not re.findall(r"<(?:bool|str|int|float|list|path).*|[{}].*|\[\[VM.*|\.\.\.\]\.\.\.", outcome.out)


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
        "park vm1 --all",
        "policy",
        "policy vm1 --all",
        "status --state asleep",
        "status --sort colour",
        "status vm1 --observed",
        "status --fleet --sort name",
        "events --since 5",
        "events --since 2026-13-01",
        "events --kind ,",
        "keep-awake vm1",
        "keep-awake vm1 --for 8",
        "keep-awake vm1 --for 8h true",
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

    monkeypatch.setattr("seamless.cli.status.client", fail)
    outcome = run("status")
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)
    assert words in outcome.err


@pytest.mark.parametrize("words", ["park vm1", "status", "status vm2", "why vm2", "events", "top"])
def test_a_guests_text_stays_text(run, service, words):
    service.gateways = (GatewayStatus(GUEST_TEXT, "guard", GUEST_TEXT),)
    service.vms["vm2"] = VmStatus("vm2", "running", last_wake=WakeReport(GUEST_TEXT, 1), gateways=service.gateways)
    service.vms["vm2"] = replace(service.vms["vm2"], obstacle=GUEST_TEXT)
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
    assert not loaded & {"seamless.config.file", "seamless.config.settings", "seamless.config.values"}
    assert not loaded & {"paramiko", "rich", "libvirt", "docker", "pyroute2", "seamless.orchestrator", "seamless.linux"}


@pytest.mark.parametrize(("seconds", "words"), [(0.08, "80 ms"), (20, "20 s"), (90, "1 min 30 s"), (7200, "2 h")])
def test_durations(seconds, words):
    assert duration(seconds) == words
