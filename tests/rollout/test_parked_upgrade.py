"""The playbooks on a host that has the operator's own libvirt and a real VM. The tests follow one another.

SEAMLESS_LAB=ansible .venv/bin/pytest -m long tests/rollout/test_parked_upgrade.py
"""

import contextlib
import json
import shlex
import subprocess
import time
from types import SimpleNamespace

import pytest

from seamless.install.agent_bundle import AGENT_PATH, uninstall_script
from seamless.lab import guests, images, layout, network
from seamless.lab.clients import Login, client_bytes_received
from seamless.lab.supervisor import QEMU_CONF
from seamless.linux.programs import run
from seamless.sink.image import SUITE
from tests.driving import eventually
from tests.rollout import artefacts, clean_host
from tests.rollout.clean_host import CleanHost
from tests.rollout.controller import entry, play, write_inventory

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

HOST = CleanHost("host", 11)  # By this name it gets the lab's host namespace, to which the lab's client is wired.
VM = layout.VMS[0]
WHO = "echo $$ $KEPT $(tty)"
PATIENT = ("-oServerAliveInterval=2", "-oServerAliveCountMax=30")


@contextlib.contextmanager
def operators_host():
    """A clean host with libvirt and a bridge. Yields the URI by which this process reaches that libvirt."""
    with clean_host.network():
        HOST.boot(shared=(layout.CACHE, layout.STATE))
        packages = "libvirt-daemon-system libvirt-clients qemu-system-x86 qemu-utils"
        HOST.run(f"DEBIAN_FRONTEND=noninteractive apt-get -qq --no-install-recommends install {packages}", timeout=1200)
        HOST.run("cat >> /etc/libvirt/qemu.conf; systemctl restart libvirtd", stdin=QEMU_CONF.encode())
        run("ip", "-n", HOST.netns, "link", "add", layout.BRIDGE, "up", "type", "bridge", "mcast_snooping", "0")
        run("ip", "netns", "add", layout.CLIENT_NETNS)
        network.plug_in(layout.CLIENT, layout.CLIENT_NETNS, "bridge")
        network.plug_in(layout.Station("controller", 3), clean_host.CONTROLLER_NETNS, "bridge")
        network.write_client_files()
        clean_host.trust(VM.ipv4, layout.SSH_HOST_KEY)
        socket = layout.STATE / "libvirt.sock"
        ssh = [*clean_host.ON_CONTROLLER, "ssh", "-F", clean_host.SSH_CONFIG, "-N", HOST.address]
        with subprocess.Popen([*ssh, f"-L{socket}:/run/libvirt/libvirt-sock"], stdin=subprocess.DEVNULL) as tunnel:
            try:
                eventually(socket.exists)
                yield f"qemu+unix:///system?socket={socket}"
            finally:
                tunnel.kill()


@pytest.fixture(scope="module")
def wheels():
    with operators_host() as uri, pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "LIBVIRT_URI", uri)
        guests.start_guest(VM, images.guest_image((), SUITE, print), 1024, "bridge", print)
        guests.ssh(VM.name, f"sh -c {shlex.quote(uninstall_script())}")
        built = SimpleNamespace(**{name: artefacts.wheel(layout.STATE / "wheels", name) for name in ("old", "new")})
        guest = {"ansible_host": VM.ipv4, "seamless_guest_host": HOST.name}
        write_inventory(
            {"kvm_hosts": {HOST.name: entry(HOST)}, "guests": {VM.name: guest}},
            seamless_wheel=built.old,
            seamless_swap_mib=2048,
            seamless_defaults={"hold_deadline": "20s", "update_window": "off"},
        )
        yield built


def status():
    return json.loads(HOST.run(f"seamless status {VM.name} --json"))


def park():
    # Ansible keeps its connection to the guest for a minute, and closing that would wake the VM.
    eventually(lambda: VM.ipv4 not in run(*clean_host.ON_CONTROLLER, "ss", "-Htn", "state", "established"), 120)
    HOST.run(f"seamless park {VM.name}", timeout=600)
    parked = status()
    assert parked["state"] == "parked"
    assert "copy" in [each["mode"] for each in parked["gateways"] if each["name"].startswith("sshd-session")], parked
    return parked["wakes"]


def agent():
    return guests.ssh(VM.name, f"systemctl is-active seamless-agent; {AGENT_PATH} --version 2>&1; true")


def daemon():
    return HOST.run("tr '\\0' ' ' < /proc/$(systemctl show --value --property=MainPID seamless)/cmdline")


@contextlib.contextmanager
def surviving_login():
    with contextlib.closing(Login(f"root@{VM.name}", *PATIENT)) as login:
        shell = login.run(f"KEPT=yes; {WHO}")
        yield
        assert login.run(WHO) == shell
    eventually(lambda: HOST.run(f"virsh domstate {VM.name}") == "running")


def test_the_guest_role_installs_the_agent_and_libvirt_is_left_alone(wheels):
    libvirt = f"sha256sum /etc/libvirt/*.conf; cat /run/libvirt/qemu/{VM.name}.pid"
    before = HOST.run(libvirt)
    assert "+old" not in agent()
    play("site.yml")
    assert agent().split()[0] == "active" and "+old" in agent()
    HOST.run(f"seamless doctor {VM.name}", timeout=600)
    assert HOST.run(libvirt) == before
    assert play("guests.yml").changed == {VM.name: 0}


@pytest.mark.parametrize(("playbook", "arrives"), [("hosts.yml", "+new"), ("rollback.yml", "+old")])
def test_changing_the_release_loses_neither_a_parked_vm_nor_its_login(wheels, playbook, arrives):
    with surviving_login():
        assert arrives not in daemon()
        wakes = park()
        play(playbook, seamless_wheel=wheels.new)
        assert arrives in daemon()
        received = sum(client_bytes_received(22))
        time.sleep(6)
        assert sum(client_bytes_received(22)) > received, "the copy no longer answers keep-alives"
        assert (status()["state"], status()["wakes"]) == ("parked", wakes), status()["last_wake"]


def test_uninstalling_wakes_a_parked_vm_first(wheels):
    with surviving_login():
        park()
        play("uninstall.yml", "--limit", HOST.name)
        assert HOST.run(f"virsh domstate {VM.name}") == "running"
        assert HOST.run("find /etc /opt /usr/local -iname '*seamless*' ! -path '/etc/libvirt/*'") == ""
