"""The last release, taken from git's history and put in the place of the lab's daemon, tracer and agent."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from seamless.client import Client, SeamlessError
from seamless.install.agent_bundle import build_agent, install_script
from seamless.lab import guests, layout
from seamless.linux.programs import run
from tests.driving import eventually, supervisor_stopped
from tests.victims import tracer_pid

COMMIT = "3321797"
_TREE = layout.STATE / "released"
_BUILD_AGENT = "import sys, seamless.orchestrator.agent_bundle as b; sys.stdout.buffer.write(b.build_agent())"


def python(*arguments):
    """The words that run Python with the release's packages."""
    if not _TREE.exists():
        archive = subprocess.check_output(["git", "archive", COMMIT], cwd=Path(__file__).parents[1])
        _TREE.mkdir()
        run("tar", "-x", "-C", _TREE, stdin=archive)
    return ["env", f"PYTHONPATH={_TREE}", sys.executable, "-P", *arguments]


def install_agent(vm, released):
    agent = subprocess.check_output(python("-c", _BUILD_AGENT)) if released else build_agent()
    guests.ssh(vm, f"sh -c {shlex.quote(install_script())}", stdin=agent)


def _answers():
    with contextlib.suppress(SeamlessError):
        return Client(socket=layout.SOCKET).names()


def _stop_daemon(with_tracer):
    os.kill(pid := layout.service_pid("daemon"), signal.SIGTERM)
    eventually(lambda: "zombie" in Path(f"/proc/{pid}/status").read_text(), 60)
    if with_tracer:  # The next daemon then starts its own.
        os.kill(tracer_pid("/run/seamless"), signal.SIGTERM)


@contextlib.contextmanager
def todays_daemon():
    """A new one, with a new tracer."""
    with supervisor_stopped():
        _stop_daemon(with_tracer=True)
    eventually(_answers, 60)
    yield


@contextlib.contextmanager
def daemon(own_tracer):
    """Afterwards the lab starts today's daemon again, which finds the release's tracer."""
    with supervisor_stopped(), (layout.LOGS / "daemon.log").open("ab") as log:
        _stop_daemon(with_tracer=own_tracer)
        command = python("-m", "seamless", "daemon", "--config", layout.HOSTS[0].config)
        with subprocess.Popen([*layout.on_host(), *command], stdout=log, stderr=log) as process:
            try:
                eventually(_answers, 60)
                yield
            finally:
                process.terminate()
    eventually(_answers, 60)
