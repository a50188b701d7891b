"""Whether this guest can have copies at all, found by dumping a scratch process.

The first dump is also the slow one, in which CRIU probes the kernel. This way no packets are held meanwhile.
"""

from __future__ import annotations

import functools
import os
import shutil
import time

from seamless.guest_agent import graft, room, scratch
from seamless.guest_agent.dump import dump, mapped_files
from seamless.guest_agent.freezer import Original
from seamless.guest_agent.groups import Group
from seamless.linux import cgroups
from seamless.protocol.errors import SeamlessError

_DEADLINE_SECONDS = 20
_RETRY_SECONDS = 600
_passed: set[tuple[str, int]] = set()


def copy_obstacle() -> str:
    program = shutil.which("criu")
    if not program:
        return "criu is not installed in the guest; install its criu package"
    if cgroups.UNIFIED not in cgroups.hierarchies():
        return "the guest has no cgroup v2 freezer; boot it with systemd.unified_cgroup_hierarchy=1"
    if shortage := room.shortage(0):
        return shortage
    build = (program, os.stat(program).st_ctime_ns)
    failure = "" if build in _passed else _remembered_trial(build, int(time.monotonic() // _RETRY_SECONDS))
    if not failure:
        _passed.add(build)
    return failure


@functools.lru_cache(maxsize=1)
def _remembered_trial(_build: tuple[str, int], _period: int) -> str:
    return trial_dump()


def trial_dump() -> str:
    """What went wrong, or nothing."""
    original = Original.of(scratch.spawn())
    group = Group("selftest", (original,), scratch=True)
    try:
        group.save()
        original.enclose()
        original.freeze()
        dump(original, mapped_files(original.pid), group.images, _DEADLINE_SECONDS)
    except (SeamlessError, OSError) as error:
        return f"CRIU fails its self-test in the guest: {error}"
    finally:
        original.thaw()
        graft.clear(group)
    return ""
