"""A run takes long, so its results must not be lost in the writing."""

import json
from collections import defaultdict

import pytest

from benchmarks import wake
from benchmarks.__main__ import publish
from benchmarks.report import Report, Sample, Target


def test_a_report_is_written_plotted_and_judged(tmp_path, capsys):
    samples = defaultdict(list)
    for name in wake.PLOTTED:
        samples[name] += [Sample(number / 1000, 10**6, {"resume": 0.002}) for number in range(1, 21)]
    publish("wake", Report(samples, [Target("quick", 1, 2), Target("small", 3, 2)], {"steps": {"cap": 1}}), tmp_path)
    written = json.loads((tmp_path / "wake.json").read_text())
    assert [written["summary"][wake.HTTP][key] for key in ("median_ms", "p95_ms", "resume_ms")] == pytest.approx(
        [10.5, 19, 2]
    )
    assert (len(written["samples"][wake.HTTP]), written["facts"]) == (20, {"steps": {"cap": 1}})
    assert wake.CRIU in (tmp_path / "wake.svg").read_text()
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["met", "quick:"],
        ["MISSED", "small:"],
    ]
