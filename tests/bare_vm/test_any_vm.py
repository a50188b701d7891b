"""Three guests that SEaMLESS has put nothing into."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

from seamless.lab import layout, network
from tests.bare_vm.conftest import VNC
from tests.driving import eventually, on_client, read_exactly
from tests.vm.real_vm import seamless, virsh

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
DAEMON = (
    f"echo $$ > {layout.RUN}/lab-daemon.pid; "
    f'exec "$0" -Pm seamless daemon --config {layout.CONFIG} >>{layout.LOGS}/daemon.log 2>&1'
)
KEEPALIVES = ("-oServerAliveInterval=15", "-oServerAliveCountMax=2")


def is_asleep(vm):
    """It is let run now and then."""
    eventually(vm.is_paused, 10, vm.status)
    return vm.status().state == "parked"


def restart_daemon(vm):
    """Its supervisor is stopped, to keep Docker so."""
    with vm.api.keep_awake(vm.name):
        os.kill(layout.service_pid("daemon"), signal.SIGKILL)
    subprocess.run([*layout.on_host(), "setsid", "--fork", "sh", "-c", DAEMON, sys.executable], check=True)
    eventually(vm.answers)


def lease_ends(vm):
    found = eventually(lambda: re.search(rf"(\d+) {vm.station.mac}", network.LEASES.read_text()), 5)
    return int(found[1])


def test_each_parks_by_policy_answers_ping_and_wakes_on_a_connection(vms):
    for vm in vms:
        vm.login(*KEEPALIVES)
        vm.policy(idle_after="50s")
    for vm, kind in zip(vms, ("none", "qemu-guest-agent", "none"), strict=True):
        eventually(lambda vm=vm: vm.events("parked"), 300, lambda vm=vm: vm.api.why(vm.name))
        assert " 0% packet loss" in on_client("ping", "-c3", "-W5", vm.name)
        assert (is_asleep(vm), vm.status().guest, vm.events("woke")) == (True, kind, [])
        assert vm.get("/index.nginx-debian.html").startswith("HTTP/1.1 200")
        assert "TCP connection from" in eventually(lambda vm=vm: vm.events("woke"))[0]


def test_the_clock_is_right_where_it_can_be_set_and_the_rest_is_told(vms):
    neither, helped, _ = vms
    assert "nothing in it can be asked to set its clock" in seamless("park", neither.name, "--dry-run").stdout
    assert "clock" not in seamless("park", helped.name, "--dry-run").stdout
    for _ in range(3):
        helped.park()
        time.sleep(10)
        told = re.search(r"Date: \w+, (.*) GMT", helped.get())[1]
        assert abs(time.mktime(time.strptime(told, "%d %b %Y %H:%M:%S")) - time.mktime(time.gmtime())) < 3


def test_a_guest_with_frozen_file_systems_is_not_parked(vms):
    virsh("domfsfreeze", name := vms[1].name)
    refusal = seamless("park", name)
    vms[1].wake()
    virsh("domfsthaw", name)
    assert "has frozen its file systems" in refusal.stderr


def test_opening_a_console_wakes_it_and_a_viewer_keeps_it_from_being_paused(vms):
    vm = vms[2]
    vm.park()
    keyboard, terminal = os.openpty()
    console = ("setsid", "--ctty", "virsh", "--connect", layout.LIBVIRT_URI, "console", vm.name)
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin, subprocess.Popen(console, stdin=stdin) as process:
        try:
            assert vm.woke() == "somebody at its console"
            keys.write(b"\x1d")
            process.wait(30)
        finally:
            process.kill()
    vm.park()
    with socket.socket(socket.AF_UNIX) as viewer:
        viewer.connect(str(VNC))
        viewer.sendall(read_exactly(viewer, 12))
        assert read_exactly(viewer, 2) == b"\1\1"  # one way to authenticate: none
        viewer.sendall(b"\1")
        read_exactly(viewer, 4)
        viewer.sendall(b"\1")
        assert vm.woke() == "somebody at its graphical console"
        assert "a VNC or SPICE viewer is open" in seamless("park", vm.name).stderr
        restart_daemon(vm)
        assert "a VNC or SPICE viewer is open" in seamless("park", vm.name).stderr
        vm.policy(idle_after="10s", backoff_max="0")
        eventually(lambda: vm.status().is_squeezed, 90, lambda: vm.api.why(vm.name))
    eventually(lambda: len(vm.events("parked")) == 3, 90, lambda: vm.api.why(vm.name))


def test_an_rdp_connection_survives_a_park(vms):
    subprocess.run(("scripts/setup", "freerdp2-x11", "xdotool", "xvfb"), check=True)
    vm, screen = vms[0], {**os.environ, "DISPLAY": ":77"}
    connection = "ss -Htn state established sport = :3389 | awk '{print $4}'"
    for command in (("Xvfb", ":77"), ("xfreerdp", f"/v:{vm.name}", "/cert:ignore", "/sec:tls", "/u:nobody", "/p:")):
        process = vm.opened.enter_context(subprocess.Popen([*network.on_client(), *command], env=screen))
        vm.opened.callback(process.terminate)
        time.sleep(3)
    client = eventually(lambda: vm.run(connection), 60)
    time.sleep(15)
    vm.park()
    time.sleep(60)
    assert (is_asleep(vm), vm.events("woke")) == (True, [])
    on_client("xdotool", "mousemove", "400", "300", "click", "1", "type", "hello", env=screen)
    assert "to port 3389" in vm.woke()
    assert (vm.run(connection), process.poll()) == (client, None)


def test_each_keeps_a_login_with_keepalives_and_its_lease_for_ten_minutes(vms):
    restart_daemon(vms[0])  # So that only the keep-alives show the first one's address.
    logins = [vm.login(*KEEPALIVES) for vm in vms]
    shells = [login.run("echo $$") for login in logins]
    for vm in vms:
        vm.policy(max_clock_lag="1h")
        vm.park()
    for _ in range(20):
        time.sleep(30)
        assert all(lease_ends(vm) > time.time() for vm in vms[:2])
    for vm, login, shell in zip(vms, logins, shells, strict=True):
        print(f"{vm.name} keeps {vm.status().resident_bytes >> 20} MiB")
        assert (is_asleep(vm), vm.events("woke")) == (True, [])
        assert login.run("echo $$") == shell
        assert f"{vm.station.ipv4}/24" in login.run("busybox ip address")


def test_the_agent_is_installed_through_qemu_guest_agent(vms):
    vm = vms[1]
    vm.run("systemctl stop ssh")
    installed = seamless("agent", "install", vm.name)
    assert (installed.returncode, "through qemu-guest-agent" in installed.stderr) == (0, True), installed.stderr
    eventually(lambda: vm.api.park(vm.name, dry_run=True).guest == "agent", 90)
    assert vm.park().guest == "agent"
    on_client("ping", "-c1", "-W5", vm.name)
    assert vm.get().startswith("HTTP/1.1 200")
