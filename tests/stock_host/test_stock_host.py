"""One host's life, in order: from the quick start to the package's removal."""

import json
import re
import time

import pytest

from seamless.linux.programs import ProgramFailed, run
from seamless.sink.shared_container import UNUSED_SECONDS
from tests.driving import eventually
from tests.stock_host.image import GUEST_ADDRESS, INTERFACE
from tests.stock_host.machine import SLOW_SECONDS
from tests.stock_host.operating import ROOT, package

pytestmark = [pytest.mark.long, pytest.mark.timeout(3 * SLOW_SECONDS)]
APT = "export DEBIAN_FRONTEND=noninteractive; apt -y"
CLOCKSOURCE = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
FIREWALL = "nft -s list ruleset; iptables-legacy-save | sed '/^#/d'; sysctl net.ipv4.ip_forward"
QEMU = "$(cat /run/libvirt/qemu/web1.pid)"
PARK_SECONDS = 20


def modes(status):
    return {each["name"]: each["mode"] for each in status["gateways"]}


def test_the_host_is_as_users_have_it(stock):
    xml = stock.run("virsh dumpxml web1")
    assert all(part in xml for part in ("<domain type='kvm'", "network='default'", "filter='clean-traffic'"))
    assert stock.run("stat -fc %T /sys/fs/cgroup") == "cgroup2fs"
    assert stock.run(f"cat /proc/{QEMU}/attr/current").endswith("(enforce)")
    assert "/dev/vhost-net" in stock.run(f"ls -l /proc/{QEMU}/fd")
    assert GUEST_ADDRESS in stock.run("virsh net-dhcp-leases default")
    assert not stock.succeeds("command -v cc || command -v dockerd || swapon --show | grep .")


def test_the_quick_start_parks_a_vm_and_leaves_the_firewall_alone(operator):
    blocks = re.findall(r"```sh\n(.*?)\n```", (ROOT / "docs/quick-start.md").read_text(), re.DOTALL)
    first, with_agent = blocks[0].splitlines(), next(each for each in blocks if "agent" in each).splitlines()
    assert len(first) <= 5
    firewall = operator.run(FIREWALL)
    operator.send(package("seamless"))
    for commands, guest in ((first, "none"), ([*with_agent, first[-1]], "agent")):
        for command in commands:
            print(f"# {command}", operator.run(f"yes | {command} 2>&1")[-3000:], sep="\n")
            assert operator.run("systemctl is-active seamless seamless-wake").split() == ["active"] * 2
        operator.note_parked(status := operator.status())
        assert (status["guest"], operator.run(FIREWALL)) == (guest, firewall)
        assert " 0% packet loss" in operator.run(f"ping -c3 -W20 {GUEST_ADDRESS}")
        operator.stays_parked(5)
        assert "nginx" in operator.run(f"curl -sSm 300 http://{GUEST_ADDRESS}/")
        assert operator.status()["last_wake"]["kind"] == "traffic"
        operator.run("seamless policy web1 --set update_window=off")  # At night it would wake a later test's park.
        operator.settle()
    assert operator.in_guest("env -i PATH=/usr/bin:/bin seamless-agent --version").startswith("seamless-agent ")


def test_the_readme_leads_from_observing_to_why_a_vm_does_not_park(operator):
    block = re.search(r"```sh\nscripts/package.*?\n(.*?)\n```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    operator.run("mkdir dist; ln seamless_*.deb dist/")
    operator.opened.callback(operator.run, "seamless policy web1 --idle-after off")
    printed = {}
    for line in block.splitlines():
        command = line.partition("#")[0]
        if command.startswith("seamless why"):
            operator.in_guest("seamless-agent inhibit --for 1h --why backup")
            operator.opened.callback(operator.in_guest, "seamless-agent inhibit --end")
            eventually(lambda: "backup" in operator.run("sleep 5; seamless why web1"), SLOW_SECONDS)
        printed[command.split()[1]] = output = operator.run(f"yes | {command} 2>&1")
        print(f"# {command}", output[-3000:], sep="\n")
    assert re.search(r"^web1 ", printed["report"], re.MULTILINE)
    assert "backup" in printed["why"]


def test_the_package_has_its_manual_completions_and_metrics(operator):
    # Like a container, the host's image leaves man pages out when it unpacks a package.
    listing = run("dpkg-deb", "--contents", package("seamless"))
    assert all(page in listing for page in ("man1/seamless.1.gz", "man5/seamless.toml.5.gz"))
    words = "COMP_WORDS=(seamless park w); COMP_CWORD=2"
    completion = f". /usr/share/bash-completion/completions/seamless; {words}; _seamless_completion seamless"
    assert operator.run(f"{completion}; echo $COMPREPLY") == "web1"
    metrics = operator.run("setpriv --reuid=nobody curl -sS http://127.0.0.1:9477/metrics")
    assert 'seamless_failures_total{operation="park",vm="web1"} 0.0' in metrics
    operator.run("/usr/lib/seamless/bin/python -Ic 'import etcd3gw, seamless.network.openflow'")


@pytest.mark.parametrize("strategy", ["swap", "ram", "disk"])
@pytest.mark.parametrize("clock", ["kvm-clock", "tsc"])
def test_a_login_survives_a_park_and_no_clock_counts_it(operator, clock, strategy):
    if strategy == "disk":
        with pytest.raises(ProgramFailed, match="nwfilter"):
            operator.park(strategy)
        change = "virsh update-device web1 /dev/stdin --live"
        operator.run(change, re.sub("<filterref.*", "", INTERFACE).encode())
        operator.opened.callback(operator.run, change, INTERFACE.encode())
    login = operator.login()
    assert login.run(f"echo {clock} > {CLOCKSOURCE}; cat {CLOCKSOURCE}") == clock
    shell, before, started = login.run("echo $$"), login.run("cat /proc/uptime"), time.monotonic()
    assert modes(operator.park(strategy))["sshd-session"] == "copy"
    assert " 0% packet loss" in operator.run(f"ping -c3 -W10 {GUEST_ADDRESS}")
    operator.stays_parked(PARK_SECONDS)

    assert login.run("echo $$") == shell
    counted_seconds = float(login.run("cat /proc/uptime").split()[0]) - float(before.split()[0])
    assert 0 < counted_seconds < time.monotonic() - started - PARK_SECONDS
    operator.settle()
    print(verdicts := login.run("dmesg | grep -iE 'clocksource|tsc' | tail"))
    # A new QEMU may set the TSC less exactly than the guest's kernel demands, as after any restore or migration.
    is_given_up = strategy == "disk" and "Marking TSC unstable" in verdicts
    assert login.run(f"cat {CLOCKSOURCE}") == ("kvm-clock" if is_given_up else clock)
    assert abs(int(login.run("date +%s")) - int(operator.run("date +%s"))) < PARK_SECONDS / 2
    assert "0" in login.run("journalctl -b | grep -ciE 'watchdog timeout|soft lockup|rcu.*stall'").split()


def test_a_park_loses_no_frame_to_vhost_net(operator):
    operator.run(f"systemd-run --unit=pings -p StandardOutput=file:/run/pings ping -i2 -w3000 {GUEST_ADDRESS}")
    operator.opened.callback(operator.run, "systemctl stop pings")
    operator.park()
    operator.settle()
    answered = {int(number) for number in re.findall(r"bytes from.*icmp_seq=(\d+)", operator.run("cat /run/pings"))}
    assert set(range(1, max(answered) - 3)) - answered == set()


def test_zswap_and_a_swappiness_of_0_keep_no_more_of_the_vm(operator):
    set_up = "echo {} > /sys/module/zswap/parameters/enabled; sysctl vm.swappiness={}".format
    operator.run(set_up(1, 0))
    operator.opened.callback(operator.run, set_up(0, 60))
    status = operator.park()
    assert status["resident_bytes"] - status["sink_bytes"] < 64 << 20
    assert operator.run("cat /sys/fs/cgroup/machine.slice/*web1.scope/libvirt/memory.zswap.current") == "0"
    operator.settle()


@pytest.mark.parametrize(
    ("do", "undo", "named"),
    [
        ("echo 1M > {0}", "echo max > {0}", "machine.slice/memory.swap.max"),
        ("echo 'lock_manager = \"lockd\"' >> {1}", "sed -i '$d' {1}", "leases"),
    ],
)
def test_what_stands_in_the_way_is_named(operator, do, undo, named):
    files = ("/sys/fs/cgroup/machine.slice/memory.swap.max", "/etc/libvirt/qemu.conf")
    operator.run(do.format(*files))
    operator.opened.callback(operator.run, undo.format(*files))
    with pytest.raises(ProgramFailed, match=named):
        operator.park()


def test_an_idle_vm_parks_by_its_policy(operator):
    # What an idle guest does takes a good part of its CPU inside an emulated host.
    operator.run("seamless policy web1 --idle-after 20s --set busy_cpu=90%")
    operator.await_state("paused")
    eventually(lambda: any(kind == "parked" and "idle" in text for kind, text in operator.events()), SLOW_SECONDS)
    operator.run("seamless policy web1 --idle-after off")
    operator.settle()


def test_a_sink_keeps_its_limits_and_its_profile_through_a_reload_of_systemd(operator):
    login = operator.login()
    shell = login.run("echo $$")
    operator.park()
    operator.run("systemctl daemon-reload")
    first = operator.run("pgrep -nxf 'sleep infinity'")
    cgroup = operator.run(f"cut -d: -f3 /proc/{first}/cgroup")
    assert re.fullmatch(r"/system.slice/docker-\w+.scope/seamless-\w+", cgroup)
    limits = operator.run(f"cd /sys/fs/cgroup{cgroup}; cat memory.max memory.swap.max pids.max cpu.max ../pids.max")
    memory, *others = limits.splitlines()
    assert others == [str(int(memory)), "4096", "100000 100000", "4194304"]
    assert operator.run(f"cat /proc/{first}/attr/current") == "docker-default (enforce)"
    assert login.run("echo $$") == shell
    operator.settle()


def test_a_parked_login_outlasts_a_restart_and_an_upgrade(operator, tmp_path):
    run("dpkg-deb", "--raw-extract", package("seamless"), tmp_path / "next")
    run("sed", "-i", "s/^Version: .*/&+next/", tmp_path / "next/DEBIAN/control")
    run("dpkg-deb", "-Znone", "--build", tmp_path / "next", tmp_path / "next.deb")
    upgrade, login = operator.send(tmp_path / "next.deb"), operator.login()
    shell = login.run("echo $$")
    operator.park()
    for change in ("systemctl restart seamless", f"{APT} install {upgrade}"):
        daemon = operator.run(main_pid := "systemctl show -P MainPID seamless")
        operator.run(change)
        assert operator.run(main_pid) != daemon
        operator.stays_parked(PARK_SECONDS)
    assert operator.run("dpkg-query -Wf '${Version}' seamless").endswith("+next")
    assert login.run("echo $$") == shell
    operator.settle()


def test_a_parked_guest_that_cannot_go_to_disk_is_shut_down_in_good_order_with_its_host(operator, stock):
    """Its NIC has an nwfilter."""
    operator.in_guest("systemd-run --remain-after-exit -p 'ExecStop=/usr/bin/touch /root/stopped' true")
    operator.park()
    stock.run("systemd-run --on-active=2 systemctl poweroff")
    stock.process.wait(SLOW_SECONDS)
    stock.stop()
    stock.start()
    stock.await_guest()
    assert operator.in_guest("ls /root") == "stopped"
    findings = json.loads(operator.run("seamless doctor web1 --json"))
    assert [each for each in findings if each["level"] != "ok"] == []


def test_removing_the_package_wakes_the_vm_and_leaves_nothing_running(operator):
    login = operator.login()
    shell = login.run("echo $$")
    operator.park()
    operator.run(f"{APT} purge seamless")
    assert operator.run("virsh domstate web1") == "running"
    assert login.run("echo $$") == shell
    left = "pgrep -af '/usr/lib/seamles[s]|sleep infinit[y]'; ls -d /usr/lib/seamles[s] /sys/class/net/sl[io]-*"

    def leftovers():
        return operator.run(f"set +e; sleep 5; {left} 2>/dev/null; true")

    eventually(lambda: not leftovers(), 180, leftovers)
    eventually(lambda: not operator.run("sleep 5; ls /var/lib/docker/containers"), UNUSED_SECONDS + 180)


def test_the_clients_and_the_agents_packages_run(operator):
    operator.run(f"{APT} install {operator.send(package('seamless-client'))}")
    with pytest.raises(ProgramFailed, match="no daemon is listening"):
        operator.run("seamless status")
    operator.in_guest(
        "systemctl disable --now seamless-agent; rm /etc/systemd/system/seamless* /usr/bin/seamless-agent"
    )
    operator.in_guest("cat > agent.deb; dpkg -i agent.deb", package("seamless-agent").read_bytes())
    assert "/usr/bin/seamless-agent serve" in operator.in_guest("systemctl status seamless-agent")
