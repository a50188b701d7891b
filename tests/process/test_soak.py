"""The soak, with a namespace standing in for the VM."""

import os

import pytest

from seamless.linux.programs import run
from tests.driving import eventually
from tests.process.host import FAULTS
from tests.soak import Rig, Soak, filled, usage_in_guest
from tests.victims import tracer_pid


@pytest.mark.long
@pytest.mark.timeout(0)
def test_soak(host, vm, bridge_kind):
    def revive_daemon():
        host.process.wait(10)
        host.start()

    def kill_agent():
        vm.api.park(vm.name)
        agent = (vm.root / "run/agent.pid").read_text()
        run("nsenter", f"--target={vm.pid}", "--pid", "sh", "-c", f"kill -9 {agent}")

    def agent_usage():
        return usage_in_guest(vm, "$(cat /run/agent.pid)")

    vm.start_sshd()
    vm.start_gateway("store.py", "epoll", "udp")
    vm.run("mount -o remount,size=64M /run")
    rig = Rig(
        FAULTS,
        lambda: host.process.pid,
        lambda: eventually(tracer_pid),
        revive_daemon,
        kill_agent,
        agent_usage,
        lambda: filled(vm, "/run", "head -c 63M /dev/zero"),  # A stand-in has no memory of its own to run short of.
    )
    Soak(vm, rig, "ram", bridge_kind, 0.1).run(int(os.environ.get("SEAMLESS_SOAK_CYCLES", 1000)))
