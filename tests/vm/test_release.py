"""An upgrade from the last release and a rollback to it, with a VM parked. They need the git history."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from seamless.lab import layout
from seamless.linux.programs import run
from tests import released
from tests.victims import tracer_pid
from tests.vm.real_vm import PATIENT, seamless

pytestmark = pytest.mark.long

SCRIPT = """
import sys, seamless.client
assert "released" in seamless.client.__file__
with seamless.client.Client(socket=sys.argv[1]) as client:
    steps = []
    assert client.names() == ["vm1"] and client.examine("vm1")[0].level == "ok"
    assert client.policy("vm1", {"max_park": "8h"}).effective["max_park"] == "8h"
    assert client.park("vm1", strategy="ram", progress=steps.append).state == "parked"
    assert [each.step for each in steps] == ["check", "guest", "sink", "divert", "copy", "guard", "pause"]
    assert client.why("vm1").state == client.statuses()[0].state == "parked"
    with client.keep_awake("vm1"):
        assert client.status("vm1").last_wake.kind == "request"
    assert [each.kind for each in client.events("vm1")][-2:] == ["parked", "woke"]
    client.policy("vm1", {"max_park": None})
"""


@pytest.mark.parametrize("strategy", ["swap", "disk"])
def test_a_vm_that_the_release_parked_wakes_with_its_login_policy_and_history(vm, strategy):
    vm.opened.callback(released.install_agent, vm.name, released=False)
    released.install_agent(vm.name, released=True)
    login = vm.login(*PATIENT)
    shell = login.run("echo $$")
    with released.daemon(own_tracer=True):
        vm.policy(max_park="9h")
        vm.park(strategy=strategy)
        assert vm.gateway("sshd").mode == "copy"
    assert b"released" in Path(f"/proc/{tracer_pid('/run/seamless')}/environ").read_bytes()
    vm.stays_parked(5) if strategy == "swap" else vm.await_state("parked")
    assert login.run("echo $$") == shell
    assert vm.woke().startswith("sshd")
    assert vm.api.policy(vm.name).overrides["max_park"] == "9h"
    vm.park(strategy="ram")
    assert vm.gateway("sshd").mode == "copy"
    assert b"released" not in Path(f"/proc/{tracer_pid('/run/seamless')}/environ").read_bytes()


def test_a_rollback_starts_on_todays_journal_and_wakes_the_vm(vm):
    login = vm.login(*PATIENT)
    vm.policy(max_park="9h")
    vm.park()
    with closing(sqlite3.connect(layout.STATE / "daemon/journal.db")) as journal, journal:
        journal.execute("""UPDATE vms SET value = json_set(value, '$.later_settings', json('{"later": "1"}'))""")
    with released.daemon(own_tracer=False):
        vm.stays_parked(3)
        assert login.run("echo fine") == "fine"
        assert vm.api.policy(vm.name).overrides["max_park"] == "9h"
        vm.park(strategy="ram")  # With today's agent and tracer.
        vm.stays_parked(5)
        assert (vm.gateway("sshd").mode, login.run("echo again")) == ("copy", "again")
    assert vm.api.policy(vm.name).overrides["later"] == "1"
    vm.api.policy(vm.name, {"later": None})


def test_the_releases_client_and_command_line_work_with_todays_daemon(vm):
    run(*released.python("-c", SCRIPT, layout.SOCKET), timeout=120)
    for command in ("park vm1 --strategy ram", "status", "why vm1", "wake --all", "keep-awake vm1 -- true", "events"):
        done = seamless(*command.split(), program=released.python("-m", "seamless"))
        assert done.returncode == 0, done.stderr
    old, new = (
        json.loads(seamless("status", "vm1", "--json", **program).stdout)
        for program in ({"program": released.python("-m", "seamless")}, {})
    )
    assert old.keys() <= new.keys()
