"""Which of a copy's input is only a keep-alive."""

from types import SimpleNamespace

import pytest

from seamless.network import intake
from seamless.network.frames import parse
from tests.unit.samples import tcp


@pytest.mark.parametrize(
    ("port", "segments", "verdicts"),
    [
        (22, [(0, 1, 52), (1, 2, 68), (2, 3, 200)], [True, True, False]),
        (22, [(0, 1, 52), (6, 1, 156), (7, 2, 157), (8, 3, 5200)], [True, True, False, False]),
        (443, [(0, 1, 100), (20, 2, 200)], [False, False]),
        (443, [(0, 1, 30), (20, 2, 30), (40, 3, 30)], [False, True, True]),
        (443, [(0, 1, 30), (20, 2, 30), (20.2, 2, 30)], [False, True, True]),
        (443, [(0, 1, 30), (20, 2, 31), (21, 3, 31)], [False, False, False]),
        (443, [(0, 1, 200), (20, 2, 200)], [False, False]),
    ],
)
def test_a_keepalive_is_small_and_off_its_own_ports_also_regular(monkeypatch, port, segments, verdicts):
    judge, found = intake.Intake(), []
    for at, seq, size in segments:
        monkeypatch.setattr(intake, "time", SimpleNamespace(monotonic=lambda at=at: at))
        found.append(judge.is_keepalive(parse(tcp(port, bytes(size), seq=seq)), (22,), 128, 10))
    assert found == verdicts
