"""The agent's own code on ordinary processes. Needs root, but no lab and no CRIU."""

import os

import pytest

from seamless.guest_agent import checkpoint, graft, groups, hooks
from seamless.guest_agent.requests import Requests
from seamless.linux import cgroups, procfs
from tests.agent.guest import Gateway


def _dump_nothing(original, _files, folder, _timeout_seconds):
    folder.mkdir(parents=True)
    cores = (f"core-{tid}" for tid in procfs.threads(original.pid))
    for name in ("pages-1", f"mm-{original.pid}", f"pagemap-{original.pid}", *cores):
        (folder / f"{name}.img").touch()


@pytest.fixture
def start_gateway(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(checkpoint, "dump", _dump_nothing)
    monkeypatch.setattr(graft, "_CONNTRACK", str(tmp_path / "no conntrack"))
    cgroup = cgroups.cgroups_of(os.getpid())[cgroups.UNIFIED] / f"agent-test-{os.getpid()}"
    cgroup.mkdir()
    started = []
    monkeypatch.setattr(procfs, "pids", lambda: [gateway.pid for gateway in started])

    def start(*features):
        started.append(Gateway(cgroup, *features))
        return started[-1]

    yield start
    for gateway in started:
        gateway.close()
    for folder in (*cgroup.glob("seamless-*"), cgroup):
        folder.rmdir()


@pytest.fixture
def tell(monkeypatch):
    """Make a request of the agent. The hooks of the machine that runs the tests are left out."""
    monkeypatch.setattr(hooks, "before_park", lambda: None)
    handlers = Requests(keep_clock=True).handlers()
    return lambda request: handlers[type(request)](request)
