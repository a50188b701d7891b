"""Downloads over a grafted connection of a watched VM, in turn with those over a fresh one of a VM left alone."""

import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator

from benchmarks.contenders import Guest
from benchmarks.report import Target
from seamless.lab.clients import KEEPALIVES
from seamless.lab.network import on_client
from seamless.protocol.errors import SeamlessError

_BYTES, _TURNS = 16 << 20, 7


@contextlib.contextmanager
def _downloader(name: str) -> Iterator[Callable[[int], float]]:
    command = [*on_client(), "ssh", "-oBatchMode=yes", *KEEPALIVES, name, "sh"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ssh:

        def megabytes_per_second(size_bytes: int) -> float:
            assert ssh.stdin and ssh.stdout
            started = time.monotonic()
            ssh.stdin.write(b"head -c %d /dev/zero\n" % size_bytes)
            ssh.stdin.flush()
            if len(ssh.stdout.read(size_bytes)) < size_bytes:
                raise SeamlessError("the download broke off")
            return size_bytes / 1e6 / (time.monotonic() - started)

        megabytes_per_second(1)
        yield megabytes_per_second


def measure(guest: Guest) -> tuple[dict[str, object], Target]:
    name = guest.station.name
    ours: list[float] = []
    alone: list[float] = []
    with _downloader(name) as grafted:
        guest.park()
        time.sleep(3)  # A keep-alive moves the connection in the sink.
        grafted(_BYTES)
        guest.settle()
        with _downloader(name) as fresh:
            fresh(_BYTES)
            for _ in range(_TURNS):
                for idle_after, download, speeds in (("1h", grafted, ours), ("off", fresh, alone)):
                    guest.api.policy(name, {"idle_after": idle_after})
                    time.sleep(0.5)
                    speeds.append(round(download(_BYTES), 1))
    usual = statistics.median(alone)
    loss, noise = 1 - statistics.median(ours) / usual, (max(alone) - min(alone)) / usual
    facts: dict[str, object] = {"MB/s, grafted and watched": ours, "MB/s, left alone": alone}
    return facts, Target("throughput lost, against the spread of the VM left alone, %", loss * 100, noise * 100)
