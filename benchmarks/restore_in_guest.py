"""Runs in a guest, with the first release's agent as the library: has CRIU dump a process, for `RESTORE` to restore.

The restore has no socket and no descriptor to bring back, and the guest is awake. So it is a lower bound.
"""

import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path("/run/checkpoint")


def checkpoint(pid: int) -> None:
    from seamless.guest_agent.dump import dump, external_name, mapped_files  # type: ignore[import-not-found]

    from seamless.guest_agent import graft
    from seamless.guest_agent.freezer import Original
    from seamless.guest_agent.groups import Group

    original = Original.of(pid)
    (group := Group("benchmark", (original,))).save()
    try:
        original.enclose()
        original.freeze()
        dump(original, files := mapped_files(pid), FOLDER, 60)
    finally:
        graft.thaw(group)
        graft.clear(group)
    paths = {*(file.source for file in files), *(f"/proc/{pid}/{name}" for name in ("exe", "cwd", "root"))}
    named = {external_name(path): os.readlink(path) for path in paths}
    inherited = " ".join(
        f"--inherit-fd 'fd[{10 + at}]:{name}' {10 + at}<{named[name]}" for at, name in enumerate(named)
    )
    (FOLDER / "restore").write_text(
        "TIMEFORMAT=%R; time setarch -R criu restore --no-default-config --shell-job --manage-cgroups=ignore "
        f"--restore-detached --leave-stopped -D {FOLDER} {inherited}\n"
    )
    subprocess.run(RESTORE.split(), check=True)  # CRIU's first run probes the kernel.


RESTORE = f"unshare --pid --fork --mount-proc setsid --wait bash {FOLDER}/restore"

if __name__ == "__main__":
    checkpoint(int(sys.argv[1]))
