"""A lab VM, and the tools that an operator has for it."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from seamless.client import Client
from seamless.hypervisor import direct
from seamless.install.agent_bundle import uninstall_script
from seamless.lab import guests, layout
from seamless.lab.bring_up import bring_up
from seamless.lab.take_down import take_down
from seamless.linux import cgroups
from seamless.linux.programs import ProgramFailed, run
from tests.driving import DrivenVm, eventually
from tests.leaks import assert_nothing_left

PATIENT = ("-oServerAliveInterval=2", "-oServerAliveCountMax=30")
GATEWAYS = Path(__file__).parents[1] / "process/gateways"


@contextlib.contextmanager
def lab(bridge_kind, vms=1, memory_mib=1024, packages=(), **options):
    bring_up(vms, memory_mib, packages, bridge_kind, print, **options)
    try:
        yield
    finally:
        take_down()


@contextlib.contextmanager
def checked(vm, bridge_kind):
    log = layout.LOGS / "daemon.log"
    start = log.stat().st_size
    vm.policy(hold_deadline="20s")  # How long a checkpoint takes on a busy machine is a matter for the benchmark.
    try:
        yield vm
    finally:
        print(logged := log.read_bytes()[start:].decode())
        vm.api.wake(vm.name)
        vm.opened.close()
        vm.api.wake(vm.name)
    assert_nothing_left(bridge_kind)
    assert "Traceback" not in logged


@contextlib.contextmanager
def short_of_memory(host=layout.HOSTS[0]):
    """The hosts share the machine's memory, so one is made full by a reserve that is larger than all of it."""
    settings = host.config.read_text()
    host.config.write_text(settings.replace("[daemon]", '[daemon]\nmemory_reserve = "100000 GiB"'))
    try:
        Client(socket=host.socket).reload()
        yield
    finally:
        host.config.write_text(settings)
        Client(socket=host.socket).reload()


def virsh(*arguments, host=layout.HOSTS[0]):
    return run("virsh", "--connect", host.libvirt_uri, *arguments, timeout=120).strip()


def remove_agent(name):
    guests.ssh(name, uninstall_script())
    with direct.definition(layout.LIBVIRT_URI, name) as domain:
        domain.remove_channel()


def add_qemu_agent(name):
    """To a guest that has its package."""
    (channel := layout.RUN / "channel.xml").write_text(
        "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>"
    )
    virsh("attach-device", name, channel, "--live")
    eventually(lambda: "name='org.qemu.guest_agent.0' state='connected'" in virsh("dumpxml", name), 90)


def seamless(*arguments, program=(sys.executable, "-m", "seamless"), host=layout.HOSTS[0], **options):
    environment = {**os.environ, **layout.environment(host)}
    return subprocess.run([*program, *arguments], env=environment, capture_output=True, text=True, **options)


class RealVm(DrivenVm):
    def __init__(self, station):
        super().__init__(station, Client(socket=layout.SOCKET))

    def run(self, script, stdin=b"", timeout=120):
        return guests.ssh(self.name, f"set -e; {script}", stdin, timeout).strip()

    def start_unit(self, name, *arguments, port, properties=()):
        """gateways/store.py as a systemd service."""
        options = " ".join(f"-p {each}" for each in properties)
        self.run(
            f"cat > /usr/local/bin/store.py; systemd-run -q -u {name} {options} python3 /usr/local/bin/store.py "
            f"{' '.join(arguments)} port={port}; until ss -Hltn | grep -q :{port}; do sleep 0.5; done",
            stdin=(GATEWAYS / "store.py").read_bytes(),
        )
        self.opened.callback(self.run, f"systemctl stop {name}")

    def is_paused(self):
        return virsh("domstate", self.name) == "paused"

    def await_state(self, state, seconds=90):
        eventually(lambda: self.status().state == state, seconds, lambda: self.api.why(self.name))

    def libvirt_answers(self):
        with contextlib.suppress(ProgramFailed):
            return virsh("domstate", self.name)

    def qemu(self):
        return int((layout.RUN / f"libvirt/qemu/{self.name}.pid").read_text())

    def cgroup(self):
        return cgroups.memory_cgroup(self.qemu())
