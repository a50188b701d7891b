"""Automatic parking on a real guest, and taking a guest on."""

import json
import sys
import time

import pytest

from seamless.lab import layout, network
from seamless.linux.programs import run
from tests.driving import eventually
from tests.vm.real_vm import PATIENT, seamless, virsh

NAT = """<network><name>nat</name><forward mode='nat'/><bridge name='virbr0' stp='off'/>
<ip address='198.19.2.1' prefix='24'><dhcp><range start='198.19.2.10' end='198.19.2.10'>
<lease expiry='2' unit='minutes'/></range></dhcp></ip></network>"""


def test_a_vm_with_an_idle_login_parks_by_itself_wakes_on_use_and_parks_again(vm):
    login = vm.login(*PATIENT)
    assert seamless("policy", vm.name, "--idle-after", "20s").returncode == 0
    vm.opened.callback(seamless, "policy", vm.name, "--unset", "idle_after")
    vm.await_state("parked")
    vm.park()
    # Work with no traffic and no terminal output keeps it awake, and `why` names the signal.
    login.run("(sh -c 'until [ -e /tmp/built ]; do :; done' >/dev/null 2>&1 &)")
    vm.woke()
    time.sleep(27)
    assert "CPU" in seamless("why", vm.name).stdout
    assert len(vm.events("parked")) == 1
    login.run("touch /tmp/built")
    vm.await_state("parked")


def test_the_vm_is_awake_for_a_systemd_timer(vm):
    vm.policy(wake_lead="5s")
    due = int(time.time()) + 45  # The park must be over by then, also on a busy machine.
    vm.run(f"systemd-run -q -u report --on-calendar=@{due} --timer-property=AccuracySec=1s sh -c 'date +%s > /tmp/ran'")
    vm.park()
    vm.await_state("running")
    assert "report.timer" in vm.woke()
    time.sleep(max(0, due - time.time()))
    assert int(vm.run("until [ -s /tmp/ran ]; do sleep 0.5; done; cat /tmp/ran")) >= due


@pytest.mark.long
def test_the_vm_is_awake_for_a_cron_job(vm):
    due = time.gmtime(time.time() + 180)
    vm.run(f"echo '{due.tm_min} {due.tm_hour} * * * root date +\\%M > /tmp/cron-ran' > /etc/cron.d/report")
    vm.opened.callback(vm.run, "rm /etc/cron.d/report")
    vm.park()
    vm.await_state("running", 180)
    assert "/etc/cron.d/report" in vm.woke()
    assert int(vm.run("until [ -s /tmp/cron-ran ]; do sleep 1; done; cat /tmp/cron-ran", timeout=180)) == due.tm_min


def test_a_dhcp_lease_on_libvirts_nat_network_is_renewed_in_time(vm, tmp_path):
    (tmp_path / "nat.xml").write_text(NAT)
    virsh("net-create", tmp_path / "nat.xml")
    vm.opened.callback(virsh, "net-destroy", "nat")
    vm.run(
        "printf '[Match]\\nName=eth1\\n[Network]\\nDHCP=ipv4\\n' > /etc/systemd/network/nat.network; networkctl reload"
    )
    virsh("attach-interface", vm.name, "network", "nat", "--model=virtio", "--mac=52:54:00:5e:01:01")
    vm.opened.callback(eventually, lambda: "nat" not in virsh("domiflist", vm.name))
    vm.opened.callback(virsh, "detach-interface", vm.name, "network")

    def lease():
        return virsh("-q", "net-dhcp-leases", "nat")[:19]

    first = eventually(lease, 60)
    vm.park()
    vm.await_state("running")
    assert "lease" in vm.woke()
    eventually(lambda: lease() > first, 50)
    vm.park()  # Each park has a fresh lease, or the next renewal could fall into it.
    assert run(*layout.on_host(), "curl", "-sI", "--noproxy", "*", "198.19.2.10").startswith("HTTP/1.1 200")
    assert vm.woke().startswith("TCP connection from 198.19.2.1 ")


def test_a_guest_without_the_agent_is_taken_on_with_the_documented_commands(vm, tmp_path):
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").write_text(f"Host {vm.name}\nUser root\nIdentityFile {layout.SSH_KEY}\n")
    (tmp_path / ".ssh/known_hosts").write_text(f"{vm.name} {layout.SSH_HOST_KEY.with_suffix('.pub').read_text()}")
    operator = (*network.on_client(), "env", f"HOME={tmp_path}", sys.executable, "-m", "seamless")

    removed = seamless("agent", "uninstall", vm.name, program=operator)
    assert removed.returncode == 0, removed.stderr
    assert not vm.run("find /usr/local /etc/systemd /run -name 'seamless-agent*'")
    eventually(lambda: "org.seamless" not in virsh("dumpxml", vm.name))
    assert "seamless agent install vm1" in seamless("doctor", vm.name).stdout

    installed = seamless("agent", "install", vm.name, "--json", program=operator)
    assert installed.returncode == 0, installed.stderr
    assert not json.loads(installed.stdout)["restart_needed"]
    doctor = seamless("doctor", vm.name, program=(*layout.on_host(), sys.executable, "-m", "seamless"))
    assert doctor.returncode == 0, doctor.stdout
    login = vm.login(*PATIENT)
    vm.park()
    assert login.run("echo taken on") == "taken on"
