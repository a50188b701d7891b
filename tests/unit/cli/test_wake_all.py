"""`seamless wake --all` on a host whose VMs need three times its memory."""

import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from seamless.cli.main import main
from seamless.client import Refused
from seamless.hypervisor.machine import Hardware
from seamless.install import host_units
from tests.unit.fake_fleet import GIB, fleet_world
from tests.unit.fake_service import TENANT, TENANT_NAME, call_as


@pytest.fixture
def host(monkeypatch):
    with fleet_world(monkeypatch) as world:
        host = world.host("a", 2 * GIB, fleet=None)
        for number in range(6):
            host.define(f"vm{number}", "parked", owners=TENANT_NAME)
        monkeypatch.setenv("SEAMLESS_SOCKET", str(host.socket))
        monkeypatch.setenv("SEAMLESS_CONFIG", str(host.config))
        yield host


@pytest.fixture
def run(capsys):
    def run(command):
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        return ended.value.code, "".join(capsys.readouterr())

    return run


def states(host):
    return sorted(domain.state for domain in host.domains.values())


def test_status_shows_the_shortfall_to_the_operator(host, run, monkeypatch):
    assert "If all woke, the host would be 4096 MiB short" in run("status")[1]
    assert json.loads(run("status --json")[1])[0]["shortfall_bytes"] == 4 * GIB
    call_as(monkeypatch, TENANT)
    assert "short" not in run("status")[1]
    with pytest.raises(Refused, match="only the host's operator"):
        host.client.wake_or_save()


def test_what_does_not_fit_is_refused_unless_forced(host, run):
    status, text = run("wake --all")
    assert (status, "4096 MiB short" in text, "--save" in text, states(host)) == (1, True, True, ["paused"] * 6)
    assert (run("wake --all --force")[0], states(host)) == (0, ["running"] * 6)


def test_uninstalling_is_refused_too(host, run, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("seamless.orchestrator.api.access.Credentials.operator", True)
    monkeypatch.setattr(host_units, "installed_units", lambda: [host_units.DAEMON_UNIT])
    monkeypatch.setattr(host_units, "start_daemon", lambda: None)
    monkeypatch.setattr(host_units, "remove_units", lambda: pytest.fail("the units were removed"))
    status, text = run("install-service --remove")
    assert (status, "the units stay" in text, "4096 MiB short" in text) == (1, True, True)


def test_saving_ends_every_park_within_the_memory(host, run):
    status, text = run("wake --all --save")
    assert (status, states(host), host.most_used_bytes) == (0, ["running"] * 2 + ["saved"] * 4, 2 * GIB)
    assert (text.count("is saved to disk"), host.daemon.registry.cycles(), len(host.events("saved"))) == (4, [], 4)
    assert run("wake --all --save") == (0, "No VM is parked.\n")


def test_nothing_is_saved_if_all_fit(host):
    host.total_bytes = 6 * GIB
    assert [each.state for each in host.client.wake_or_save()] == ["running"] * 6


def test_a_running_vm_is_saved_if_no_parked_one_fits_beside_it(host):
    host.define("busy", memory_bytes=2 * GIB)
    assert (host.client.wake_or_save()[0].name, host.domains["busy"].state) == ("busy", "saved")
    assert (host.daemon.registry.cycles(), host.most_used_bytes) == ([], 2 * GIB)


def test_a_vm_that_cannot_be_saved_wakes_only_where_there_is_room(host, run, monkeypatch):
    monkeypatch.setattr("tests.unit.fake_fleet.Hardware", partial(Hardware, save_obstacle="it has a GPU"))
    status, text = run("wake --all --save")
    assert (status, "no VM can be saved" in text) == (1, True)
    assert GIB <= host.most_used_bytes <= 2 * GIB


def test_the_shutdown_finds_the_configured_socket(host, run, monkeypatch):
    monkeypatch.delenv("SEAMLESS_SOCKET")
    host.config.write_text(f'[daemon]\nsocket = "{host.socket}"')
    assert run("wake --all --save")[0] == 0
    assert host.daemon.registry.cycles() == []


def test_a_broken_configuration_does_not_stop_the_shutdown(host, run):
    host.config.write_text("[daemon")
    assert run("wake --all --save")[0] == 0


def test_with_a_full_disk_the_rest_stay_parked(host, run):
    host.disk_is_full = True
    status, text = run("wake --all --save")
    assert (status, "no space left" in text, "no VM can be saved" in text) == (1, True, True)
    assert host.most_used_bytes <= 2 * GIB


def test_with_a_full_disk_all_that_fit_are_woken(host):
    host.disk_is_full, host.total_bytes = True, 5 * GIB + GIB // 2
    host.client.wake_or_save()
    assert states(host).count("running") == 3


def test_the_rescue_needs_no_daemon_and_the_error_points_to_it(host, run, monkeypatch):
    module = SimpleNamespace(rescue=lambda path, report: report(f"rescued with {path}"))
    monkeypatch.setitem(sys.modules, "seamless.orchestrator.rescue", module)
    host.stop()
    for command in ("wake --all", "wake --all --save"):
        assert "`seamless wake --all --rescue`" in run(command)[1]
    assert run("wake --all --rescue --config other.toml") == (0, f"rescued with {Path('other.toml')}\n")
    assert "does not work through --host" in run("--host ssh://127.0.0.1:1 wake --all --rescue")[1]


@pytest.mark.parametrize("options", ["vm1 --save", "vm1 --rescue", "--all --save --force", "--rescue"])
def test_the_options_go_with_all_and_alone(host, run, options):
    assert run(f"wake {options}")[0] == 2
