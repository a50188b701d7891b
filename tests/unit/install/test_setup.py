"""`seamless setup`, against a folder that stands for the host."""

import io
import json
import tarfile

import pytest

from seamless.install import host_docker, swap_file
from seamless.linux.programs import run
from seamless.protocol.errors import Refused
from seamless.sink.image import import_sink_image

MIB = 1 << 20


@pytest.fixture
def provide_docker(tmp_path, monkeypatch):
    """Returns each program that was run, with what Docker's settings were by then."""
    settings = tmp_path / "etc/docker/daemon.json"

    def provide(programs, text=None):
        ran = []
        if text is not None:
            settings.parent.mkdir(parents=True)
            settings.write_text(text)
        monkeypatch.setattr(host_docker.shutil, "which", programs.__contains__)
        monkeypatch.setattr(host_docker, "run", lambda name, *_, **__: ran.append((name, settings.read_text())))
        host_docker.provide(f"unix://{tmp_path}/none", print, tmp_path)
        return [(name, json.loads(text.removeprefix("\ufeff"))["iptables"]) for name, text in ran]

    return provide


def test_docker_is_kept_from_the_firewall_before_it_is_installed(provide_docker):
    assert provide_docker({"apt-get"}) == [("apt-get", False), ("systemctl", False)]


def test_a_harmless_docker_that_is_stopped_is_started(provide_docker):
    assert provide_docker({"dockerd"}, '\ufeff{"iptables": false}\r\n') == [("systemctl", False)]


@pytest.mark.parametrize(
    ("programs", "text", "complaint"),
    [
        ({"dockerd"}, None, "could cut VMs off the network"),
        ({"apt-get"}, '{"debug": true}', "could cut VMs off the network"),
        ({"apt-get"}, "", "could cut VMs off the network"),
        ({"apt-get"}, '{"iptables": false,}', "not a JSON object"),
        (set(), None, "Docker is missing; install it"),
    ],
)
def test_no_other_docker_is_installed_or_started(provide_docker, programs, text, complaint):
    with pytest.raises(Refused, match=complaint):
        provide_docker(programs, text)


def test_swap_is_private_and_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
    monkeypatch.setattr(swap_file, "run", lambda *words, **_: words[0] == "systemctl" or run(*words))
    for folder in ("var/lib", "etc/systemd/system"):
        (tmp_path / folder).mkdir(parents=True)
    for size_bytes, complaint in ((1 << 60, "ask for less"), (4096, "would hold no VM")):
        with pytest.raises(Refused, match=complaint):
            swap_file.provide(size_bytes, print, tmp_path)
    for _ in range(2):
        swap_file.provide(64 * MIB, print, tmp_path)
    with pytest.raises(Refused, match="already"):
        swap_file.provide(128 * MIB, print, tmp_path)
    (file,) = (tmp_path / "var/lib").iterdir()
    assert (file.stat().st_mode & 0o777, file.stat().st_size) == (0o600, 64 * MIB)
    assert b"SWAPSPACE2" in file.read_bytes()[:4096]


def test_a_file_that_is_not_the_sinks_image_is_refused(tmp_path):
    with tarfile.open(other := tmp_path / "other.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("bin/sh"), io.BytesIO())
    (cut := tmp_path / "cut.tar.gz").write_bytes(other.read_bytes()[:30])
    for file, complaint in ((other, "has no CRIU"), (cut, "cannot read"), (tmp_path / "none", "No such file")):
        with pytest.raises(Refused, match=complaint):
            import_sink_image(f"unix://{tmp_path}/docker", file, "sink:1")
