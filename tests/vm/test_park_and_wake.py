"""The main job, on a real VM."""

import email.utils
import hashlib
import json
import random
import re
import time

import pytest

from seamless.lab import layout
from seamless.lab.clients import KEEPALIVES, client_bytes_received
from seamless.linux import procfs
from seamless.linux.programs import run
from tests.driving import ask, client_counter, eventually, on_client, read_until
from tests.vm.real_vm import PATIENT, seamless, virsh

WHO = "echo $$ $KEPT $(tty) $XDG_SESSION_ID"
NOTICED = (
    "loginctl show-session $XDG_SESSION_ID -p Leader -p State -p Timestamp; "
    "systemctl show ssh -p MainPID -p NRestarts; "
    "systemctl --failed --no-legend --no-pager; cat /proc/$PPID/cgroup"
)


@pytest.mark.alone
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("later_parks_seconds", [3, pytest.param(60, marks=pytest.mark.long)])
def test_one_login_survives_ten_parks_and_nothing_in_the_guest_notices(vm, later_parks_seconds):
    login = vm.login(*KEEPALIVES)
    shell, noticed = login.run(f"KEPT=yes; {WHO}"), login.run(NOTICED)
    for seconds in [60, *[later_parks_seconds] * 9]:
        vm.park()
        assert vm.gateway("sshd-session").mode == "copy", vm.status().gateways
        (received,) = client_bytes_received(22)
        assert " 0% packet loss" in on_client("ping", "-c2", "-i0.2", vm.name)
        vm.stays_parked(seconds)
        assert client_bytes_received(22)[0] > received
        assert login.run(WHO) == shell
        vm.woke()
    eventually(lambda: login.run(NOTICED) == noticed)

    data = random.randbytes(10_000_000).hex()  # 20 MB up, then down, through the same terminal.
    login.type("stty raw -echo; echo re''ady; head -c 20000000 > /tmp/up; stty sane; echo do''ne\n")
    login.expect(b"ready")
    login.type(data)
    login.expect(b"done")
    assert login.run("md5sum < /tmp/up").startswith(hashlib.md5(data.encode()).hexdigest())
    assert login.run("cat /tmp/up; rm /tmp/up") == data
    assert int(re.search(r" mss:(\d+)", login.run("ss -Hti state established"))[1]) > 1400


@pytest.mark.alone
def test_a_new_connection_needs_no_second_syn_and_sees_the_right_time(vm):
    vm.park()
    vm.stays_parked(5)
    retransmissions = client_counter("TCPSynRetrans")
    reply, now = vm.get(), time.time()
    assert reply.startswith("HTTP/1.1 200 OK")
    assert abs(email.utils.parsedate_to_datetime(re.search(r"Date: (.*)\r", reply)[1]).timestamp() - now) <= 2
    assert client_counter("TCPSynRetrans") == retransmissions


@pytest.mark.alone
def test_the_memory_goes_to_the_host_and_comes_back_intact(vm):
    login = vm.login()
    login.run("mount --mkdir -t tmpfs -o size=600M tmpfs /run/data; head -c 500M /dev/urandom > /run/data/file")
    vm.opened.callback(login.run, "umount /run/data")
    checksum, total = login.run("cksum < /run/data/file"), login.run("grep MemTotal /proc/meminfo")

    def limits():
        names = ("memory.limit_in_bytes", "memory.high", "memory.max")
        oom = [path.read_text().split()[:2] for path in vm.cgroup().glob("memory.oom_control")]
        return [(vm.cgroup() / name).read_text() for name in names if (vm.cgroup() / name).exists()], oom

    before, available = limits(), procfs.meminfo_bytes("MemAvailable")
    status = vm.park()
    assert procfs.meminfo_bytes("MemAvailable") - available >= 500 << 20
    assert status.resident_bytes <= 100_000_000
    assert "seamless:parked" in virsh("dumpxml", vm.name)
    assert (login.run("cksum < /run/data/file"), login.run("grep MemTotal /proc/meminfo")) == (checksum, total)
    assert limits() == before
    assert "actual 1048576" in virsh("dommemstat", vm.name)
    eventually(lambda: "seamless:parked" not in virsh("dumpxml", vm.name))


@pytest.mark.alone
def test_repeated_parks_stay_within_their_target_and_keep_the_memory_and_the_time(vm):
    login = vm.login(*PATIENT)
    checksum = login.run("head -c 8M /dev/urandom > /run/file; cksum < /run/file")
    for target_mib in (52, 52, 52, 52, 20, 20, 52):  # At 20, part of what a wake uses is written out anew.
        vm.policy(resident_target=f"{target_mib} MiB")
        status = vm.park()
        assert status.resident_bytes - status.sink_bytes < target_mib + 2 << 20
        reply, now = vm.get(), time.time()
        assert abs(email.utils.parsedate_to_datetime(re.search(r"Date: (.*)\r", reply)[1]).timestamp() - now) <= 2
    assert login.run("cksum < /run/file; rm /run/file") == checksum


def test_the_balloon_spares_the_swap_what_the_guest_has_freed(vm):
    vm.run("python3 -c 'b\"x\" * (500 << 20)'")
    qemu = (layout.RUN / f"libvirt/qemu/{vm.name}.pid").read_text()

    def backed_bytes():
        return sum(procfs.size_bytes(procfs.fields(f"/proc/{qemu}/status")[name]) for name in ("RssAnon", "VmSwap"))

    before = backed_bytes()
    vm.park()
    assert before - backed_bytes() > 250 << 20
    assert "actual 1048576" in virsh("dommemstat", vm.name)


@pytest.mark.network
@pytest.mark.parametrize(("strategy", "libvirt_state"), [("ram", "paused"), ("disk", "shut off")])
def test_the_other_strategies_keep_a_login_too(vm, strategy, libvirt_state):
    login = vm.login(*PATIENT)
    shell = login.run(WHO)
    for use in (lambda: login.run("true"), vm.get):
        assert seamless("park", vm.name, "--strategy", strategy).returncode == 0
        time.sleep(3)
        assert (virsh("domstate", vm.name), vm.status().state) == (libvirt_state, "parked")
        use()
        assert login.run(WHO) == shell


def test_the_command_line_reports_and_refuses(vm):
    unknown = seamless("park", "nonesuch")
    assert (unknown.returncode, "no VM named 'nonesuch'; `seamless status` lists" in unknown.stderr) == (1, True)
    assert seamless("park").returncode == 2
    assert [seamless(verb, vm.name).returncode for verb in ("wake", "park", "park")] == [0, 0, 0]
    status = json.loads(seamless("status", vm.name, "--json").stdout)
    assert (status["name"], status["state"], status["resident_bytes"] > 0) == (vm.name, "parked", True)
    assert {("nginx", "guard"), ("sshd", "guard")} <= {(each["name"], each["mode"]) for each in status["gateways"]}
    assert seamless("wake", "--all").returncode == 0
    assert json.loads(seamless("status", vm.name, "--json").stdout)["wakes"] == status["wakes"] + 1


@pytest.mark.alone
def test_a_guest_whose_agent_has_stopped_keeps_its_login_through_keepalives_and_wakes_on_a_request(vm):
    login = vm.login("-oServerAliveInterval=4", "-oServerAliveCountMax=15")
    login.run("systemctl stop seamless-agent")
    try:
        parked = seamless("park", vm.name)
        assert (parked.returncode, "seamless agent install vm1" in parked.stdout) == (0, True), parked.stderr
        time.sleep(10)
        assert (vm.status().state, vm.status().guest, vm.events("woke")) == ("parked", "none", [])
        assert vm.get().startswith("HTTP/1.1 200")
    finally:
        login.run("systemctl start seamless-agent")
    assert vm.park().guest == "agent"


def test_too_little_swap_is_refused_with_the_cure(vm):
    login = vm.login(*PATIENT)
    # The daemon is shown a /proc/meminfo of a host whose swap is nearly full: this machine's may be in others' use.
    meminfo = layout.RUN / "meminfo"
    meminfo.write_text(re.sub(r"SwapFree:\s+\d+", "SwapFree: 1024", procfs.text("/proc/meminfo")))
    run(*layout.on_host(), "mount", "--bind", meminfo, "/proc/meminfo")
    try:
        refusal = seamless("park", vm.name)
    finally:
        run(*layout.on_host(), "umount", "/proc/meminfo")
    assert (refusal.returncode, "1 MiB of free swap" in refusal.stderr, "swapon" in refusal.stderr) == (1, True, True)
    assert login.run("echo unharmed") == "unharmed"


def test_systemd_never_restarts_a_confined_or_watched_unit(vm):
    vm.start_unit("confined", "epoll", port=7000, properties=["DynamicUser=yes", "PrivateTmp=yes", "Restart=always"])
    vm.start_unit(
        "watched", "epoll", "watchdog", port=7001, properties=["WatchdogSec=6", "NotifyAccess=all", "Restart=always"]
    )
    links = [vm.connect(7000), vm.connect(7001)]
    pids = [ask(link, "pid") for link in links]
    vm.park()
    modes = {each.ports: (each.mode, "watchdog" in each.reason) for each in vm.status().gateways}
    assert (modes["tcp/7000",], modes["tcp/7001",]) == (("copy", False), ("guard", True))
    vm.stays_parked(8)
    assert ask(links[0], "set colour gold") == "stored"
    assert [ask(link, "pid") for link in links] == pids
    assert ask(links[0], "get colour") == "gold"
    assert vm.run("sleep 4; systemctl show confined watched -p NRestarts --value").split() == ["0", "0"]


def test_a_port_that_systemd_holds_is_guarded(vm):
    vm.run(
        "cd /run/systemd/system; printf '[Socket]\\nListenStream=7007\\nAccept=yes\\n' > echo.socket; "
        "printf '[Service]\\nExecStart=cat\\nStandardInput=socket\\n' > echo@.service; systemctl start echo.socket"
    )
    vm.opened.callback(vm.run, "systemctl stop echo.socket")
    vm.park()
    assert "PID 1 is never copied" in vm.gateway("systemd").reason
    link = vm.connect(7007)
    assert ask(link, "activated") == "activated"
    vm.park()
    assert ask(link, "again") == "again"


@pytest.mark.long
@pytest.mark.timeout(2400)
def test_a_connection_works_after_half_an_hour(vm):
    vm.start_unit("store", "epoll", port=7000)
    vm.policy(keepalive_ports="22,7000")
    login, link = vm.login(*KEEPALIVES), vm.connect(7000)
    shell = login.run(WHO)
    vm.park()
    for _ in range(180):
        assert ask(link, "ping") == "pong"
        vm.stays_parked(10)
    assert ask(link, "later 20") == "set"  # A deadline that is set in the sink.
    sink_clock = float(ask(link, "clock"))
    assert login.run(WHO) == shell
    assert float(ask(link, "clock")) >= sink_clock
    assert read_until(link) == b"timer\n"
    fresh = vm.connect(7000)
    assert (ask(fresh, "later 2"), read_until(fresh)) == ("set", b"timer\n")
    assert vm.login().run("echo new") == "new"
