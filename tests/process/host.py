"""The daemon of the process tier, among the lab's real Docker and switch."""

import os
import subprocess
import sys

from seamless.client import Client
from seamless.lab import layout
from seamless.protocol.errors import SeamlessError
from tests.driving import eventually

FOLDER = layout.STATE / "process-tier"
FAULTS = FOLDER / "faults"
RUN = "/run/seamless/process-tier"


class DaemonHost:
    def __init__(self):
        FAULTS.mkdir(parents=True)
        self.socket = layout.RUN / "process-tier.sock"
        self.config = FOLDER / "seamless.toml"
        self.journal = FOLDER / "state/journal.db"
        self.log = layout.LOGS / "process-tier.log"
        self.api = Client(socket=self.socket)
        self.configure()
        self.start()

    def configure(self, daemon="", rest=""):
        self.config.write_text(
            f'[daemon]\nsocket = "{self.socket}"\nstate_dir = "{self.journal.parent}"\nrun_dir = "{RUN}"\n'
            f'docker_host = "{layout.DOCKER_HOST}"\novs_run_dir = "{layout.OVS_RUN}"\n'
            f'metrics_listen = "127.0.0.1:9478"\nsample_interval = "1s"\n{daemon}\n'
            # A namespace sees the whole machine's CPU and disk counters.
            '[defaults]\nupdate_window = "off"\nstrategy = "ram"\n'
            f'busy_cpu = "1000%"\nbusy_disk = "100 GiB/s"\n{rest}\n'
        )

    def start(self):
        command = [*layout.on_host(), sys.executable, "-m", "tests.process.daemon", self.config]
        with self.log.open("ab") as log:
            environment = {**os.environ, "SEAMLESS_FAULTS": str(FAULTS)}
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        eventually(self._answers, 30, self.log.read_text)

    def _answers(self):
        try:
            self.api.names()
        except SeamlessError:
            return False
        return True

    def kill(self):
        self.process.kill()
        self.process.wait(10)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0

    def arm(self, point, action):
        (FOLDER / "draft").write_text(str(action))
        (FOLDER / "draft").rename(FAULTS / point)

    def fired(self, point):
        return not (FAULTS / point).exists()

    def disarm(self):
        for point in FAULTS.iterdir():
            point.unlink(missing_ok=True)
