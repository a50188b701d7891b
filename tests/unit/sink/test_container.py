"""What a sink costs the host."""

import os

import pytest

from seamless.linux import cgroups, procfs
from seamless.sink.container import Sink


@pytest.mark.parametrize("name", ["memory.current", "memory.usage_in_bytes"])
@pytest.mark.parametrize("is_a_container", [False, True])
def test_its_size_follows_its_cgroup_and_has_any_shim(tmp_path, monkeypatch, name, is_a_container):
    monkeypatch.setattr(cgroups, "memory_cgroup", lambda _: tmp_path)
    monkeypatch.setattr(procfs, "anonymous_bytes", {os.getppid(): 7}.get)
    sink = Sink(str(tmp_path) if is_a_container else tmp_path.name, os.getpid(), 0)
    for charged_bytes in (100, 200):
        (tmp_path / name).write_text(f"{charged_bytes}\n")
        assert sink.resident_bytes() == charged_bytes + 7 * is_a_container
    (tmp_path / name).unlink()
    assert sink.resident_bytes() == 0


def test_anonymous_memory_is_what_the_status_shows():
    shown_bytes = procfs.size_bytes(procfs.fields("/proc/self/status")["RssAnon"])
    assert procfs.anonymous_bytes(os.getpid()) == pytest.approx(shown_bytes, abs=2 << 20)
