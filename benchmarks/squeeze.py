"""What a squeezed guest keeps, whether its heartbeat notices, and how fast it works afterwards."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.report import Report, Sample, Target, median_ms, say
from seamless.client import Client
from seamless.lab import guests, layout
from seamless.lab.bring_up import bring_up
from seamless.lab.clients import client_socket

_WORKER = b"""
import os, socket, threading, time, zlib
data = os.urandom(1 << 20) * 700
def beat():
    link = socket.create_server(("", 7000)).accept()[0]
    while link.send(b"."):
        time.sleep(1)
threading.Thread(target=beat).start()
link = socket.create_server(("", 7001)).accept()[0]
while link.recv(1):
    link.send(b"%08x" % zlib.adler32(data))
"""
_START = "cat > /run/worker.py; systemd-run -q python3 /run/worker.py; until ss -Hltn | grep -q :7001; do sleep 1; done"
_SQUEEZED_SECONDS = 180
_MISSED_SECONDS = 2  # between two heartbeats
_PASSES = 3


def measure(_rounds: int) -> Report:
    bring_up(1, 1024, (), "ovs", say)
    vm, api = layout.VMS[0], Client(socket=layout.SOCKET)
    guests.ssh(vm.name, _START, _WORKER, timeout=600)
    with ThreadPoolExecutor(1) as pool, client_socket(vm.ipv4) as beats, client_socket(vm.ipv4) as worker:
        beats.connect((vm.ipv4, 7000))
        worker.connect((vm.ipv4, 7001))
        worker.settimeout(600)
        sums = set()

        def work() -> Sample:
            started = time.monotonic()
            worker.send(b"?")
            sums.add(worker.recv(8))
            return Sample(time.monotonic() - started)

        awake = [work() for _ in range(_PASSES)]
        awake_bytes, started = api.status(vm.name).resident_bytes, time.monotonic()
        ends_at = started + 3600
        heard = pool.submit(
            lambda: [time.monotonic() for _ in iter(lambda: time.monotonic() < ends_at and beats.recv(64), False)]
        )
        api.park(vm.name, strategy="squeeze")
        squeeze_seconds, kept = time.monotonic() - started, []
        for _ in range(_SQUEEZED_SECONDS):
            kept.append(api.status(vm.name).resident_bytes)
            time.sleep(1)
        ends_at = 0
        gaps = [after - before for before, after in itertools.pairwise(heard.result())]
        first, later = work(), [work() for _ in range(_PASSES)]
    samples = {"work, awake": awake, "work, first after the squeeze": [first], "work, after that": later}
    targets = [
        Target("the most kept against awake, ratio", max(kept) / awake_bytes, 1 / 8),
        Target("missed heartbeats", sum(gap >= _MISSED_SECONDS for gap in gaps), 0),
        Target("later work against awake, ratio", median_ms(later) / median_ms(awake), 1.1),
        Target("wrong checksums", len(sums) - 1, 0),
    ]
    facts: dict[str, object] = {
        "awake, MiB": awake_bytes >> 20,
        "kept, MiB: first, median, most": [int(each) >> 20 for each in (kept[0], statistics.median(kept), max(kept))],
        "the squeeze, s": round(squeeze_seconds, 1),
        "the longest between heartbeats, s": round(max(gaps), 2),
    }
    return Report(samples, targets, facts)
