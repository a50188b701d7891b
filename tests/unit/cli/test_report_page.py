"""The report's page, read as a browser would."""

import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from seamless.cli.report_page import page
from seamless.protocol.api import Period, Report, Tally, VmReport

MIB, HOUR, START = 1 << 20, 3600, 1_800_000_000
PERIODS = (
    Period(START, HOUR, parked_seconds=HOUR, saved_byte_seconds=512 * MIB * HOUR),
    Period(START + 3 * HOUR, HOUR, 900, 0, 2700, 128 * MIB * HOUR, 1800, 256 * MIB * HOUR, wakes=3),
)
VM = VmReport(
    *("web", "rack1", "running", 1024 * MIB, True, 4500, 0, 2700, 640 * MIB * HOUR, 1800, 256 * MIB * HOUR),
    *(3, 0.25, 1.5, (Tally("a keystroke", 2), Tally("a timer", 1)), (Tally("CPU load", 600),)),
    advice="seamless policy web --no-observe-only",
    advice_reason="It is only observed.",
    periods=PERIODS,
)
REPORT = Report(START, START + 4 * HOUR, (VM,), PERIODS, 160 * MIB, 64 * MIB, 1, 700 * MIB, 12)


class Read(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.charts, self._texts = [], [], []
        self.feed(page(report))
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))
        values = dict(attributes)
        if tag == "svg":
            self.charts.append({})
        elif tag == "path" and values["class"] != "grid":
            boxes = re.findall(r"M(\S+) (\S+?)V(\S+?)H(\S+?)V", values["d"])
            self.charts[-1][values["class"]] = [
                (float(left), float(right), 100 - float(floor), 100 - float(roof)) for left, floor, roof, right in boxes
            ]

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)


@pytest.mark.parametrize(
    "words",
    [
        "1 VM on rack1",
        "160 MiB given back on average",
        "64 MiB more would be given back",
        "1 VM awake together at most; the peak was 700 MiB",
        "12 more of these VMs would fit",
        "160 MiB given back, 64 MiB possible on average",
        "parked 1 h 15 min, would have been parked 30 min, awake 15 min",
        "3; typically 250 ms, at worst 1.5 s",
        "a keystroke (2 times) a timer (1 time)",
        "CPU load (10 min)",
        "It is only observed. seamless policy web --no-observe-only",
    ],
)
def test_it_gives_the_reports_figures(words):
    assert words in Read(REPORT).text


def test_the_charts_are_to_scale_and_leave_a_gap_where_nothing_is_on_record():
    read = Read(REPORT)
    memory, timeline = read.charts
    assert "512 MiB 256 MiB 0 MiB" in read.text
    assert memory == {"parked": [(0, 250, 0, 100), (750, 1000, 0, 25)], "would": [(750, 1000, 25, 75)]}
    assert timeline == memory | {"awake": [(750, 1000, 75, 100)]}


def test_a_period_that_overhangs_the_report_stays_inside_the_chart():
    memory, _ = Read(replace(REPORT, since=START + HOUR / 2, until=START + 3.5 * HOUR)).charts
    assert [box[:2] for box in memory["parked"]] == [(0, 166.7), (833.3, 1000)]


def test_every_string_stays_text():
    def report(text):
        tallies = (Tally(text, 1),)
        vm = replace(VM, name=text, host=text, state=text, advice=text, advice_reason=text)
        return replace(REPORT, vms=(replace(vm, woken_by=tallies, kept_awake_by=tallies),), problems=(text,))

    markup = """"'><script>x</script><img src=x>&amp;"""
    plain, marked = Read(report("WORD")), Read(report(markup))
    assert plain.text.count("WORD") == 8
    assert (marked.tags, marked.text) == (plain.tags, plain.text.replace("WORD", markup))


def test_it_needs_no_script_and_no_other_file():
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", page(REPORT))


def test_a_fleets_page_names_each_vms_host_and_the_hosts_that_are_missing():
    vms = (VM, replace(VM, name="db", host="rack2"))
    text = Read(replace(REPORT, vms=vms, problems=("rack3 did not answer",))).text
    assert re.search("2 VMs on 2 hosts.*Incomplete: rack3 did not answer.*web rack1,.*db rack2,", text)


def test_a_tenant_is_not_told_that_no_more_vms_fit():
    assert "would fit" not in Read(replace(REPORT, most_awake=0, most_awake_bytes=0, more_vms=0)).text


def test_a_report_with_no_history_says_so():
    assert "No VM is on record" in Read(Report(START, START, ())).text
    new = Report(START, START, (VmReport("web", "", "running", periods=(Period(START, 0),)),), (Period(START, 0),))
    assert "No memory was given back" in Read(new).text
