"""The host's units, written into a directory that stands for the host."""

import configparser
from pathlib import Path

import pytest

from seamless.install import host_units
from seamless.protocol.errors import Refused

PROGRAM, SOCKET = Path("/opt/100% ours/bin/seamless"), Path("/run/other/api.sock")


@pytest.fixture
def units(tmp_path: Path) -> Path:
    (tmp_path / "run/systemd/system").mkdir(parents=True)
    (tmp_path / "etc/systemd/system").mkdir(parents=True)
    return tmp_path / "etc/systemd/system"


@pytest.fixture(autouse=True)
def calls(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    calls: list[str] = []
    monkeypatch.setattr(host_units, "run", lambda *words, **_options: calls.append(" ".join(words[1:])))
    return calls


def read(path: Path) -> configparser.ConfigParser:
    unit = configparser.ConfigParser(interpolation=None, strict=False)
    unit.read(path)
    return unit


def test_the_units_name_the_program_configuration_and_socket(tmp_path: Path, units: Path) -> None:
    host_units.install_units(PROGRAM, Path("/etc/a $b.toml"), SOCKET, tmp_path)
    daemon, wake = read(units / "seamless.service"), read(units / "seamless-wake.service")
    assert daemon["Service"]["ExecStart"] == '"/opt/100%% ours/bin/seamless" daemon --config "/etc/a $$b.toml"'
    assert wake["Service"]["ExecStop"] == '"/opt/100%% ours/bin/seamless" prepare-reboot'
    assert wake["Service"]["Environment"] == '"SEAMLESS_SOCKET=/run/other/api.sock"'


def test_a_restart_of_the_daemon_disturbs_no_parked_vm(tmp_path: Path, units: Path) -> None:
    host_units.install_units(PROGRAM, None, SOCKET, tmp_path)
    service = read(units / "seamless.service")["Service"]
    assert (service["KillMode"], service["RuntimeDirectoryPreserve"]) == ("process", "yes")
    wake = read(units / "seamless-wake.service")["Unit"]
    assert (set(wake), wake["Wants"]) == ({"description", "after", "wants"}, "virt-guest-shutdown.target")


def test_the_vms_are_woken_before_libvirt_or_the_daemon_stops(tmp_path: Path, units: Path) -> None:
    host_units.install_units(PROGRAM, None, SOCKET, tmp_path)
    lines = (units / "seamless-wake.service").read_text().splitlines()
    after = {name for line in lines if line.startswith("After=") for name in line.removeprefix("After=").split()}
    assert {"seamless.service", "libvirtd.service", "virtqemud.service", "libvirt-guests.service"} <= after


def test_installing_again_restarts_nothing(tmp_path: Path, units: Path, calls: list[str]) -> None:
    host_units.install_units(PROGRAM, None, SOCKET, tmp_path)
    assert calls[1:] == ["restart seamless.service", "start seamless-wake.service"]
    host_units.install_units(PROGRAM, None, SOCKET, tmp_path)
    assert calls[4:] == ["start seamless.service", "start seamless-wake.service"]


def test_neither_docker_nor_libvirtd_is_started_for_the_daemon(tmp_path: Path, units: Path) -> None:
    host_units.install_units(PROGRAM, None, SOCKET, tmp_path)
    assert set(read(units / "seamless.service")["Unit"]) == {"description", "after", "startlimitintervalsec"}


def test_the_packages_units_replace_those_of_an_earlier_installation(tmp_path, units, calls) -> None:
    host_units.install_units(PROGRAM, None, SOCKET, tmp_path)
    (packaged := tmp_path / "lib/systemd/system").mkdir(parents=True)
    for name, text in host_units.unit_texts(Path("/usr/bin/seamless"), None, None).items():
        (packaged / name).write_text(text)
    host_units.install_units(Path("/usr/bin/seamless"), None, SOCKET, tmp_path)
    assert (list(units.iterdir()), calls[-2]) == ([], "restart seamless.service")
    assert host_units.installed_units(tmp_path) == ["seamless-wake.service", "seamless.service"]


def test_the_daemon_is_removed_last(tmp_path: Path, units: Path, calls: list[str]) -> None:
    host_units.install_units(PROGRAM, None, SOCKET, tmp_path)
    host_units.remove_units(tmp_path)
    assert calls[3:] == ["disable --now seamless-wake.service", "disable --now seamless.service", "daemon-reload"]
    assert list(units.iterdir()) == []


def test_a_host_without_systemd_is_refused(tmp_path: Path) -> None:
    with pytest.raises(Refused, match="seamless daemon"):
        host_units.install_units(PROGRAM, None, SOCKET, tmp_path)
