"""The host's checks, against a directory that stands for the host."""

import json
import os
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from seamless.config.file import Config
from seamless.config.settings import DaemonSettings
from seamless.doctor import denials, kernel, services
from seamless.doctor.host import check_host

MOUNTS = "/dev/vda1 / ext4 rw 0 0\ntmpfs /run tmpfs rw 0 0\n"
SOUND_HOST = {
    "proc/sys/kernel/ns_last_pid": "",
    "proc/self/ns/time": "",
    "dev/net/tun": "",
    "dev/kvm": "",
    "proc/cpuinfo": "flags\t: fpu vmx\n",
    "proc/meminfo": "MemTotal: 1 kB\nSwapTotal:      16777216 kB\n",
    "proc/sys/vm/swappiness": "60\n",
    "proc/self/mounts": f"{MOUNTS}cgroup2 /sys/fs/cgroup cgroup2 rw 0 0\n",
    "sys/fs/cgroup/cgroup.controllers": "cpu memory\n",
    "sys/fs/cgroup/machine.slice/memory.current": "",
    "sys/fs/cgroup/machine.slice/memory.swap.current": "",
}


def write(root: Path, files: dict[str, str | None]) -> None:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            (root / name).unlink()
        else:
            (root / name).write_text(text)


class Docker(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(404 if "absent" in self.path else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"ApiVersion": "1.41", "Version": "20.10", "message": ""}).encode())

    def log_message(self, format: str, *args: object) -> None:
        """A unix socket has no client address to log."""


@pytest.fixture
def root(tmp_path: Path) -> Iterator[Path]:
    write(tmp_path, dict(SOUND_HOST))
    with socketserver.UnixStreamServer(str(tmp_path / "d"), Docker) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield tmp_path
        server.shutdown()


def complaints(root: Path, **changes: object) -> dict[str, str]:
    settings = {"libvirt_uri": "test:///default", "docker_host": f"unix://{root}/d", "ovs_run_dir": root / "ovs"}
    findings = check_host(Config(DaemonSettings(**settings | changes)), root)
    assert all(bool(each.fix) == (each.level != "ok") for each in findings)
    return {each.check: each.level for each in findings if each.level != "ok"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {}),
        ({"dev/kvm": None}, {"KVM": "warning"}),
        ({"proc/cpuinfo": "flags\t: fpu\n"}, {"KVM": "warning"}),
        ({"dev/net/tun": None}, {"tap devices": "problem"}),
        ({"proc/self/ns/time": None}, {"time namespaces": "problem"}),
        ({"proc/sys/kernel/ns_last_pid": None}, {"checkpoint/restore": "problem"}),
        ({"proc/meminfo": "SwapTotal: 0 kB\n"}, {"swap": "problem"}),
        ({"proc/meminfo": "SwapTotal: 1024 kB\n"}, {"swap": "warning"}),
        ({"proc/sys/vm/swappiness": "0\n"}, {"swap": "warning"}),
        ({"sys/kernel/mm/ksm/run": "1\n"}, {"page merging": "warning"}),
        ({"sys/fs/cgroup/cgroup.controllers": "cpu\n"}, {"memory cgroup": "problem"}),
        ({"sys/fs/cgroup/machine.slice/memory.swap.current": None}, {"memory cgroup": "warning"}),
        ({"proc/self/mounts": f"{MOUNTS}cgroup /m cgroup rw,memory 0 0\n"}, {"memory cgroup": "warning"}),
        ({"proc/self/mounts": f"{MOUNTS}cgroup /m cgroup memory 0 0\n", "m/memory.memsw.usage_in_bytes": ""}, {}),
    ],
)
def test_each_lack_is_named_with_its_fix(root: Path, files: dict[str, str | None], expected: dict[str, str]) -> None:
    write(root, files)
    assert complaints(root) == expected


def test_settings_that_lead_nowhere(root: Path) -> None:
    assert complaints(root, run_dir=Path("/running/seamless")) == {"run_dir": "problem"}
    assert complaints(root, sink_image="absent:1") == {"sink image": "warning"}
    assert complaints(root, docker_host=f"unix://{root}/none") == {"Docker": "warning"}
    assert complaints(root, libvirt_uri=f"test://{root}/none.xml") == {"libvirt": "problem"}


def test_run_dir_is_judged_by_the_mounts_that_the_daemon_sees(root: Path) -> None:
    write(root, {f"proc/{os.getpid()}/mounts": f"{MOUNTS}tmpfs /private tmpfs rw 0 0\n"})
    settings = {"run_dir": Path("/private/seamless"), "socket": Path("/s")}
    assert complaints(root, **settings) == {"run_dir": "problem"}
    with socket.create_server(str(root / "s"), family=socket.AF_UNIX):
        assert complaints(root, **settings) == {}


def test_processor_and_release() -> None:
    assert [kernel.check_processor(name).level for name in ("x86_64", "aarch64")] == ["ok", "problem"]
    assert [kernel.check_release(name).level for name in ("5.4.0-9", "5.10.0", "6.1-rc1")] == ["problem", "ok", "ok"]


@pytest.mark.parametrize(
    ("filtered", "policy", "level"), [(1, "DROP", "warning"), (0, "DROP", "ok"), (1, "ACCEPT", "ok")]
)
def test_forwarding(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, filtered: int, policy: str, level: str) -> None:
    write(tmp_path, {"proc/sys/net/bridge/bridge-nf-call-iptables": f"{filtered}\n"})
    monkeypatch.setattr(services, "run", lambda *_words: f"-P FORWARD {policy}\n-A FORWARD -j DOCKER-USER\n")
    assert services.check_forwarding(tmp_path).level == level


def test_open_vswitch_must_serve_its_bridges(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(services, "run", lambda *_words: "br0\n")
    write(tmp_path, {"db.sock": ""})
    assert services.check_open_vswitch(tmp_path).level == "problem"
    write(tmp_path, {"br0.mgmt": ""})
    assert services.check_open_vswitch(tmp_path).level == "ok"


@pytest.mark.parametrize(
    ("age_hours", "message", "expected"),
    [
        (1, 'apparmor="DENIED" operation="mknod" name="/srv/org.seamless.agent.0"', "AppArmor denied"),
        (1, 'avc:  denied  { create } for name="org.seamless.agent.0"', "SELinux denied"),
        (48, 'avc:  denied  { create } for name="org.seamless.agent.0"', "AppArmor and SELinux have not"),
        (1, 'apparmor="DENIED" name="/etc/shadow"', "AppArmor and SELinux have not"),
    ],
)
def test_denials(tmp_path: Path, age_hours: int, message: str, expected: str) -> None:
    line = f"type=AVC msg=audit({time.time() - age_hours * 3600:.3f}:7): {message}\n"
    write(tmp_path, {"var/log/audit/audit.log": line})
    assert denials.check_denials(tmp_path).detail.startswith(expected)
