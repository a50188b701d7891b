"""The soak, on a real VM that goes into swap."""

import os

import pytest

from seamless.lab import layout
from tests.driving import eventually
from tests.soak import Rig, Soak
from tests.victims import tracer_pid
from tests.vm.real_vm import RealVm, checked, lab

AGENT_USAGE = (
    "cd /proc/$(systemctl show seamless-agent -p MainPID --value); "
    "awk '/RssAnon|VmSwap/ {n += $2} END {print n * 1024}' status; ls fd | wc -l"
)


@pytest.mark.long
@pytest.mark.timeout(0)
def test_soak(bridge_kind, tmp_path, monkeypatch):
    (faults := tmp_path / "faults").mkdir()
    monkeypatch.setenv("SEAMLESS_FAULTS", str(faults))
    with lab(bridge_kind), checked(RealVm(layout.VMS[0]), bridge_kind) as vm:
        vm.start_unit("store", "epoll", "udp", port=7000)

        def kill_agent():
            vm.run("systemctl kill --signal=KILL seamless-agent")
            eventually(lambda: vm.api.examine(vm.name)[0].level == "ok", 120)

        rig = Rig(
            faults,
            lambda: layout.service_pid("daemon"),
            lambda: eventually(lambda: tracer_pid("/run/seamless")),
            lambda: None,  # The lab does that.
            kill_agent,
            lambda: tuple(map(int, vm.run(AGENT_USAGE).split())),
        )
        Soak(vm, rig, "swap", bridge_kind, 1.0).run(int(os.environ.get("SEAMLESS_SOAK_CYCLES", 100)))
