"""The alerts: live where they fire at once, and in promtool's simulated time where they take minutes."""

import subprocess
from pathlib import Path

import pytest

from seamless.protocol.errors import SeamlessError

pytestmark = pytest.mark.long


def alerts(prometheus):
    prometheus.catch_up()
    assert {rule["health"] for rule in prometheus.rules()} == {"ok"}
    return {alert["annotations"]["summary"] for alert in prometheus.get("alerts")["alerts"]}


def test_a_healthy_host_raises_nothing_and_each_trouble_its_own_alert(host, prometheus):
    for name in ("full", "lost", "restless"):
        host.define(name)
    assert alerts(prometheus) == set()

    host.disk_is_full = True
    with pytest.raises(SeamlessError, match="no space"):
        host.client.park("full", strategy="disk")
    host.disk_is_full = False
    expected = {"A park of full failed; see `seamless events full`"}
    assert alerts(prometheus) == expected

    host.client.park("lost", strategy="disk")
    host.disk_is_gone = True
    with pytest.raises(SeamlessError, match="disk is gone"):
        host.client.wake("lost")
    for _ in range(21):
        host.client.park("restless")
        host.client.wake("restless")
    assert alerts(prometheus) == expected | {
        "A wake of lost failed; see `seamless events lost`",
        "lost did not come back from its park; see `seamless why lost`",
        "restless woke over 20 times in an hour; see `seamless why restless`",
    }
    host.disk_is_gone = False
    host.client.wake("lost")


def test_the_alerts_that_depend_on_time(programs):
    subprocess.run(("promtool", "test", "rules", Path(__file__).with_name("rules_over_time.yml")), check=True)
