"""The playbooks' quick checks, which need no host."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ANSIBLE = Path(__file__).parents[2] / "ansible"
PLAYBOOKS = ("site.yml", "etcd.yml", "hosts.yml", "guests.yml", "rollback.yml", "uninstall.yml")


@pytest.fixture
def tool(tmp_path):
    def run(*command):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {**os.environ, "PATH": path, "ANSIBLE_HOME": str(tmp_path), "NO_COLOR": "1"}
        done = subprocess.run(
            command, cwd=ANSIBLE, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=500
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_ansible_lint_passes_offline(tool):
    assert "0 failure(s), 0 warning(s)" in tool("ansible-lint", "--offline")


def test_the_playbooks_parse_and_the_example_inventory_has_their_groups(tool):
    output = tool("ansible-playbook", "--inventory", "inventory.example.yml", "--syntax-check", *PLAYBOOKS)
    assert all(f"playbook: {name}" in output for name in PLAYBOOKS)
    assert "Could not match" not in output
