"""The real Prometheus on loopback, scraping a daemon with fakes. All of these tests are long."""

import contextlib
import shutil
import subprocess

import pytest

from tests.monitoring.prometheus import ROOT, running_prometheus
from tests.unit.fake_fleet import fleet_world


@pytest.fixture(scope="package")
def programs():
    for program in ("prometheus", "promtool"):  # In Debian 12 the first package has both.
        if not shutil.which(program):
            subprocess.run((ROOT / "scripts/setup", program), check=True)


@pytest.fixture
def host(monkeypatch):
    with fleet_world(monkeypatch) as world:
        yield world.host("one", fleet=None)


@pytest.fixture
def prometheus(programs, host, tmp_path):
    with (
        contextlib.closing(host.daemon.metrics) as metrics,
        running_prometheus(tmp_path, f"127.0.0.1:{metrics.serve('127.0.0.1:0')}") as prometheus,
    ):
        yield prometheus
