"""Runs in a guest with cgroup v2 and no swap, where no cap can be reached. Prints what became of the capped process."""

import json
import pathlib
import subprocess

from seamless.swap_suspend.cap import Cap

cgroup = pathlib.Path("/sys/fs/cgroup/capped")
cgroup.mkdir()
program = """
import sys
memory = b"x" * (100 << 20)
print(flush=True)
for _ in sys.stdin:
    print(memory.count(b"x"), flush=True)
"""
command = ["sh", "-c", f'echo 0 > {cgroup}/cgroup.procs; exec python3 -c "$0"', program]
victim = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
victim.stdout.readline()
outcomes = {}
for way in ("memory.reclaim", "memory.high"):
    if way == "memory.high":  # as on a kernel before 5.19
        exists = pathlib.Path.exists
        pathlib.Path.exists = lambda path: path.name != "memory.reclaim" and exists(path)  # noqa: B023
    cap = Cap.of(victim.pid)
    cap.squeeze(4 << 20, lambda: None)
    print(file=victim.stdin, flush=True)
    limits = [(cgroup / name).read_text().strip() for name in ("memory.high", "memory.max")]
    outcomes[way] = [int(victim.stdout.readline()) >> 20, cap.charged_bytes() >> 20 >= 100, limits]
(cgroup / "memory.max").write_text(str(4 << 20))
outcomes["memory.max"] = victim.wait()
cgroup.rmdir()
print(json.dumps(outcomes))
