"""A service gives back what its threads have freed."""

import sys

from seamless.linux.programs import run

SERVICE = """
import sys, threading
from seamless.linux import own_memory, procfs
from seamless.service import start

def resident_mib():
    own_memory.give_back()
    return procfs.size_bytes(procfs.fields("/proc/self/status")["RssAnon"]) >> 20

def work():
    buffer = b"x" * (8 << 20)
    together.wait()

start.claim_folders = lambda *_: None
start.become_service("daemon", None, None)
len(b"x" * int(sys.argv[1]))  # After one large buffer, glibc takes the next ones from its heaps.
before, together = resident_mib(), threading.Barrier(4)
threads = [threading.Thread(target=work) for _ in range(4)]
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, threads))
print(resident_mib() - before)
"""


def test_the_buffers_of_its_threads_do_not_stay_resident():
    assert int(run(sys.executable, "-c", SERVICE, str(16 << 20))) < 4
