"""OpenSSH logins."""

import re

import pytest

from seamless.lab.clients import KEEPALIVES
from tests.driving import eventually, many_logins_stay_parked, on_client

WHO = "echo $$ $KEPT $(tty)"
OFTEN = ("-oServerAliveInterval=1", "-oServerAliveCountMax=3")


def segments_received():
    """By the client's port. A parked server's own keep-alives are TCP's probes, which carry no bytes."""
    listing = on_client("ss", "-HOtni", "state", "established", "dport", "=", ":22")
    return {port: int(count) for port, count in re.findall(r":(\d+) +\S+:22 .* segs_in:(\d+)", listing)}


@pytest.mark.network
def test_a_login_is_kept_alive_and_a_keystroke_wakes_the_same_shell(vm):
    vm.start_sshd()
    login = vm.login(*OFTEN)
    before = login.run(f"KEPT=yes; {WHO}")
    vm.park()
    assert vm.gateway("sshd-session").mode == "copy", vm.status().gateways
    assert " 0% packet loss" in on_client("ping", "-c3", "-i0.2", vm.name)
    vm.stays_parked(5)
    assert login.run(WHO) == before
    assert "sshd-session needs the VM for a keystroke or other input from 198.18.0.2" in vm.woke()


@pytest.mark.parametrize("ends", ["client", "server", "both"])
def test_keepalives_are_answered_for_several_logins(vm, ends):
    vm.start_sshd("-oClientAliveInterval=1" if ends != "client" else "")
    vm.run("useradd -m -p '*' -s /bin/bash ann && cp -r /root/.ssh /home/ann && chown -R ann /home/ann")
    logins = [vm.login(*(OFTEN if ends != "server" else ()), user=user) for user in ("root", "ann", "ann")]
    before = [login.run(WHO) for login in logins]
    copies = [gateway for gateway in vm.park().gateways if gateway.mode == "copy"]
    assert len(copies) == 3
    received = segments_received()
    vm.stays_parked(5)
    assert [now - received[port] >= 2 for port, now in segments_received().items()] == [True] * 3
    assert [login.run(WHO) for login in logins] == before


@pytest.mark.parametrize("wrapper", ["{}", "TERM=xterm tmux new '{}'"])
def test_a_foreground_job_stays_in_the_foreground(vm, wrapper):
    vm.start_sshd()
    login = vm.login(*KEEPALIVES)
    login.type(wrapper.format("python3 /gateways/job.py") + "\n")
    login.expect(b"ready")
    vm.policy(copy_max="16M")  # The job is far larger, and is no part of the copy.
    vm.park()
    assert vm.gateway("sshd-session").mode == "copy", vm.status().gateways
    vm.stays_parked(3)
    login.type("report\n")
    login.expect(b"foreground=True.{1,9}signals=0")


def test_a_new_login_wakes_the_vm_and_the_server_can_restart_afterwards(vm):
    vm.start_sshd()
    old = vm.login(*OFTEN)
    vm.park()
    vm.stays_parked(2)
    assert vm.login().run("echo new") == "new"
    assert vm.woke().startswith("TCP connection from 198.18.0.2")
    vm.run("kill $(cat /run/sshd.pid)")
    eventually(lambda: not vm.run("ss -Hltn"))
    vm.start_sshd()
    assert old.run("echo old") == "old"


def test_two_vms_whose_gateways_have_the_same_pids_are_both_copied(make_vm):
    vms = [make_vm(), make_vm()]
    for vm in vms:
        vm.start_sshd()
        vm.run("echo 5000 > /proc/sys/kernel/ns_last_pid")
    logins = [vm.login(*OFTEN) for vm in vms]
    first, second = (vm.park() and vm.gateway("sshd-session") for vm in vms)
    assert (first.mode, second.mode, first.pids) == ("copy", "copy", second.pids)
    for vm, login in zip(vms, logins, strict=True):
        vm.stays_parked(2)
        assert login.run("echo here") == "here"


@pytest.mark.long
def test_a_hundred_logins_park_and_stay_parked(vm):
    vm.start_sshd()
    many_logins_stay_parked(vm)
