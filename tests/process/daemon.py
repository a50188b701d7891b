"""The real daemon, with namespaces where libvirt's VMs would be. Pausing one freezes its cgroup."""

import contextlib
import json
import math
import sys
import threading
from pathlib import Path

from seamless.hypervisor.machine import Hardware, Listed
from seamless.lab import layout, network
from seamless.linux.programs import run
from seamless.linux.waiting import wait_until
from seamless.orchestrator.serve import serve
from seamless.protocol import codec
from seamless.protocol.errors import UnknownVm
from tests.shelf import Shelved

GUESTS = layout.RUN / "stand-ins"
NEWS = layout.RUN / "stand-in-news"


class Namespace(Shelved):
    """Saving one takes its ports off the switch, as the end of a QEMU does."""

    def __init__(self, name, uuid=None):
        self._name, self._uuid, self._saved = name, uuid, GUESTS / name / "saved"

    @property
    def _deaf(self):
        return self._saved.with_name("deaf")

    def _facts(self):
        try:
            facts = json.loads((GUESTS / self._name / "facts.json").read_text())
        except OSError:
            raise UnknownVm.named(self._name) from None
        if self._uuid not in (None, facts["hardware"]["uuid"]):
            raise UnknownVm.named(self._name)
        return facts

    def _freeze(self, frozen):
        cgroup = Path(self._facts()["freezer"])
        (cgroup / "cgroup.freeze").write_text(str(int(frozen)))
        assert wait_until(lambda: f"frozen {int(frozen)}" in (cgroup / "cgroup.events").read_text(), 10, 0.001)

    def state(self):
        if self._saved.exists():
            return "saved"
        return "paused" if Path(self._facts()["freezer"], "cgroup.freeze").read_text().strip() == "1" else "running"

    def save(self):
        for nic in self.hardware().nics:
            if nic.open_vswitch:
                network.ovs_vsctl("del-port", nic.tap)
            else:
                run("ip", "link", "set", nic.tap, "nomaster")
        # Its kernel runs on. Once its ports are back it would acknowledge data, which a paused VM never does.
        self._nft("table inet deaf { chain inward { type filter hook input priority 0; meta l4proto tcp drop; }; }")
        self._deaf.touch()
        self._saved.touch()

    def _nft(self, script):
        run("nsenter", f"--net=/proc/{self.hardware().pid}/ns/net", "nft", script)

    def restore_paused(self):
        for nic in self.hardware().nics:
            if nic.open_vswitch:
                network.ovs_vsctl("--may-exist", "add-port", nic.bridge, nic.tap)
            else:
                run("ip", "link", "set", nic.tap, "master", nic.bridge)
        self._saved.unlink()

    def hardware(self):
        return codec.from_plain(Hardware, self._facts()["hardware"])

    def memory_bytes(self):
        return self.hardware().memory_bytes

    def revision(self):
        return 0

    def busy_with(self):
        return ""

    def disk_bytes(self):
        return 0

    def viewers(self):
        return 0

    def leases(self):
        return []

    def pause(self):
        self._freeze(True)

    def resume(self):
        if self._deaf.exists():
            self._nft("table inet deaf; delete table inet deaf")
            self._deaf.unlink()
        self._freeze(False)

    def mark(self, parked):
        self._mark.touch() if parked else self._mark.unlink(missing_ok=True)

    @property
    def _mark(self):
        return self._saved.with_name("marked")

    def is_marked(self):
        return self._mark.exists()


class Namespaces:
    def list(self):
        listed = []
        for name in (path.parent.name for path in GUESTS.glob("*/facts.json")):
            with contextlib.suppress(UnknownVm, OSError):
                listed.append(Listed(Namespace(name).hardware().uuid, name, Namespace(name).state()))
        return listed

    def machine(self, uuid, name):
        return Namespace(name, uuid)

    def watch(self, on_change):
        """A stand-in touches this file when it comes, changes or goes, and waits until that has been reported."""

        def report():
            while wait_until(NEWS.exists, math.inf, 0.03):
                on_change("", "state")
                NEWS.unlink(missing_ok=True)

        threading.Thread(target=report, daemon=True).start()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), lambda _uri: Namespaces())
