"""The report and the page for Cockpit, against the kernel's own counts and the events."""

import json
import re
import time
from pathlib import Path
from statistics import mean

import pytest

from seamless.config.settings import MIB, VmSettings
from seamless.lab import layout
from tests.browser import messages, row
from tests.driving import eventually
from tests.vm.real_vm import seamless, virsh

pytestmark = pytest.mark.long

SECONDS_IN = {"ms": 0.001, "s": 1, "min": 60, "h": 3600}


def about(size_bytes):
    """The guests run on between the daemon's reading and the test's."""
    return pytest.approx(size_bytes, rel=0.1, abs=16 * MIB)


def charged_bytes(vm):
    (file,) = (each for name in ("memory.current", "memory.usage_in_bytes") if (each := vm.cgroup() / name).exists())
    return int(file.read_text())


def used_bytes(vm):
    """Without the cache of files that QEMU has not mapped, which is no memory of the VM's."""
    counts = dict(line.split() for line in (vm.cgroup() / "memory.stat").read_text().splitlines())
    cache, mapped = ("file", "file_mapped") if "file" in counts else ("total_cache", "total_mapped_file")
    return charged_bytes(vm) - max(0, int(counts[cache]) - int(counts[mapped]))


def swapped_bytes(vm):
    return int(re.search(r"VmSwap:\s*(\d+)", Path(f"/proc/{vm.qemu()}/status").read_text())[1]) << 10


class Saving:
    """What the kernel says that a VM's present park has given back."""

    def __init__(self, vm):
        self._vm, self._others_bytes = vm, swapped_bytes(vm)

    def park(self, strategy):
        vm = self._vm
        with vm.api.keep_awake(vm.name):  # Its last park has then been undone.
            self._awake_bytes = used_bytes(vm) + swapped_bytes(vm) - self._others_bytes
        vm.park(strategy=strategy)
        fell_bytes, event = self.bytes(), vm.events("squeezed" if strategy == "squeeze" else "parked")[-1]
        assert fell_bytes > 100 * MIB
        assert int(re.search(r"freed (\d+) MiB", event)[1]) * MIB == about(fell_bytes)

    def bytes(self):
        """Only the few MiB of the sink are taken on the daemon's word."""
        return self._awake_bytes - charged_bytes(self._vm) - self._vm.status().sink_bytes


def read_report():
    """With its VMs by name."""
    report = json.loads(seamless("report", "--json", check=True, timeout=60).stdout)
    return report | {"vms": {vm["name"]: vm for vm in report["vms"]}}


def times(vm, kind):
    return [each.at for each in vm.api.events(vm.name) if each.kind == kind]


def test_the_report_and_the_page_agree_with_the_cgroups_and_the_events(vms, browser, log_in):
    parked, squeezed, observed = vms
    for vm in vms:
        vm.run("head -c 200M /dev/zero | tr '\\0' x > /dev/shm/data")
    observed.policy(observe_only="true", idle_after="10s", busy_cpu="100%")
    savings = {vm: Saving(vm) for vm in (parked, squeezed)}
    savings[parked].park("swap")
    savings[squeezed].park("squeeze")
    parked.stays_parked()
    assert "200 OK" in parked.get()
    assert "port 80" in parked.woke()
    savings[parked].park("swap")
    eventually(lambda: observed.events("would_park"), 90, lambda: observed.api.why(observed.name))

    assert_the_amounts_are_the_cgroups(savings, observed)
    assert_the_times_are_the_events(parked, squeezed, observed)
    before = read_report()
    log_in(0)
    assert_the_page_shows_the_present(browser, vms, savings)
    assert_the_page_shows_the_report(browser, vms, before)
    browser.photograph("three-vms")
    parked.stays_parked()
    assert [virsh("domstate", vm.name) for vm in vms] == ["paused", "running", "running"]


def assert_the_amounts_are_the_cgroups(savings, observed):
    """Over a stretch in which both are read by turns, since a squeezed VM goes on shrinking."""
    reports, readings = [], []
    for _ in range(8):
        reports.append(read_report()["vms"])
        could_save_bytes = used_bytes(observed) - VmSettings().resident_target_bytes
        readings.append([*(each.bytes() for each in savings.values()), could_save_bytes])
        time.sleep(2)

    def mean_bytes(vm, amount, span):
        first, last = reports[0][vm.name], reports[-1][vm.name]
        assert last[span] > first[span], vm.api.why(vm.name)
        return (last[amount] - first[amount]) / (last[span] - first[span])

    parked, squeezed = savings
    reported = [
        mean_bytes(parked, "saved_byte_seconds", "parked_seconds"),
        mean_bytes(squeezed, "saved_byte_seconds", "squeezed_seconds"),
        mean_bytes(observed, "would_save_byte_seconds", "would_park_seconds"),
    ]
    measured = [mean(each) for each in zip(*readings, strict=True)]
    print("MiB in the report and in the cgroups:", *([round(x / MIB) for x in each] for each in (reported, measured)))
    assert reported == [about(each) for each in measured]


def assert_the_times_are_the_events(parked, squeezed, observed):
    report = read_report()
    first, second, third = all_three = [report["vms"][vm.name] for vm in (parked, squeezed, observed)]
    until, (parked_at, parked_again_at), (woke_at,) = report["until"], times(parked, "parked"), times(parked, "woke")
    (squeezed_at,) = times(squeezed, "squeezed")
    assert [(each["state"], each["observed"], each["wakes"], each["memory_bytes"]) for each in all_three] == [
        ("parked", False, 1, 1024 * MIB),
        ("squeezed", False, 0, 1024 * MIB),
        ("running", True, 0, 1024 * MIB),
    ]
    assert first["parked_seconds"] == pytest.approx(woke_at - parked_at + until - parked_again_at, abs=3)
    assert second["squeezed_seconds"] == pytest.approx(until - squeezed_at, abs=3)
    assert 0 < third["would_park_seconds"] <= until - times(observed, "would_park")[0] + 3
    assert (first["squeezed_seconds"], second["parked_seconds"], third["saved_byte_seconds"]) == (0, 0, 0)
    assert "--no-observe-only" in third["advice"]

    (waker,) = first["woken_by"]
    assert waker["amount"] == 1
    for words in (layout.CLIENT.ipv4, "port 80"):
        assert words in waker["what"] and words in parked.events("woke")[0]
    assert first["median_wake_seconds"] == pytest.approx(parked.status().last_wake.seconds, rel=0.1, abs=0.001)
    saved_byte_seconds = first["saved_byte_seconds"] + second["saved_byte_seconds"]
    assert report["saved_bytes"] == pytest.approx(saved_byte_seconds / (until - report["since"]), rel=0.01)


def shown_bytes(browser, selector, label):
    found = re.search(rf"(\d+) MiB {label}", " ".join(browser.texts(selector)))
    return int(found[1]) * MIB if found else 0


def shown_seconds(browser, vm, state):
    (spent,) = browser.texts(row(vm, ".timeline"))
    (part,) = (each for each in spent.split(", ") if each.startswith(state))
    return sum(float(number) * SECONDS_IN[unit] for number, unit in re.findall(r"([\d.]+) (\w+)", part))


def assert_the_page_shows_the_present(browser, vms, savings):
    def shown():
        rows = [shown_bytes(browser, row(vm, ".freed"), "given back") for vm in vms]
        return [*rows, shown_bytes(browser, "#figures p", "given back now")]

    def measured():
        amounts = [each.bytes() for each in savings.values()]
        return [*map(about, amounts), 0, about(sum(amounts))]

    browser.shows(".badge", lambda: ["parked", "squeezed", "running", "observed"])
    browser.says("#figures", "2 of 3 parked")
    eventually(lambda: shown() == measured(), 20, lambda: (shown(), measured()))
    browser.shows("#events span", lambda: messages(vms[0].api.events()))
    browser.says("#figures", "given back on average")  # The report's chart moves the rows.
    for vm in vms:
        browser.click(row(vm, ".name"))
        browser.shows(row(vm, ".events span"), lambda vm=vm: messages(vm.api.events(vm.name)))
        browser.says(row(vm, ".facts"), "1024 MiB")


def assert_the_page_shows_the_report(browser, vms, before):
    """The page has asked for its own report between these two, while the history grew."""
    states = {"parked": "parked_seconds", "squeezed": "squeezed_seconds", "would have": "would_park_seconds"}
    labels = {"given back on average": "saved_bytes", "more if": "would_save_bytes"}
    spent = [shown_seconds(browser, vm, state) for vm, state in zip(vms, states, strict=True)]
    means = [shown_bytes(browser, "#figures p", label) for label in labels]
    after = read_report()
    for vm, seconds, key in zip(vms, spent, states.values(), strict=True):
        assert before["vms"][vm.name][key] - 1 <= seconds <= after["vms"][vm.name][key] + 1
    for size_bytes, key in zip(means, labels.values(), strict=True):
        least_bytes, most_bytes = sorted((before[key], after[key]))
        assert size_bytes > 0 and 0.95 * least_bytes - MIB <= size_bytes <= 1.05 * most_bytes + MIB
    (waker,) = after["vms"][vms[0].name]["woken_by"]
    browser.says(row(vms[0], ".facts"), f"{waker['what']} (1 time)")
