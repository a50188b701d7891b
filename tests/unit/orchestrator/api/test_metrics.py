"""The metrics, and the dashboard, rules and page that name them."""

import re
import socket
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from seamless.linux.waiting import wait_until
from seamless.orchestrator.api import metrics_access
from seamless.orchestrator.api.metrics import Metrics
from seamless.protocol.api import WakeReport
from seamless.protocol.errors import Refused
from tests.unit.fake_service import GUEST_TEXT, GUEST_TEXT_SHOWN, MIB, FakeService

ROOT = Path(__file__).parents[4]


@pytest.fixture
def service():
    return FakeService()


@pytest.fixture
def metrics(service):
    with closing(Metrics(service)) as metrics:
        metrics.observe_park("vm1", {"checkpoint": 0.5, "suspend": 2.0}, 840 * MIB)
        metrics.observe_wake("vm1", WakeReport(GUEST_TEXT, 0.08, "traffic", phases={"graft": 0.02}))
        metrics.observe_failure("vm2", "park")
        yield metrics


def scrape(port):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def test_observations_are_counted(metrics):
    value = metrics.registry.get_sample_value
    metrics.observe_park("vm1", {}, -5)
    assert value("seamless_freed_bytes_total", {"vm": "vm1"}) == 840 * MIB
    assert value("seamless_park_seconds_sum") == 2.5
    assert value("seamless_park_phase_seconds_sum", {"phase": "suspend"}) == 2.0
    assert value("seamless_wake_phase_seconds_bucket", {"phase": "graft", "le": "0.025"}) == 1
    assert value("seamless_wakes_total", {"vm": "vm1", "kind": "traffic"}) == 1
    assert value("seamless_failures_total", {"vm": "vm2", "operation": "park"}) == 1


def test_the_first_scrape_has_each_counter_at_zero(service):
    samples = [sample for family in Metrics(service).registry.collect() for sample in family.samples]
    zeroes = {(sample.name, *sample.labels.values()) for sample in samples if sample.value == 0}
    assert {
        ("seamless_parks_total", "vm1"),
        ("seamless_freed_bytes_total", "vm1"),
        ("seamless_wakes_total", "vm1", "traffic"),
        ("seamless_failures_total", "vm1", "wake"),
        ("seamless_park_phase_seconds_count", "copy"),
        ("seamless_wake_phase_seconds_count", "graft"),
    } <= zeroes


def test_gauges_follow_the_service_and_skip_a_vanished_vm(metrics, service):
    value = metrics.registry.get_sample_value
    assert value("seamless_vm_parked", {"vm": "vm1"}) == 0
    service.park("vm1", None, False, lambda _step: None)
    service.names = lambda: ["gone", "vm1"]
    assert value("seamless_vm_parked", {"vm": "vm1"}) == 1
    assert value("seamless_vm_resident_bytes", {"vm": "vm1"}) == 60 * MIB


def test_the_saving_is_served_beside_the_released_figure(metrics, service):
    service.vms["vm1"] = replace(service.vms["vm1"], freed_bytes=196 * MIB, saved_bytes=507 * MIB)
    value = metrics.registry.get_sample_value
    assert value("seamless_vm_freed_bytes", {"vm": "vm1"}) == 196 * MIB
    assert value("seamless_vm_saved_bytes", {"vm": "vm1"}) == 507 * MIB


def test_a_guests_text_stays_inside_its_label(metrics):
    metrics.observe_park("vm1", {GUEST_TEXT + '"}': 1}, 0)
    families = text_string_to_metric_families(scrape(metrics.serve("127.0.0.1:0")))
    assert GUEST_TEXT_SHOWN + '"}' in {sample.labels.get("phase") for each in families for sample in each.samples}


def test_silent_clients_are_limited_in_number(metrics, monkeypatch):
    monkeypatch.setattr(metrics_access, "_SILENT_SECONDS", 600)
    port = metrics.serve("127.0.0.1:0")
    monkeypatch.setattr(metrics_access, "MOST_CLIENTS", 2)
    with ExitStack() as opened:
        first, _, third = (opened.enter_context(socket.create_connection(("127.0.0.1", port), 60)) for _ in range(3))
        assert third.recv(1) == b""
        first.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        assert first.recv(12) == b"HTTP/1.0 200"


def test_a_silent_client_is_sent_away_and_makes_room(metrics, monkeypatch):
    monkeypatch.setattr(metrics_access, "MOST_CLIENTS", 1)
    monkeypatch.setattr(metrics_access, "_SILENT_SECONDS", 0.01)
    with socket.create_connection(("127.0.0.1", port := metrics.serve("127.0.0.1:0")), 60) as silent:
        assert silent.recv(1) == b""
    monkeypatch.setattr(metrics_access, "_SILENT_SECONDS", 600)

    def is_served():
        with suppress(ConnectionError):
            return "seamless_vm_parked" in scrape(port)

    assert wait_until(is_served, 60)


def test_a_taken_port_is_explained_and_the_old_server_stays(metrics):
    port = metrics.serve("127.0.0.1:0")
    with pytest.raises(Refused, match="metrics_listen"):
        metrics.serve(f"127.0.0.1:{port}")
    assert "seamless_vm_parked" in scrape(port)


@pytest.mark.parametrize(
    "file", ["monitoring/grafana-dashboard.json", "monitoring/prometheus-rules.yml", "docs/reference/metrics.md"]
)
def test_every_metric_that_a_file_names_exists(metrics, file):
    families = list(metrics.registry.collect())
    existing = {each.name for each in families} | {sample.name for each in families for sample in each.samples}
    named = set(re.findall(r"seamless_\w+", (ROOT / file).read_text()))
    assert named
    assert named <= existing
