"""Real users, with no root, at the real daemon's socket."""

import json
import os
import sys

import pytest

from seamless.cli.main import main
from seamless.lab import layout
from seamless.linux.programs import run

OWNER, STRANGER = 65534, 1  # nobody and daemon, which every Debian has


@pytest.fixture
def as_user(host, tmp_path):
    def command(uid, *arguments):
        """The exit status and the output of `seamless`. It forks, as the checkout may be closed to other users."""
        output = tmp_path / "output"
        with output.open("w") as file:
            if not (child := os.fork()):
                status = 70
                try:
                    sys.stdout = sys.stderr = file
                    os.environ["SEAMLESS_SOCKET"] = str(host.socket)
                    os.setgroups([])
                    os.setresgid(uid, uid, uid)
                    os.setresuid(uid, uid, uid)
                    main(list(arguments))
                except SystemExit as ended:
                    status = ended.code or 0
                finally:
                    file.flush()
                    os._exit(status)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), output.read_text()

    return command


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
