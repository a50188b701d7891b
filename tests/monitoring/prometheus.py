"""Run Prometheus with the shipped rules, and ask it things."""

import contextlib
import json
import socket
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from tests.driving import eventually

ROOT = Path(__file__).parents[2]
RULES = ROOT / "monitoring/prometheus-rules.yml"


class Prometheus:
    def __init__(self, port, target):
        self.port, self.target = port, target

    def get(self, path, **parameters):
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
            answer = json.load(connection.getresponse())
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def query(self, expression):
        """Each series' labels and value."""
        return [(each["metric"], float(each["value"][1])) for each in self.get("query", query=expression)["result"]]

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]

    def catch_up(self):
        """Until it has scraped what is true now, and then evaluated every rule."""
        now = time.time()
        eventually(lambda: self.query(f"timestamp(up) > {now} and up == 1"), 60)
        for _ in range(2):  # The first round may have begun before the scrape.
            before = {rule["lastEvaluation"] for rule in self.rules()}
            eventually(lambda before=before: before.isdisjoint(rule["lastEvaluation"] for rule in self.rules()))

    def is_ready(self):
        with contextlib.suppress(OSError, json.JSONDecodeError):
            return bool(self.query("up"))


@contextlib.contextmanager
def running_prometheus(folder, target):
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "seamless", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = (f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data", "--log.level=warn")
    with subprocess.Popen(("prometheus", *options, f"--web.listen-address=127.0.0.1:{port}")) as process:
        try:
            eventually((prometheus := Prometheus(port, target)).is_ready, 90)
            yield prometheus
        finally:
            process.kill()
