"""What a guest's users see of parking, and how they keep their VM awake."""

import contextlib
import re

import pytest

from seamless.client import Refused, SeamlessError
from tests.driving import eventually, on_client

AGENT = "python3 /run/host/agent"


@pytest.fixture
def ann(vm):
    """Runs a command as an ordinary user, in a session that ends with it."""
    vm.run("useradd -m -p '*' -s /bin/bash ann && cp -r /root/.ssh /home/ann && chown -R ann /home/ann")
    vm.start_sshd()

    def run(command, *options, **given):
        return on_client("ssh", "-oBatchMode=yes", *options, f"ann@{vm.name}", *filter(None, [command]), **given)

    return run


def test_a_user_is_told_of_parking_and_keeps_the_vm_awake_for_a_time(vm, ann):
    def journal():
        return (vm.folder / "shared/agent.log").read_text()

    assert "seamless-agent inhibit --for 8h" in ann("", "-tt", stdin=b"exit\n")
    assert ann("echo only this 2>&1") == "only this\n"
    assert "seamless" not in ann("true", "-tt")
    assert re.fullmatch(r"Agent: +running\nSince boot: +never parked\nInhibited by: +nothing\n", ann(f"{AGENT} status"))

    assert "stays awake until" in ann(f"{AGENT} inhibit --for 8h --why 'long build'")
    vm.run("pkill -KILL -u ann || true; kill -KILL $(cat /run/agent.pid)")

    def is_back():
        with contextlib.suppress(SeamlessError):
            return "long build (ann, until " in ann(f"{AGENT} status")

    eventually(is_back)
    with pytest.raises(Refused, match=r"inhibits parking: long build \(ann, until "):
        vm.park()
    assert vm.run(f"{AGENT} inhibit --end") == "You have no timed inhibitor to end."
    assert "only root" in ann(f"{AGENT} inhibit --end --all 2>&1 || true")
    assert ann(f"{AGENT} inhibit --end").startswith("Ended: long build")

    vm.park()
    vm.stays_parked(2)
    vm.wake()
    seconds = eventually(lambda: re.search(r"was parked at .*\n.* woke at .*, after (\S+) s parked", journal()))[1]
    assert 1.5 <= float(seconds) < 30

    hook = vm.root / "etc/seamless-agent/before-park.d/queue"
    hook.parent.mkdir(parents=True)
    hook.write_text("#!/bin/sh\necho jobs are queued; exit 1\n")
    hook.chmod(0o755)
    with pytest.raises(SeamlessError, match="jobs are queued"):
        vm.park()
    eventually(lambda: re.search(r"A park was called off.*jobs are queued", journal()))
    print(shown := ann(f"{AGENT} status"))
    assert f"1 park, {seconds} s in all; 1 park called off" in shown
