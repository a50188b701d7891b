"""What the stock host's operator does there, with the commands that the package gave it."""

import contextlib
import json
import shlex
import time
from pathlib import Path

from seamless.lab.clients import Login
from tests.driving import eventually
from tests.stock_host.image import GUEST_ADDRESS
from tests.stock_host.machine import SLOW_SECONDS

ROOT = Path(__file__).parents[2]


def package(name):
    (found,) = (ROOT / "dist").glob(f"{name}_*.deb")
    return found


class Operator:
    def __init__(self, host):
        self.host, self.run, self.opened = host, host.run, contextlib.ExitStack()
        self.began, self._wakes = float(host.run("date +%s")), 0

    def send(self, file):
        self.run(f"cat > {file.name}", file.read_bytes())
        return f"./{file.name}"

    def in_guest(self, script, stdin=b""):
        return self.run(f"ssh {GUEST_ADDRESS} {shlex.quote(script)}", stdin)

    def login(self):
        """It is as patient as a guest inside an emulated host needs, and the daemon is told so."""
        self.run("seamless policy web1 --set hold_deadline=30s")
        options = ("-oServerAliveInterval=5", "-oServerAliveCountMax=24")
        # Over a shared connection the terminal would have all its modes off.
        login = Login(GUEST_ADDRESS, *options, client=(*self.host.ssh, "-Snone", "-tt", "stock"))
        return self.opened.enter_context(contextlib.closing(login))

    def status(self):
        return json.loads(self.run("seamless status web1 --json"))

    def events(self, since=0):
        events = map(json.loads, self.run("seamless events web1 --json").splitlines())
        return [(each["kind"], each["message"]) for each in events if each["at"] >= max(self.began, since)]

    def park(self, strategy="swap"):
        self.note_parked(status := json.loads(self.run(f"seamless park web1 --strategy {strategy} --json")))
        return status

    def note_parked(self, status):
        print(status)
        assert status["state"] == "parked"
        self._wakes = status["wakes"]

    def stays_parked(self, seconds):
        time.sleep(seconds)
        status = self.status()
        assert (status["state"], status["wakes"]) == ("parked", self._wakes), status["last_wake"]

    def settle(self):
        """Until nothing of the park is left. No part of it may have failed."""
        self.run("seamless keep-awake web1 -- true")
        assert not [each for each in self.events() if each[0] in ("wake_failed", "connections_lost", "park_failed")]

    def await_state(self, state):
        eventually(lambda: self.run("sleep 5; virsh domstate web1") == state, SLOW_SECONDS, self.events)
