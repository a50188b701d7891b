"""Taking on a VM, with libvirt's test driver and a stand-in for the guest's shell."""

import socket
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import libvirt
import paramiko
import pytest

from seamless import ssh
from seamless.hypervisor.channel import CHANNEL_XML
from seamless.hypervisor.direct import Definition
from seamless.install import enrolment, guest_shell
from seamless.install.agent_bundle import install_script, uninstall_script
from seamless.install.guest_setup import PROBE_SCRIPT
from seamless.protocol.errors import Refused, SeamlessError

URI = "test:///default"
MAC = "52:54:00:00:00:07"
CONTROLLER = "<controller type='virtio-serial'/>"
LIVE, CONFIG = libvirt.VIR_DOMAIN_AFFECT_LIVE, libvirt.VIR_DOMAIN_AFFECT_CONFIG


class Vm:
    """The test driver cannot plug devices, so this keeps the live and the stored definition."""

    def __init__(self, domain: libvirt.virDomain) -> None:
        self.domain = domain
        self.definitions = {flag: ElementTree.fromstring(domain.XMLDesc(0)) for flag in (LIVE, CONFIG)}
        self.answers: dict[str, Any] = {
            PROBE_SCRIPT: f"has-python\nhas-systemd\nhas-criu\n{MAC}\n",
            install_script(): "installed\n",
            uninstall_script(): "",
        }
        self.scripts: list[str] = []

    def devices(self, flag: int) -> ElementTree.Element:
        return next(self.definitions[flag].iter("devices"))

    def channels(self) -> tuple[int, int]:
        return len(self.devices(LIVE).findall("channel")), len(self.devices(CONFIG).findall("channel"))

    def describe(self, flags: int) -> str:
        return ElementTree.tostring(self.definitions[CONFIG if flags else LIVE], encoding="unicode")

    def attach(self, xml: str, flag: int) -> None:
        self.devices(flag).append(ElementTree.fromstring(xml))

    def detach(self, xml: str, flag: int) -> None:
        self.devices(flag).remove(next(self.devices(flag).iter(ElementTree.fromstring(xml).tag)))

    def run(self, _session: object, script: str, _stdin: bytes = b"", **_options: object) -> str:
        self.scripts.append(script)
        if isinstance(self.answers[script], Exception):
            raise self.answers[script]
        return str(self.answers[script])


def domain_xml(devices: str = "") -> str:
    return (
        "<domain type='test'><name>web</name><memory>65536</memory><os><type>hvm</type></os><devices>"
        f"<interface type='network'><source network='default'/><mac address='{MAC}'/></interface>{devices}"
        "</devices></domain>"
    )


@pytest.fixture
def vm(monkeypatch: pytest.MonkeyPatch) -> Iterator[Vm]:
    connection = libvirt.open(URI)
    vm = Vm(connection.defineXML(domain_xml(CONTROLLER)))
    vm.domain.create()
    monkeypatch.setattr(libvirt.virDomain, "XMLDesc", vm.describe)
    monkeypatch.setattr(libvirt.virDomain, "attachDeviceFlags", vm.attach)
    monkeypatch.setattr(libvirt.virDomain, "detachDeviceFlags", vm.detach)
    monkeypatch.setattr(ssh, "connect", lambda _target: paramiko.SSHClient())
    monkeypatch.setattr(enrolment, "run_as_root", vm.run)
    yield vm
    if vm.domain.isActive():
        vm.domain.destroy()
    vm.domain.undefine()
    connection.close()


def install() -> enrolment.Enrolment:
    return enrolment.install(URI, "web", "root@web", print)


def test_install_and_uninstall_can_be_repeated(vm: Vm) -> None:
    assert install() == enrolment.Enrolment("web", changed=True, restart_needed=False, criu=True, warnings=())
    vm.answers[install_script()] = "unchanged\n"
    assert not install().changed
    assert vm.channels() == (1, 1)
    for _ in range(2):
        assert enrolment.uninstall(URI, "web", "root@web", print) == ()
        assert vm.channels() == (0, 0)


def test_libvirt_accepts_the_channel_and_adds_its_controller() -> None:
    domain = libvirt.open(URI).defineXML(domain_xml(CHANNEL_XML))
    stored = domain.XMLDesc(0)
    domain.undefine()
    assert "org.seamless.agent.0" in stored and "<controller type='virtio-serial'" in stored


def test_without_a_controller_the_vm_needs_a_restart(vm: Vm) -> None:
    vm.devices(LIVE).remove(next(vm.devices(LIVE).iter("controller")))
    result = install()
    assert (result.restart_needed, vm.channels()) == (True, (0, 1))
    assert "virsh shutdown web" in result.warnings[0]


def test_a_guest_needs_no_package(vm: Vm) -> None:
    vm.answers[PROBE_SCRIPT] = f"has-python has-systemd {MAC}"
    assert (install().warnings, vm.scripts) == ((), [PROBE_SCRIPT, install_script()])


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (f"has-systemd {MAC}", "python3"),
        (f"has-python {MAC}", "systemd"),
        ("has-python has-systemd 52:54:00:00:00:08", "root@web is not web"),
        (guest_shell.ScriptFailed("sudo: a password is required"), "password is required"),
    ],
)
def test_a_refusal_changes_nothing(vm: Vm, answer: object, complaint: str) -> None:
    vm.answers[PROBE_SCRIPT] = answer
    with pytest.raises(Refused, match=complaint):
        install()
    assert (vm.channels(), vm.scripts) == ((0, 0), [PROBE_SCRIPT])


def test_vms_that_cannot_be_logged_in_to(vm: Vm) -> None:
    with pytest.raises(Refused, match="no VM named 'other'"):
        enrolment.install(URI, "other", None, print)
    vm.domain.suspend()
    with pytest.raises(Refused, match="paused"):
        install()
    vm.domain.destroy()
    with pytest.raises(SeamlessError, match="virsh start web"):
        install()
    assert (vm.channels(), vm.scripts) == ((0, 1), [])


def test_the_default_target(vm: Vm, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(guest_shell, "_resolves", lambda _name: False)
    assert guest_shell.default_target(Definition(vm.domain)).startswith("192.168.122.")
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").write_text("Host web\n  HostName 198.18.0.7\n")
    assert guest_shell.default_target(Definition(vm.domain)) == "web"


class Shell(paramiko.ServerInterface):
    def __init__(self, path: str) -> None:
        self._path = path

    def check_auth_none(self, username: str) -> int:
        return paramiko.common.AUTH_SUCCESSFUL

    def check_channel_request(self, kind: str, chanid: int) -> int:
        return paramiko.common.OPEN_SUCCEEDED

    def check_channel_exec_request(self, channel: paramiko.Channel, command: bytes) -> bool:
        def run() -> None:
            stdin = channel.makefile("rb").read()
            done = subprocess.run(command, shell=True, input=stdin, capture_output=True, env={"PATH": self._path})
            channel.sendall(done.stdout)
            channel.sendall_stderr(done.stderr)
            channel.send_exit_status(done.returncode)
            channel.close()

        threading.Thread(target=run, daemon=True).start()
        return True


@pytest.fixture
def session(tmp_path: Path) -> Iterator[paramiko.SSHClient]:
    """A login as an ordinary user, whose `sudo` only says that it was used."""
    for name, body in {"id": "echo 1000", "sudo": 'echo "sudo $1"; shift; exec "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    near, far = socket.socketpair()
    with paramiko.Transport(far) as server, paramiko.Transport(near) as transport:
        server.add_server_key(paramiko.ECDSAKey.generate())
        server.start_server(threading.Event(), Shell(f"{tmp_path}:/usr/bin:/bin"))
        transport.start_client()
        transport.auth_none("ann")
        client = paramiko.SSHClient()
        client._transport = transport
        yield client


def test_a_script_gets_its_input_through_sudo(session: paramiko.SSHClient) -> None:
    assert guest_shell.run_as_root(session, "echo 'a \"b\"'; wc -c", bytes(3_000_000)) == 'sudo -n\na "b"\n3000000\n'
    assert "has-python" in guest_shell.run_as_root(session, PROBE_SCRIPT).split()


def test_a_failing_script_s_output_stays_text(session: paramiko.SSHClient) -> None:
    with pytest.raises(guest_shell.ScriptFailed, match=r"\\x1b\[2Jno space"):
        guest_shell.run_as_root(session, r"printf '\033[2Jno space' >&2; exit 1")
