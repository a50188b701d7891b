"""The playbooks on two clean hosts, from installing to uninstalling. The tests follow one another, in this order.

SEAMLESS_LAB=ansible .venv/bin/pytest -m long tests/rollout/test_rollout.py
"""

import json
from types import SimpleNamespace

import pytest

from seamless.lab import layout
from seamless.linux.programs import ProgramFailed, run
from tests.rollout import artefacts, clean_host
from tests.rollout.clean_host import CleanHost
from tests.rollout.controller import SECRETS, entry, play, write_inventory

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

KVM1, KVM2 = HOSTS = CleanHost("kvm1", 11), CleanHost("kvm2", 12)
UNCHANGED = {"kvm1": 0, "kvm2": 0}
AS_DAEMON = "ssh -oBatchMode=yes -i /etc/seamless/id_ed25519 -oUserKnownHostsFile=/etc/seamless/known_hosts"
FAILS_THE_DOCTOR = {"seamless/doctor/kernel.py": ("_OLDEST_KERNEL = (5, 10)", "_OLDEST_KERNEL = (99, 0)")}


@pytest.fixture(scope="module")
def wheels():
    with clean_host.network():
        for host in HOSTS:
            host.boot()
        folder = layout.STATE / "wheels"
        built = SimpleNamespace(
            first=artefacts.wheel(folder, "first"),
            second=artefacts.wheel(folder, "second"),
            faulty=artefacts.wheel(folder, "faulty", FAILS_THE_DOCTOR),
        )
        groups = {"kvm_hosts": {host.name: entry(host) for host in HOSTS}, "etcd": {"kvm1": {}}}
        write_inventory({**groups, "sink_servers": {"kvm2": {}}}, seamless_wheel=built.first)
        yield built


def files(host):
    """Every file that a run could change, with its size and time."""
    places = "/etc /opt /usr /root/.ssh /var/lib/dpkg /var/lib/apt"
    return host.run(f"find {places} -name __pycache__ -prune -o ! -type d -printf '%p %s %T@ %m\\n' | sort")


def main_pid(host, unit="seamless"):
    return host.run(f"systemctl show --value --property=MainPID {unit}")


def release(host, link="current"):
    """The label that the wheel was built with."""
    return host.run(f"readlink /opt/seamless/{link}").split("+")[1].split("-")[0]


def running_release(host, unit="seamless"):
    return host.run(f"tr '\\0' ' ' < /proc/{main_pid(host, unit)}/cmdline").split("+")[1].split("-")[0]


def tracers(host):
    return host.run("grep -las 'seamless[.]sink[.]tracer' /proc/[0-9]*/cmdline || true").split()


def assert_healthy(host, label):
    assert not [each for each in json.loads(host.run("seamless doctor --json")) if each["level"] == "problem"]
    assert release(host) == running_release(host) == label


def test_check_mode_changes_nothing_on_clean_hosts(wheels):
    before = [files(host) for host in HOSTS]
    outcome = play("site.yml", "--check", "--diff")
    assert all(outcome.changed[host.name] > 10 for host in HOSTS)
    assert [files(host) for host in HOSTS] == before
    assert not SECRETS.exists()


def test_a_missing_wheel_is_named(wheels):
    outcome = play("hosts.yml", fails=True, seamless_wheel="/nowhere/seamless_vm-1-py3-none-any.whl")
    assert outcome.says("seamless_wheel must be the absolute path")
    assert outcome.changed == UNCHANGED


@pytest.mark.parametrize(("settings", "fails"), [("", True), ('{"debug": true}', True), ('{"iptables": false}', False)])
def test_no_docker_is_installed_with_settings_that_could_cut_guests_off(wheels, settings, fails):
    KVM2.run(f"mkdir /etc/docker; echo '{settings}' > /etc/docker/daemon.json")
    try:
        outcome = play("hosts.yml", "--check", fails=fails)
    finally:
        KVM2.run("rm -r /etc/docker")
    assert outcome.says("could cut bridged guests off") == fails


def test_clean_hosts_reach_a_passing_doctor(wheels):
    play("site.yml", seamless_batch=2)
    for host in HOSTS:
        assert_healthy(host, "first")
        assert host.swap_file in host.run("cat /proc/swaps").split()
        assert "-P FORWARD ACCEPT" in host.run("iptables --list-rules FORWARD")
        assert "docker0" not in host.run("ip link")
    assert "has room for" in KVM2.run("seamless sink-server --check")
    assert f'sink_servers = ["root@{KVM2.address}"]' in KVM1.run("cat /etc/seamless/seamless.toml")


def test_hosts_reach_each_other_and_etcd_with_what_they_were_given(wheels):
    assert "+first" in KVM1.run(f"{AS_DAEMON} root@{KVM2.address} seamless --version")
    uri = json.loads(KVM2.run("seamless config check /etc/seamless/seamless.toml --json"))["fleet"]["migration_uri"]
    assert KVM1.run(f"virsh --connect '{uri}' hostname") == "kvm2"
    ask = (
        'python3 -c \'import ssl, sys, urllib.request as web; tls = ssl.create_default_context(cafile="ca.crt"); '
        "sys.argv[1:] and tls.load_cert_chain(*sys.argv[1:]); "
        f'print(web.urlopen("https://{KVM1.address}:2379/v3/kv/range", b"""{{"key": "AA=="}}""", context=tls).status)\''
    )
    assert KVM2.run(f"cd /etc/seamless/fleet; {ask} own.crt own.key") == "200"
    with pytest.raises(ProgramFailed, match=r"(?i)certificate|reset|EOF|broken pipe"):
        KVM2.run(f"cd /etc/seamless/fleet; {ask}")


def test_a_second_run_changes_nothing(wheels):
    before = [(files(host), main_pid(host)) for host in HOSTS]
    assert play("site.yml", seamless_batch=2).changed == UNCHANGED
    assert play("site.yml", "--check", seamless_batch=2).changed == UNCHANGED
    assert [(files(host), main_pid(host)) for host in HOSTS] == before


def test_an_upgrade_restarts_the_daemons_and_their_idle_tracers_alone(wheels):
    def lasting(host):
        return len(tracers(host)), host.run("systemctl show --property=InvocationID seamless-wake docker")

    before = [lasting(host) for host in HOSTS]
    assert all(found for found, _ in before)
    play("hosts.yml", seamless_wheel=wheels.second, seamless_batch=2, seamless_daemon={"log_level": "debug"})
    for host in HOSTS:
        assert_healthy(host, "second")
        assert release(host, "previous") == "first"
        assert 'log_level = "debug"' in host.run("cat /etc/seamless/seamless.toml")
    assert running_release(KVM2, "seamless-sink") == "second"
    assert [lasting(host) for host in HOSTS] == before
    assert all("+second" in host.run(f"cat {tracer}") for host in HOSTS for tracer in tracers(host))


def test_a_failed_gate_rolls_its_host_back_and_spares_the_rest(wheels):
    first, spared = KVM2, KVM1  # Sink servers come first.
    config, untouched = first.run("cat /etc/seamless/seamless.toml"), (files(spared), main_pid(spared))
    outcome = play("hosts.yml", fails=True, seamless_wheel=wheels.faulty, seamless_daemon={"log_level": "error"})
    assert outcome.says("the machine is back on") and outcome.says("problem: kernel")
    assert_healthy(first, "second")
    assert running_release(first, "seamless-sink") == "second"
    assert release(first, "previous") == "first"
    assert first.run("cat /etc/seamless/seamless.toml") == config
    assert (files(spared), main_pid(spared)) == untouched


def test_rollback_restores_the_release_and_its_configuration_once(wheels):
    play("rollback.yml", seamless_wheel=wheels.second, seamless_batch=2)
    for host in HOSTS:
        assert_healthy(host, "first")
        assert "log_level" not in host.run("cat /etc/seamless/seamless.toml")
    assert play("rollback.yml", seamless_wheel=wheels.second, seamless_batch=2).changed == UNCHANGED


def test_the_package_takes_over_from_a_wheel_and_can_be_taken_back(wheels):
    run(artefacts.SOURCE / "scripts/package", folder := layout.STATE / "packages", timeout=1800)
    (package,) = folder.glob("seamless_*.deb")
    as_package = {"seamless_wheel": "", "seamless_package": package, "seamless_sink_archive": "", "seamless_batch": 2}
    KVM1.run("docker image rm seamless-sink:1")
    for playbook, program in (("hosts.yml", "/usr/lib/"), ("rollback.yml", "/opt/"), ("hosts.yml", "/usr/lib/")):
        play(playbook, **as_package)
        for host, unit in ((KVM1, "seamless"), (KVM2, "seamless"), (KVM2, "seamless-sink")):
            assert host.run(f"cat /proc/{main_pid(host, unit)}/cmdline").startswith(program)
    assert KVM1.run("dpkg-query -Wf '${Version}' seamless") == package.name.split("_")[1]
    assert play("site.yml", **as_package).changed == UNCHANGED


def test_uninstalling_leaves_nothing_of_ours_and_all_of_the_operators(wheels):
    KVM2.run("docker volume create operators")
    play("uninstall.yml")
    for host in HOSTS:
        assert host.run("find / /run -xdev -iname '*seamless*'") == ""
        assert "seamless" not in host.run("systemctl list-units --all; cat /proc/[0-9]*/cmdline 2>&1 || true").lower()
        assert host.swap_file not in host.run("cat /proc/swaps; ls -d /var/*").split()
        assert host.run("cat /root/.ssh/authorized_keys") == layout.SSH_KEY.with_suffix(".pub").read_text().strip()
        assert host.run("virsh hostname") == host.name
    assert KVM1.run("command -v dockerd etcd || ls -d /etc/docker /var/lib/docker 2>/dev/null || true") == ""
    assert KVM2.run("docker volume ls --quiet; docker images --quiet") == "operators"
    assert '"iptables": false' in KVM2.run("cat /etc/docker/daemon.json")
    assert not list((SECRETS / "hosts").iterdir())
    assert play("uninstall.yml").changed == UNCHANGED


def test_uninstalling_spares_what_the_operator_has_stored_in_etcds_folder(wheels):
    play("etcd.yml")
    KVM1.run("mkdir /var/lib/etcd/member; echo theirs > /var/lib/etcd/member/db")
    play("uninstall.yml")
    assert KVM1.run("cat /var/lib/etcd/member/db") == "theirs"


def test_an_etcd_that_is_not_debians_keeps_its_unit_and_its_ports(wheels):
    KVM1.run("apt-get -qq purge etcd-server; ln -s /bin/true /usr/local/bin/etcd")
    unit = r"[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"
    KVM2.run(f"printf '{unit}' > /etc/systemd/system/etcd.service; systemctl enable --now etcd")
    theirs, both = main_pid(KVM2, "etcd"), {host.name: entry(host) for host in HOSTS}
    write_inventory({"etcd": both}, seamless_wheel=wheels.first)
    play("etcd.yml")
    assert play("etcd.yml").changed == UNCHANGED
    assert [host.run("systemctl show --value --property=UnitFileState etcd") for host in HOSTS] == [
        "disabled",
        "enabled",
    ]
    play("uninstall.yml")
    assert main_pid(KVM2, "etcd") == theirs
