"""The configuration file and the overrides of `seamless policy`."""

import ast
import inspect
import json
import re
import socket
import tomllib
from datetime import time
from ipaddress import ip_network
from pathlib import Path

import pytest
from typer.testing import CliRunner

from seamless.cli.config import app
from seamless.config import file as config
from seamless.config.file import Config, describe, load_config
from seamless.config.hours import Hours
from seamless.config.settings import (
    MIB,
    DaemonSettings,
    FleetSettings,
    SinkServerSettings,
    VmSettings,
)
from seamless.config.values import ProbeReply
from seamless.protocol.errors import Refused

FIXTURE = Path(__file__).parents[2] / "fixtures/v1/seamless.toml"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "seamless.toml"


def test_version_1_opens():
    loaded = load_config(FIXTURE)
    assert loaded.daemon == DaemonSettings(
        socket=Path("/run/seamless-v1/api.sock"),
        state_dir=Path("/srv/seamless"),
        run_dir=Path("/run/seamless-v1"),
        libvirt_uri="qemu+unix:///system",
        docker_host="unix:///run/docker.sock",
        ovs_run_dir=Path("/var/run/openvswitch"),
        sink_image="registry.example/seamless-sink:1",
        cgroup_parent="seamless.slice",
        metrics_listen="[::1]:9500",
        log_level="debug",
        log_format="json",
        max_concurrent_parks=2,
        memory_reserve_bytes=2048 * MIB,
        sample_interval_seconds=2,
    )
    assert loaded.for_vm("other", {}) == VmSettings(
        owners=("alice", "@developers"),
        strategy="ram",
        copies="off",
        copy_max_bytes=128 * MIB,
        guard_processes=("java", "postgresql*.service"),
        ignore_processes=("@background", "telegraf"),
        copy_processes=("rsyslogd",),
        hold_deadline_seconds=2.5,
        resident_target_bytes=72 * MIB,
        idle_after_seconds=900,
        observe_only=True,
        ignore_sources=(ip_network("192.0.2.7/32"), ip_network("2001:db8::/64")),
        probe_replies=(ProbeReply(22), ProbeReply(80, 200, "parked")),
        max_park_seconds=5400,
        awake_hours=(Hours(time(9), time(17)), Hours(time(23, 30), time(0, 30))),
        update_window=Hours(time(23), time(1)),
        busy_cpu_percent=25,
        busy_disk_bytes_per_second=MIB,
        ignore_ports=(123, 514),
        keepalive_ports=(22, 2222),
        keepalive_min_interval_seconds=30,
        keepalive_max_bytes=256,
        heartbeat_max_bytes=512,
        skip_timers=("@housekeeping", "report-*.timer"),
        wake_for=("apt-daily-upgrade.timer",),
        wake_lead_seconds=45,
        short_park_seconds=120,
        backoff_max_seconds=14400,
    )


def test_the_manual_lists_every_key_as_it_is_declared():
    declared = []
    for kind in (DaemonSettings, SinkServerSettings, FleetSettings, VmSettings):
        body = ast.parse(inspect.getsource(kind)).body[0].body
        descriptions = [statement.value.value for statement in body[1::2]]
        for (key, default), description in zip(describe(kind()).items(), descriptions, strict=True):
            declared.append(f"| `{key}` | {f'`{default}`' if default else 'empty'} | {description} |")
    manual = (Path(__file__).parents[3] / "docs/reference/configuration.md").read_text()
    tables = re.findall(r"^\| Key \| Default .*\n.*\n((?:\|.*\n)+)", manual, re.MULTILINE)
    assert sorted("".join(tables).splitlines()) == sorted(declared)


def test_later_tables_win_and_overrides_win_over_all():
    loaded = load_config(FIXTURE)
    assert loaded.for_vm("dev-web", {}).idle_after_seconds == 90
    assert loaded.for_vm("dev-db", {}).idle_after_seconds is None
    assert loaded.for_vm("dev-db", {}).observe_only is False
    assert loaded.for_vm("dev-db", {"idle_after": "20s"}).idle_after_seconds == 20
    assert loaded.for_vm("dev-web", {"idle_after": "off"}).idle_after_seconds is None


@pytest.mark.parametrize("settings", [VmSettings(), load_config(FIXTURE).defaults])
def test_a_description_reads_back_as_overrides(settings):
    assert Config().for_vm("vm1", describe(settings)) == settings


def test_without_a_path_the_hosts_file_is_optional(file, monkeypatch):
    monkeypatch.setattr(config, "DEFAULT_PATH", file)
    assert load_config(None) == Config()
    with pytest.raises(Refused, match="No such file"):
        load_config(file)
    file.write_text('[defaults]\nidle_after = "1h"')
    assert load_config(None).defaults.idle_after_seconds == 3600


def test_a_bom_and_crlf_change_nothing(file):
    file.write_text(FIXTURE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_config(file) == load_config(FIXTURE)


def test_another_encoding_is_refused(file):
    file.write_text(FIXTURE.read_text(), encoding="utf-16")
    with pytest.raises(Refused, match="save it as UTF-8"):
        load_config(file)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ('[defaults]\n# idle_aftr\nidle_aftr = "1h"', 3, 'idle_aftr: unknown key; did you mean "idle_after"?'),
        ("[defaults]\nidle_after_seconds = 60", 2, 'did you mean "idle_after"?'),
        ("[defaults]\nidle_after = 60", 2, 'idle_after: 60 has no unit; write "60s" or "60min"'),
        ('[daemon]\nidle_after = "1h"', 2, "belongs in [defaults]"),
        ('\nlog_level = "debug"', 2, "belongs in the configuration's [daemon] table"),
        ("\n[default]", 2, 'did you mean "defaults"?'),
        ('[vm]\nmatch = "a"', 1, "write [[vm]]"),
        ('[[vm]]\nmatch = "a"\n[[vm]]\nstrategy = "ram"', 3, "names no VM"),
        ('[[vm]]\nmatch = "a"\nstrategy = "ram"\n[[vm]]\nmatch = "b"\nstrategy = "swp"', 6, 'did you mean "swap"?'),
        ("\ndaemon = { max_concurrent_parks = 0 }", 2, "whole number from 1"),
        ('[daemon]\nsocket = "api.sock"', 2, "absolute path"),
        ('[daemon]\nmetrics_listen = "9477"', 2, "127.0.0.1:9477"),
        ("[defaults]\nprobe_replies = [\n{ prt = 80 },\n]", 2, 'did you mean "port"?'),
        ('version = "2"', 1, "upgrade SEaMLESS"),
        ("version =\u00a01", 1, "no-break space"),
        ("version = 2\n[future]", 1, "upgrade SEaMLESS"),
        ("[defaults]\nidle_after = 15 min", 2, 'write idle_after = "15 min"'),
        ("[defaults]\nidle_after = \u201c1h\u201d", 2, "straight quotes"),
        ('[defaults]\nstrategy = "ram"\nstrategy = "swap"', 3, "only once"),
        ("\n[fleet]", 2, "names no etcd"),
        ('[fleet]\netcd = "http://192.0.2.7:2379"', 2, "without TLS"),
        ('[fleet]\netcd = "etcd1:2379"', 2, "https://etcd1.example:2379"),
        ('[fleet]\nca = "/ca.pem"\netcd = "https://etcd1"', 3, "add the path of certificate"),
        ('[fleet]\nname = "rack/1"', 2, "letters, digits"),
        ('[fleet]\nprefix = "seamless/"', 2, '"/seamless"'),
        ("[daemon]\nhot_spots = true", 2, "[fleet] table"),
        ("[defaults]\nwake_lead = 5\nstrategy = 1\n", 2, "wake_lead: 5 has no unit"),
        ('[daemon]\nmetrics_listen = "localhost:0"', 2, 'metrics_listen: "0" is not a port'),
        ('[defaults]\nmatch = "a"', 2, "belongs in a [[vm]] table"),
        ("[sink_server]\nvxlan_port = 0", 2, "1 to 65535"),
    ],
)
def test_a_mistake_names_its_place_and_the_fix(file, text, line, words):
    file.write_text(text)
    with pytest.raises(Refused) as refusal:
        load_config(file)
    assert str(refusal.value).startswith(f"{file}, line {line}: ")
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("idle-after", "20s", 'did you mean "idle_after"?'),
        ("idle_after", "0", 'at least "1s"'),
        ("observe_only", "maybe", "true or false"),
        ("ignore_sources", "10.0.0.5/24", 'write "10.0.0.5" or "10.0.0.0/24"'),
        ("ignore_sources", "monitor", "192.0.2.7"),
        ("keepalive_ports", "22,70000", "1 to 65535"),
        ("awake_hours", "9-5", "09:00-17:00"),
        ("awake_hours", "00:00-24:00", 'idle_after to "off"'),
        ("sink_servers", "-oProxyCommand=x", "not an SSH address"),
        ("sink_servers", "sink1:70000", "1 to 65535"),
        ("busy_cpu", "0.1", "10%"),
        ("probe_replies", "80:99", "200 to 599"),
        ("probe_replies", "80:200:" + "x" * 1001, "at most 1000 bytes"),
        ("skip_timers", "@houskeeping", 'did you mean "@housekeeping"?'),
    ],
)
def test_a_bad_override_names_the_fix(key, value, words):
    with pytest.raises(Refused, match=f"^{key}: ") as refusal:
        Config().for_vm("vm1", {key: value})
    assert words in str(refusal.value)


def test_check_prints_the_settings_in_effect(file):
    file.write_text('[[vm]]\nmatch = "dev-*"\nidle_after = "90 seconds"')
    printed = json.loads(CliRunner().invoke(app, [str(file), "--json"]).stdout)
    assert printed["daemon"]["memory_reserve"] == "512 MiB"
    assert printed["defaults"]["idle_after"] == "off"
    assert printed["vm"] == [{"match": "dev-*", "idle_after": "1m30s"}]


def test_what_check_prints_is_a_configuration(file):
    file.write_text(CliRunner().invoke(app, [str(FIXTURE)]).stdout)
    assert tomllib.loads(file.read_text())["defaults"].keys() == describe(VmSettings()).keys()
    assert load_config(file) == load_config(FIXTURE)


def test_a_fleet_needs_only_its_etcd(file):
    assert load_config(FIXTURE).fleet is None
    file.write_text('[fleet]\netcd = "http://127.0.0.1"')
    assert load_config(file).fleet == FleetSettings(("http://127.0.0.1:2379",), *[socket.gethostname()] * 2)


def test_the_tables_for_several_machines_read_back(file):
    file.write_text("""
        daemon = { openflow_socket = "/run/ryu.sock", ssh_key = "/k", known_hosts = "/h" }
        sink_server = { max_sinks = 3 }
        defaults = { sink_servers = ["sink1", "root@[2001:db8::1]:2222"] }
        [fleet]
        etcd = ["https://a:1", "https://[::1]:2/"]
        ca = "/ca"
        certificate = "/c"
        key = "/k"
        name = "kvm1"
        migration_uri = "qemu+ssh://kvm1/system"
        hot_spots = false
    """)
    loaded = load_config(file)
    assert loaded.daemon.openflow_socket == Path("/run/ryu.sock")
    assert loaded.sink_server == SinkServerSettings(max_sinks=3)
    assert loaded.defaults.sink_servers == ("sink1", "root@[2001:db8::1]:2222")
    assert (loaded.fleet.etcd, loaded.fleet.address) == (("https://a:1", "https://[::1]:2"), "kvm1")
    file.write_text(CliRunner().invoke(app, [str(file)]).stdout)
    assert load_config(file) == loaded
