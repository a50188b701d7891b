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


def test_a_vm_wakes_for_a_timer_stays_awake_for_its_job_and_parks_again(vm):
    due = int(time.time()) + 45  # The park must be over by then, also on a busy machine.
    job = "sh -c 'date +%s > /tmp/ran; sleep 8; date +%s >> /tmp/ran'"
    vm.run(f"systemd-run -q -u report --on-calendar=@{due} --timer-property=AccuracySec=1s {job}")
    vm.park()
    eventually(lambda: len(vm.events("parked")) == 2, 150, lambda: vm.api.why(vm.name))
    assert ["report.timer" in each for each in vm.events("woke")] == [True]
    began, ended = map(int, vm.run("cat /tmp/ran").split())
    assert due <= began <= ended - 8


def test_an_inhibitor_forbids_a_park_and_a_sleeping_job_gets_a_squeeze_and_then_a_pause(vm):
    vm.run("systemctl stop 'apt-daily*'")  # An upgrade would end the squeeze.
    vm.run("systemd-run -q -u guard systemd-inhibit --what=sleep --why=a-backup sleep 600")
    eventually(lambda: "a-backup" in vm.run("systemd-inhibit --list"), 60)
    assert "inhibits parking: a-backup" in seamless("park", vm.name).stderr
    login = vm.login(*PATIENT)
    awake_bytes = vm.status().resident_bytes
    login.type("systemctl stop guard; sleep 600\n")
    vm.policy(idle_after="10s")
    vm.await_state("parked", 150)
    status = vm.status()
    assert (status.strategy, virsh("domstate", vm.name)) == ("squeeze", "running")
    assert status.resident_bytes < max(awake_bytes / 2, 192 << 20)
    assert "must keep running for sleep, run by root on pts/" in seamless("why", vm.name).stdout
    login.type("\x03")
    eventually(lambda: vm.events("parked"), 150, lambda: vm.api.why(vm.name))
    assert login.run("echo back") == "back"


@pytest.mark.long
def test_the_vm_is_awake_for_a_cron_job(vm):
    due = time.gmtime(time.time() + 180)
    vm.run(f"echo '{due.tm_min} {due.tm_hour} * * * root date +\\%M > /tmp/cron-ran' > /etc/cron.d/report")
    vm.opened.callback(vm.run, "rm /etc/cron.d/report")
    vm.park()
    eventually(lambda: len(vm.events("parked")) == 2, 240, lambda: vm.api.why(vm.name))
    assert ["/etc/cron.d/report" in each for each in vm.events("woke")] == [True]
    assert int(vm.run("cat /tmp/cron-ran")) == due.tm_min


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
    eventually(lambda: len(vm.events("parked")) == 2, 150, lambda: vm.api.why(vm.name))
    assert "lease" in vm.events("woke")[0]
    assert lease() > first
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
