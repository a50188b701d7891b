"""The real ryu-manager, with SEaMLESS's app."""

import os
import subprocess
from pathlib import Path

from seamless.linux.programs import run
from tests.driving import eventually

SOURCE = Path(__file__).parents[2]


class RyuManager:
    def __init__(self, folder, inside, *arguments):
        """`inside` is the words that run a command in the switch's network namespace."""
        program = run(str(SOURCE / "scripts/ryu"), timeout=500).strip()
        self.socket, self._log = folder / "openflow.sock", folder / "ryu.log"
        self._command = [*inside, program, "--verbose", "--ofp-listen-host=127.0.0.1", *arguments, "ryu_apps.app"]
        self.process = None

    def start(self, expect="app listens on"):
        environment = {**os.environ, "PYTHONPATH": str(SOURCE), "SEAMLESS_OPENFLOW_SOCKET": str(self.socket)}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=environment)
        eventually(lambda: expect in self.log(), 60, self.log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait(10)

    def log(self):
        """Since the last start."""
        return self._log.read_text()

    def actions(self):
        """What SEaMLESS's app has done since the last start, without the steps that only prepare the switch."""
        done = [words[0] for words in map(str.split, self.log().splitlines()) if words[1:2] == ["port"]]
        return [action for action in done if action not in ("steer", "stir")]
