"""Freeze an original in a child of its own cgroup.

Its parent sees no stop and systemd still counts it in its unit. The freeze outlasts the agent.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path

from seamless.linux import cgroups, procfs
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError


@dataclass(frozen=True)
class Original:
    pid: int
    started: int
    cgroup: str

    @classmethod
    def of(cls, pid: int) -> Original:
        home = cgroups.cgroups_of(pid)[cgroups.UNIFIED]
        if home.name.startswith("seamless-"):  # A wake that was never finished left it there.
            home = home.parent
        return cls(pid, procfs.start_time(pid), str(home / f"seamless-{pid}"))

    def is_alive(self) -> bool:
        return procfs.start_time(self.pid) == self.started

    def enclose(self) -> None:
        Path(self.cgroup).mkdir(exist_ok=True)
        Path(self.cgroup, "cgroup.procs").write_text(str(self.pid))

    def freeze(self) -> None:
        self._switch(b"1")
        if not wait_until(lambda: "frozen 1" in procfs.text(f"{self.cgroup}/cgroup.events"), 1, 0.002):
            raise SeamlessError("it could not be stopped for copying within 1 s")

    def thaw(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._switch(b"0")

    def _switch(self, frozen: bytes) -> None:
        with open(f"{self.cgroup}/cgroup.freeze", "wb", 0) as switch:
            switch.write(frozen)

    def release(self) -> None:
        """Move the process, and any children that it has had since, back. Moving takes tens of milliseconds."""
        cgroup = Path(self.cgroup)

        def emptied() -> bool:
            with contextlib.suppress(OSError):
                for pid in cgroups.members(cgroup):
                    (cgroup.parent / "cgroup.procs").write_text(str(pid))
                cgroup.rmdir()
            return not cgroup.exists()

        wait_until(emptied, 2)
