"""Which kind of guest a VM is taken for."""

import contextlib
import dataclasses
from types import SimpleNamespace

import pytest

from seamless.hypervisor.domain_xml import read_hardware
from seamless.hypervisor.machine import Hardware
from seamless.orchestrator.cycle.cycle import Vm
from seamless.orchestrator.guest.agent_link import AgentLink
from seamless.protocol import guest
from seamless.protocol.caller import NoAnswer
from seamless.protocol.errors import Refused
from seamless.protocol.state import Delta


@pytest.fixture
def vm():
    return Vm("uuid", "web1", SimpleNamespace(qemu_agent=lambda: None), AgentLink("web1"), None)


@pytest.mark.parametrize(
    ("unanswered", "has_qemu_agent", "kind"),
    [
        (guest.Hello(), False, "none"),
        (guest.Hello(), True, "qemu-guest-agent"),
        (guest.Graft("token", Delta()), True, "agent"),
    ],
)
def test_a_silent_agent_is_done_without_unless_it_may_have_frozen_something(
    vm, tmp_path, unanswered, has_qemu_agent, kind
):
    hardware = Hardware("uuid", 1, 0, (), str(tmp_path / "channel"), False, has_qemu_agent=has_qemu_agent)
    assert vm.guest(hardware).kind == "agent"
    with contextlib.suppress(NoAnswer):
        vm.agent.ask(unanswered, guest.Done)
    assert vm.guest(hardware, afresh=True).kind == kind
    assert vm.guest(dataclasses.replace(hardware, pid=2)).kind == "agent"


@pytest.mark.parametrize(
    "element",
    ["<cpu><feature policy='require' name='invtsc'/></cpu>", "<clock><timer name='kvmclock' present='no'/></clock>"],
)
def test_a_bare_guest_that_may_keep_time_with_the_tsc_is_not_paused_under_kvm(vm, element):
    vm.guest(read_hardware(f"<domain type='qemu'>{element}</domain>", 1)).check()
    vm.guest(read_hardware("<domain type='kvm'/>", 1)).check()
    with pytest.raises(Refused, match="watchdogs would fire"):
        vm.guest(read_hardware(f"<domain type='kvm'>{element}</domain>", 1)).check()
