"""The soak, on a real VM that goes into swap."""

import os

import pytest

from seamless.lab import layout
from tests.driving import eventually
from tests.soak import Rig, Soak, filled, usage_in_guest
from tests.victims import tracer_pid
from tests.vm.real_vm import RealVm, checked, lab

NEARLY_ALL = "$(awk '/MemAvailable/ {print $2 - 60000}' /proc/meminfo)K"


@pytest.mark.long
@pytest.mark.timeout(0)
def test_soak(bridge_kind):
    with lab(bridge_kind), checked(RealVm(layout.VMS[0]), bridge_kind) as vm:
        vm.start_unit("store", "epoll", "udp", port=7000)
        vm.run("mount --mkdir -t tmpfs -o size=1G tmpfs /run/hog")

        def kill_agent():
            vm.run("systemctl kill --signal=KILL seamless-agent")
            eventually(lambda: vm.api.examine(vm.name)[0].level == "ok", 120)

        rig = Rig(
            layout.FAULTS,
            lambda: layout.service_pid("daemon"),
            lambda: eventually(lambda: tracer_pid("/run/seamless")),
            lambda: None,  # The lab does that.
            kill_agent,
            lambda: usage_in_guest(vm, "$(systemctl show seamless-agent -p MainPID --value)"),
            lambda: filled(vm, "/run/hog", f"head -c {NEARLY_ALL} /dev/zero"),
        )
        Soak(vm, rig, "swap", bridge_kind, 1.0).run(int(os.environ.get("SEAMLESS_SOAK_CYCLES", 100)))
