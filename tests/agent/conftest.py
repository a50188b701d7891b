"""The agent's own code on ordinary processes. Needs root, but no lab."""

import os

import pytest

from seamless.guest_agent import graft, groups, hooks
from seamless.guest_agent.requests import Requests
from seamless.linux import cgroups, procfs
from tests.agent.guest import Gateway


@pytest.fixture
def start_gateway(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "_GROUPS", tmp_path / "groups")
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
