"""The daemon as a whole: what it says of a VM that did not come back, and how it stops."""

import contextlib
import os

import pytest

from seamless.cli.main import main
from seamless.client import Refused
from seamless.linux import systemd
from seamless.protocol.caller import Caller
from seamless.protocol.tracer import TRACER_PROTOCOL, About, Notice
from tests.unit.fake_fleet import eventually
from tests.unit.fake_service import TENANT, TENANT_NAME, call_as


def test_a_failed_restore_shows_everywhere_until_it_is_mended(host, monkeypatch, capsys):
    def run(command):
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        return ended.value.code, "".join(capsys.readouterr())

    def metric(name, **labels):
        return host.daemon.metrics.registry.get_sample_value(f"seamless_{name}", {"vm": "web", **labels})

    monkeypatch.setenv("SEAMLESS_SOCKET", str(host.socket))
    host.define("web", "parked", strategy="disk")
    host.disk_is_gone = True
    problem = "its disk is gone; its saved state is intact, so mend that and run `seamless wake web`"
    for command, status in (("wake web", 1), ("wake --all", 1), ("status", 0), ("status web", 0), ("why web", 0)):
        code, text = run(command)
        assert (code, problem in text) == (status, True), command
    assert (host.client.status("web").state, host.client.examine("web")[0].level) == ("failed", "problem")
    assert (host.events("woke"), host.events("wake_failed")) == ([], [f"it did not come back: {problem}"])
    assert (metric("vm_failed"), metric("failures_total", operation="wake")) == (1, 1)
    assert metric("wakes_total", kind="request") == 0
    host.disk_is_gone = False
    host.stop()
    host.start()
    eventually(lambda: host.client.status("web").problem == problem)
    assert host.domains["web"].state == "saved"
    assert (run("wake web")[0], host.client.status("web").problem, metric("vm_failed")) == (0, "", 0)


def test_it_takes_nothing_over_beside_a_tracer_that_it_cannot_speak_to(host, monkeypatch):
    host.define("web", "parked")
    host.stop()
    about = About(TRACER_PROTOCOL + 1, 0, (Notice("token", "running"),))
    monkeypatch.setattr(Caller, "call", lambda *_: about)
    with pytest.raises(Refused, match="the running supervisor of the copies speaks protocol"):
        host.start()
    assert host.daemon.registry.cycles() == []


def test_no_park_begins_once_the_daemon_stops(host):
    host.define("web")
    host.stop()
    with pytest.raises(Refused, match="the daemon is stopping"):
        host.daemon.parker._host.park("web", "it was idle")
    assert host.domains["web"].state == "running"


@pytest.mark.parametrize(("system", "state"), [("stopping", "running"), ("degraded", "paused")])
def test_no_park_begins_while_the_host_shuts_down(host, monkeypatch, tmp_path, system, state):
    (tmp_path / "systemctl").write_text(f'#!/bin/sh\n[ "$1" = is-system-running ] && echo {system}\nexit 1\n')
    (tmp_path / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(systemd, "_BOOTED", tmp_path)
    host.define("web")
    with contextlib.suppress(Refused):
        host.daemon.parker._host.park("web", "it was idle")
    assert host.domains["web"].state == state
    assert host.events("park_failed") == ["cannot park web: the host is shutting down"] * (system == "stopping")


def test_a_parked_vm_can_be_shut_down_by_the_operator_and_is_then_not_woken(host, monkeypatch):
    host.define("web", "parked", owners=TENANT_NAME)
    with monkeypatch.context() as tenant, pytest.raises(Refused, match="only the host's operator"):
        call_as(tenant, TENANT)
        host.client.shutdown("web")
    assert host.client.shutdown("web").state == "stopped"
    with pytest.raises(Refused, match="web is not parked but stopped; run `virsh start web`"):
        host.client.wake("web")


@pytest.mark.parametrize("state", ["paused", "running"])
def test_a_start_of_a_vm_on_disk_is_called_that(host, state):
    host.define("web", "parked", strategy="disk")
    host.domains["web"].state = state
    host.on_change("web")
    eventually(lambda: host.events("woke"))
    assert host.events("woke")[0].startswith("somebody else started it")
