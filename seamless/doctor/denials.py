"""AppArmor and SELinux denials that concern the agent's channel."""

import contextlib
import os
import re
import time
from pathlib import Path

from seamless.linux.programs import ProgramFailed, run
from seamless.protocol.api import Finding
from seamless.protocol.guest import CHANNEL_NAME

_RECENT_HOURS = 24
_TAIL_BYTES = 8 << 20
_LOGS = ("var/log/audit/audit.log", "var/log/kern.log")
_DENIAL = re.compile(r'apparmor="DENIED"|avc:\s+denied')
_STAMP = re.compile(r"audit\((\d+)")


def check_denials(root: Path) -> Finding:
    oldest = time.time() - _RECENT_HOURS * 3600
    for line in reversed(_log_lines(root)):
        denial, stamp = CHANNEL_NAME in line and _DENIAL.search(line), _STAMP.search(line)
        if denial and (stamp is None or int(stamp[1]) > oldest):
            module = "AppArmor" if "apparmor" in denial[0] else "SELinux"
            return Finding(
                "confinement",
                "warning",
                f"{module} denied access to the agent's channel: {line[denial.start() :][:300]}",
                "with `virsh edit VM`, remove the path from the channel's <source>, so that libvirt chooses an allowed "
                "one; then shut the VM down and start it",
            )
    return Finding("confinement", "ok", f"AppArmor and SELinux have not blocked the agent in {_RECENT_HOURS} hours")


def _log_lines(root: Path) -> list[str]:
    lines = []
    for name in _LOGS:
        with contextlib.suppress(OSError), (root / name).open("rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES))
            lines += log.read(_TAIL_BYTES).decode(errors="replace").splitlines()
    if (root / "run/systemd/journal").is_dir():
        with contextlib.suppress(ProgramFailed):
            recent = (f"--since=-{_RECENT_HOURS}h", "--lines=20000", "_TRANSPORT=kernel", "_TRANSPORT=audit")
            lines += run("journalctl", "--quiet", "--output=cat", *recent).splitlines()
    return lines
