"""Real users, with no root, at the real daemon's socket."""

import functools
import json

import pytest

from seamless.lab import layout
from seamless.linux.programs import run
from tests.users import OWNER, STRANGER, run_as


@pytest.fixture
def as_user(host):
    return functools.partial(run_as, host.socket)


def test_an_owner_controls_their_vm_and_a_stranger_cannot_learn_of_it(vm, as_user):
    vm.policy(owners="nobody")
    assert as_user(OWNER, "park", vm.name)[0] == 0
    assert vm.is_paused()
    for verb in ("park", "wake", "status", "why", "policy", "events"):
        status, said = as_user(STRANGER, verb, vm.name)
        assert (status, said.replace(vm.name, "nonesuch")) == as_user(STRANGER, verb, "nonesuch")
    for listing in (("status",), ("events",), ("wake", "--all")):
        assert vm.name not in as_user(STRANGER, *listing)[1]
    assert vm.is_paused()
    assert as_user(OWNER, "policy", vm.name, "--set", "copies=on")[0] == 1
    assert as_user(OWNER, "wake", vm.name)[0] == 0
    assert json.loads(as_user(OWNER, "status", vm.name, "--json")[1])["state"] == "running"


def test_a_process_name_from_the_guest_stays_text(host, vm, as_user):
    vm.run("cp /usr/bin/python3 \"/tmp/$(printf '\\033[2J[red]x')\"")
    vm.start("/tmp/*red*x /gateways/store.py epoll", 7000)
    link = vm.connect(7000)
    vm.park()
    link.sendall(b"open\n")
    assert "\x1b[2J" in vm.woke()
    for said in (*(as_user(0, verb, vm.name)[1] for verb in ("status", "why", "events")), host.log.read_text()):
        assert ("\x1b" in said, "[red]x" in said) == (False, True)


def test_a_tenant_cannot_read_the_metrics(vm):
    def scrape(uid):
        identity = ("setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups")
        return run(*layout.on_host(), *identity, "sh", "-c", "curl -s --noproxy '*' 127.0.0.1:9478/metrics; true")

    assert (vm.name in scrape(0), scrape(STRANGER)) == (True, "")
