"""The dashboard's queries, with its variables filled in as Grafana would. Nothing here draws a panel."""

import json
import math
import re
from dataclasses import replace
from string import Template

import pytest

from seamless.orchestrator.api.operations import Operations
from seamless.protocol.api import WakeReport
from tests.monitoring.prometheus import ROOT
from tests.unit.fake_service import MIB

pytestmark = pytest.mark.long

DASHBOARD = json.loads((ROOT / "monitoring/grafana-dashboard.json").read_text())


def shown(prometheus, instance):
    """For each query of each panel, its values by legend."""
    panels = {}
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            query = Template(target["expr"]).substitute(instance=instance, __range="3600s", __interval="500ms")
            panels[panel["title"], target["refId"]] = {
                legend(target["legendFormat"], labels): value
                for labels, value in prometheus.query(query)
                if not math.isnan(value)
            }
    return panels


def legend(form, labels):
    return re.sub(r"{{(\w+)}}", lambda name: labels[name[1]], form)


def test_every_panel_has_data_and_the_saving_is_the_daemons(host, prometheus, monkeypatch):
    metrics, status = host.daemon.metrics, Operations.status

    def with_untouched_memory(operations, name):
        """The fakes have no cgroups to measure."""
        vm = status(operations, name)
        return replace(vm, freed_bytes=196 * MIB, saved_bytes=507 * MIB) if vm.saved_bytes else vm

    monkeypatch.setattr(Operations, "status", with_untouched_memory)
    for name in ("awake", "asleep"):
        host.define(name)
    prometheus.catch_up()
    host.client.park("asleep")
    metrics.observe_wake("awake", WakeReport("a client", 0.08, "traffic", phases={"graft": 0.02}))
    metrics.observe_failure("awake", "park")
    prometheus.catch_up()

    (hosts,) = (each for each in DASHBOARD["templating"]["list"] if each["name"] == "instance")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", hosts["query"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": metric}) == [prometheus.target]

    panels = shown(prometheus, prometheus.target.replace(".", r"\\."))
    assert [query for query, values in panels.items() if not values] == []
    assert panels["VMs", "A"] == {"parked": 1}
    assert panels["Memory saved", "A"] == {"saved": 196 * MIB}
    assert panels["Memory saved, by host", "A"] == {prometheus.target: 196 * MIB}
    assert 0 < panels["Memory saved, mean of this period", "A"]["mean"] < 196 * MIB
    assert panels["State", "A"] == {"awake": 0, "asleep": 2}
    assert 0.05 < panels["Wake time", "A"]["median"] <= 0.1
    assert panels["Failures since the daemon started", "A"] == {"awake park": 1}
    assert not any(shown(prometheus, "another-host").values())
